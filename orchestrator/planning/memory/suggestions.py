"""Finds settings with which a run that is too large would fit."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import combinations, product
from typing import Any, NamedTuple

from orchestrator.planning.memory.estimate import estimate_memory, fits_on_host
from orchestrator.planning.memory.graders import ON_HOST
from orchestrator.planning.memory.passes import micro_batch_tokens
from orchestrator.planning.memory.workload import Role, Workload

MAX_SUGGESTIONS = 3
SUGGESTED_LORA_RANK = 16
# The config key of each `Workload` field that a suggestion may change, and of the engine.
ADJUSTABLE_KEYS = {
    "micro_batch_tokens": "training.micro_batch_tokens",
    "gradient_checkpointing": "training.gradient_checkpointing",
    "concurrency": "rollout.concurrency",
    "tensor_parallel": "topology.tensor_parallel",
    "full_sharding": "topology.full_sharding",
    "offload_optimizer": "training.offload_optimizer",
    "dtype": "model.dtype",
    "optimizer": "training.optimizer",
    "lora_rank": "model.lora.rank",
    "quantization": "model.quantization",
    "engine": "topology.engine",
}


class Suggestion(NamedTuple):
    settings: dict[str, Any]
    """New values, by config key."""
    quantized: tuple[str, ...]
    """The frozen models from other sources that must be quantized too, by their roles."""


@lru_cache(maxsize=64)
def suggest_settings(work: Workload, parallel_sizes: tuple[int, ...]) -> tuple[Suggestion, ...]:
    """Up to three sets of changes with which the job would fit. Each set is
    minimal: it has no change that could be dropped, and uses the mildest values that work."""
    options = {name: values for name, values in _values_to_try(work, parallel_sizes) if values}
    found: list[dict[str, Any]] = []
    for count in range(1, len(options) + 1):
        if len(found) >= MAX_SUGGESTIONS:
            break
        for names in combinations(options, count):
            if any(smaller.keys() <= set(names) for smaller in found):
                continue
            strongest = {name: options[name][-1] for name in names}
            if _fits(work, strongest):
                choices = product(*(options[name] for name in names))
                mildest_first = (dict(zip(names, values, strict=True)) for values in choices)
                found.append(next(each for each in mildest_first if _fits(work, each)))
    return tuple(_suggestion(work, changes) for changes in found[:MAX_SUGGESTIONS])


def _suggestion(work: Workload, changes: dict[str, Any]) -> Suggestion:
    settings = {key: changes[name] for name, key in ADJUSTABLE_KEYS.items() if name in changes}
    for old, new in zip(work.graders, changes.get("graders", work.graders), strict=True):
        settings |= {f"{key}.device": "cpu" for key in old.keys if new != old}
    roles = zip(work.roles, changes.get("roles", work.roles), strict=True)
    return Suggestion(settings, tuple(old.name for old, new in roles if new != old))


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
    if work.trains and work.training_gpus > 1 and work.full_sharding is False:
        yield "full_sharding", [True]
    if work.trains and work.device.is_gpu and work.offload_optimizer is False:
        yield "offload_optimizer", [True]
    if work.device.is_gpu and any(each.place != ON_HOST for each in work.graders):
        yield "graders", [tuple(each._replace(place=ON_HOST) for each in work.graders)]
    if (roles := tuple(_quantized(role, work) for role in work.roles)) != work.roles:
        yield "roles", [roles]
    if work.dtype == "float32" and (work.device.has_bfloat16 or not work.device.is_gpu):
        yield "dtype", ["bfloat16"]
    if (
        work.trains
        and work.optimizer == "adamw"
        and max(work.training_gpus, work.cpu_trainers) <= 1
    ):
        yield "optimizer", ["adamw_8bit"]
    if work.trains and (not work.lora_rank or work.lora_rank > SUGGESTED_LORA_RANK):
        yield "lora_rank", [SUGGESTED_LORA_RANK]
    if not work.is_quantized and work.shape.experts == 1:
        yield "quantization", ["nf4"]
    if work.has_paged_cache and not work.has_engine_settings:  # it shares the trainer's weights
        yield "engine", ["builtin"]


def _quantized(role: Role, work: Workload) -> Role:
    """Only a model with settings of its own can be quantized without the policy."""
    shape = role.shape or work.shape
    can_shrink = role.dtype and shape.experts == 1 and not shape.is_4bit
    return role._replace(quantization="nf4") if can_shrink else role


def _powers_of_two(start: int, stop: int) -> list[int]:
    """Those in `range(start, stop)`, largest first."""
    powers = (2**exponent for exponent in range(16, -1, -1))
    return [power for power in powers if start <= power < stop]


def _fits(work: Workload, changes: dict[str, Any]) -> bool:
    work = replace(work, **{name: value for name, value in changes.items() if name != "engine"})
    if "engine" in changes:
        is_only_child = work.child_processes == 1 and not work.is_split
        children = 0 if is_only_child else work.child_processes
        work = replace(work, has_paged_cache=False, child_processes=children)
    if not work.has_paged_cache and "tensor_parallel" in changes:
        return False
    if work.quantization and (work.has_paged_cache or (work.trains and not work.lora_rank)):
        return False
    if work.is_quantized and work.full_sharding:
        return False
    return fits_on_host(work) and all(estimate.fits for estimate in estimate_memory(work))
