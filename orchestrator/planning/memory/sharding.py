"""Decides whether trainer ranks have room for the whole model. The ranks do as the plan says."""

from dataclasses import replace

from orchestrator.planning.memory.estimate import estimate_memory
from orchestrator.planning.memory.graders import ON_OWN_GPU
from orchestrator.planning.memory.workload import Workload

MAX_SHARE = 0.9
"""The estimate must leave some of the GPU free, since full sharding would have."""
EFFICIENT_PASS_TOKENS = 4096
"""Passes may shrink this far to make room. Smaller ones leave the GPU waiting for the host."""


def with_sharding_chosen(work: Workload) -> Workload:
    """Fills in `full_sharding`, if the config leaves it open. It stays on where memory is unknown,
    and on CPUs, whose ranks share one memory."""
    if work.is_quantized:
        return replace(work, full_sharding=False)
    if work.full_sharding is not None:
        return work
    capacity = work.device.capacity if work.device.is_gpu and work.training_gpus > 1 else None
    tokens = work.micro_batch_tokens or EFFICIENT_PASS_TOKENS
    # Offloading costs more than the traffic that it would save, so it is not counted on.
    offloads = bool(work.offload_optimizer)
    whole = replace(
        work, full_sharding=False, micro_batch_tokens=tokens, offload_optimizer=offloads
    )
    has_room = capacity and all(
        each.peak_bytes <= MAX_SHARE * capacity
        for each in estimate_memory(whole)
        if each.role not in ("sampling", ON_OWN_GPU)
    )
    return replace(work, full_sharding=not has_room)
