"""Finds settings with which a run that is too large would fit."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import combinations, product
from typing import Any

from orchestrator.planning.memory.estimate import estimate_memory
from orchestrator.planning.memory.passes import micro_batch_tokens
from orchestrator.planning.memory.workload import Workload

MAX_SUGGESTIONS = 3
SUGGESTED_LORA_RANK = 16
# The config key of each `Workload` field that a suggestion may change.
ADJUSTABLE_KEYS = {
    "micro_batch_tokens": "training.micro_batch_tokens",
    "gradient_checkpointing": "training.gradient_checkpointing",
    "concurrency": "rollout.concurrency",
    "tensor_parallel": "topology.tensor_parallel",
    "dtype": "model.dtype",
    "lora_rank": "model.lora.rank",
}


@lru_cache(maxsize=64)
def suggest_settings(work: Workload, parallel_sizes: tuple[int, ...]) -> tuple[dict[str, Any], ...]:
    """Up to three sets of changes, by config key, with which the job would fit. Each set is
    minimal: it has no change that could be dropped, and uses the mildest values that work."""
    options = {name: values for name, values in _values_to_try(work, parallel_sizes) if values}
    found: list[dict[str, Any]] = []
    for count in range(1, len(options) + 1):
        for names in combinations(options, count):
            if any(smaller.keys() <= set(names) for smaller in found):
                continue
            strongest = {name: options[name][-1] for name in names}
            if _fits(work, strongest):
                choices = product(*(options[name] for name in names))
                mildest_first = (dict(zip(names, values, strict=True)) for values in choices)
                found.append(next(each for each in mildest_first if _fits(work, each)))
    return tuple(
        {ADJUSTABLE_KEYS[name]: value for name, value in changes.items()}
        for changes in found[:MAX_SUGGESTIONS]
    )


def _values_to_try(
    work: Workload, parallel_sizes: tuple[int, ...]
) -> Iterator[tuple[str, list[Any]]]:
    """Each field's values, mildest first. Fields that change the result of the run come last."""
    if work.trains:
        longest = work.prompt_tokens + work.reply_tokens
        yield "micro_batch_tokens", _powers_of_two(max(1, longest // 2), micro_batch_tokens(work))
        if not work.gradient_checkpointing:
            yield "gradient_checkpointing", [True]
    yield "concurrency", _powers_of_two(1, work.concurrency)
    if work.has_tensor_parallel:
        yield "tensor_parallel", [size for size in parallel_sizes if size > work.tensor_parallel]
    if work.dtype == "float32" and (work.device.has_bfloat16 or not work.device.is_gpu):
        yield "dtype", ["bfloat16"]
    if work.trains and (not work.lora_rank or work.lora_rank > SUGGESTED_LORA_RANK):
        yield "lora_rank", [SUGGESTED_LORA_RANK]


def _powers_of_two(start: int, stop: int) -> list[int]:
    """Those in `range(start, stop)`, largest first."""
    powers = (2**exponent for exponent in range(16, -1, -1))
    return [power for power in powers if start <= power < stop]


def _fits(work: Workload, changes: dict[str, Any]) -> bool:
    return all(estimate.fits for estimate in estimate_memory(replace(work, **changes)))
