"""Settings with which a run that doesn't fit would."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import combinations, product
from typing import Any

from orchestrator.planning.memory import estimate
from orchestrator.planning.workload import Workload

MAX_REMEDIES = 3
LORA_RANK = 16
# Those that change only memory and speed come before those that change the result.
SETTINGS = {
    "micro_batch_tokens": "training.micro_batch_tokens",
    "gradient_checkpointing": "training.gradient_checkpointing",
    "concurrency": "rollout.concurrency",
    "tensor_parallel": "topology.tensor_parallel",
    "dtype": "model.dtype",
    "lora_rank": "model.lora.rank",
}


@lru_cache(maxsize=64)
def remedies(work: Workload, parallel_sizes: tuple[int, ...]) -> tuple[dict[str, Any], ...]:
    """Each is a few settings by key, none of which could be left out."""
    options = {name: values for name, values in _options(work, parallel_sizes) if values}
    found: list[dict[str, Any]] = []
    for count in range(1, len(options) + 1):
        for names in combinations(options, count):
            if any(remedy.keys() <= set(names) for remedy in found):
                continue
            strongest = {name: options[name][-1] for name in names}
            if _fits(work, strongest):
                choices = product(*(options[name] for name in names))
                mildest_first = (dict(zip(names, values, strict=True)) for values in choices)
                found.append(next(each for each in mildest_first if _fits(work, each)))
    return tuple({SETTINGS[name]: v for name, v in each.items()} for each in found[:MAX_REMEDIES])


def _options(work: Workload, parallel_sizes: tuple[int, ...]) -> Iterator[tuple[str, list[Any]]]:
    """The values to try for each setting, from mild to strong."""
    device = work.device
    if work.trains:
        longest = work.prompt_tokens + work.reply_tokens
        yield "micro_batch_tokens", _halvings(work.micro_batch_tokens, max(1, longest // 2))
        yield "gradient_checkpointing", [True] * (not work.gradient_checkpointing)
    yield "concurrency", _halvings(work.concurrency, 1)
    if work.uses_vllm:
        yield "tensor_parallel", [size for size in parallel_sizes if size > work.tensor_parallel]
    yield (
        "dtype",
        ["bfloat16"] * (work.dtype == "float32" and (device.has_bfloat16 or not device.is_gpu)),
    )
    if work.trains:
        yield "lora_rank", [LORA_RANK] * (not work.lora_rank or work.lora_rank > LORA_RANK)


def _halvings(value: int, floor: int) -> list[int]:
    powers = (2**exponent for exponent in range(16, -1, -1))
    return [power for power in powers if floor <= power < value]


def _fits(work: Workload, changes: dict[str, Any]) -> bool:
    return all(memory.fits for memory in estimate(replace(work, **changes)))
