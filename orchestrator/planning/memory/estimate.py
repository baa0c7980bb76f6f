"""Adds up the memory of everything that shares a device."""

import math
from dataclasses import dataclass, replace

from orchestrator.planning.memory.passes import backward_pass, frozen_rank
from orchestrator.planning.memory.sampling import decoding_memory, replica_memory
from orchestrator.planning.memory.trainer_state import trainer_state
from orchestrator.planning.memory.workload import PARTS, Bytes, Workload

# Python, torch and transformers on a CPU; the CUDA context and its workspaces on a GPU.
RUNTIME_BYTES = {"cpu": 600_000_000, "gpu": 1_000_000_000}
CHILD_RUNTIME_BYTES = 500_000_000
# On a CPU, fragmentation keeps these shares of what training and sampling free.
HEAP_FRAGMENTATION = (0.35, 0.05)
# A paged KV cache gets this share of the GPU memory that the trainer leaves free.
SAMPLER_HEADROOM = 0.85


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory of each device in a group that does the same work."""

    role: str
    """`training`, `sampling`, `reference`, or `all` if the devices do everything."""
    device: str
    devices: int
    parts: dict[str, int]
    """Each part at its own peak. They may add up to more than `peak_bytes`."""
    peak_bytes: int
    capacity_bytes: int | None
    fits: bool | None
    measured: bool
    """Whether the formula has been compared with real runs on this kind of device."""
    sampler_share: float | None = None
    """The share of a GPU that a colocated vLLM may take while it is awake."""


def estimate_memory(work: Workload) -> tuple[MemoryEstimate, ...]:
    if work.child_processes and not work.device.is_gpu:
        return (_estimate("all" if work.trains else "sampling", work, 1, _cpu_processes(work)),)
    if not work.trains:
        return (_estimate("sampling", work, work.inference_gpus, replica_memory(work)),)
    state, backward = trainer_state(work), backward_pass(work)
    if work.is_split and work.device.is_gpu:
        roles = [
            ("training", work.training_gpus or 1, state + backward),
            ("sampling", work.inference_gpus, replica_memory(work)),
            ("reference", work.reference_gpus, frozen_rank(work)),
        ]
        return tuple(_estimate(role, work, gpus, parts) for role, gpus, parts in roles if gpus)

    shares_weights = not work.child_processes and work.training_gpus <= 1
    sampling = decoding_memory(work) if shares_weights else replica_memory(work)
    phases = (backward, sampling)
    if work.device.is_gpu:  # the phases alternate, and each frees its memory for the other
        peak = state + max(phases, key=Bytes.total)
        estimate = _estimate("all", work, work.training_gpus, peak, phases)
        return (replace(estimate, sampler_share=_sampler_share(work)),)
    if work.is_fused:
        fragmented = (
            phase + Bytes(runtime=round(share * phase.total()))
            for phase, share in zip(phases, HEAP_FRAGMENTATION, strict=True)
        )
        return (_estimate("all", work, 1, state + max(fragmented, key=Bytes.total), phases),)
    return (_estimate("all", work, 1, state + backward + sampling),)


def _estimate(
    role: str, work: Workload, devices: int, peak: Bytes, phases: tuple[Bytes, ...] = ()
) -> MemoryEstimate:
    device = work.device
    peak = peak + Bytes(runtime=RUNTIME_BYTES[work.device_type])
    return MemoryEstimate(
        role=role,
        device=device.name,
        devices=max(1, devices),
        parts={part: max(each[part] for each in (peak, *phases)) for part in PARTS},
        peak_bytes=peak.total(),
        capacity_bytes=device.capacity,
        fits=peak.total() <= device.capacity if device.capacity else None,
        measured=not device.is_gpu and not work.child_processes and not work.has_paged_cache,
    )


def _sampler_share(work: Workload) -> float | None:
    """Most of what the trainer leaves free between steps, and at least what one episode needs."""
    if not work.has_paged_cache or not (capacity := work.device.capacity):
        return None
    free = capacity - trainer_state(work).total() - RUNTIME_BYTES["gpu"]
    return (
        math.ceil(100 * max(SAMPLER_HEADROOM * free, replica_memory(work).total()) / capacity) / 100
    )


def _cpu_processes(work: Workload) -> Bytes:
    """The processes share one machine's memory, and their peaks add up."""
    parts = Bytes(runtime=work.child_processes * CHILD_RUNTIME_BYTES, weights=work.published_bytes)
    parts.update({part: size * work.cpu_replicas for part, size in replica_memory(work).items()})
    if work.trains:
        sharded = replace(work, training_gpus=work.cpu_trainers)
        rank = trainer_state(sharded) + backward_pass(sharded)
        parts.update({part: size * work.cpu_trainers for part, size in rank.items()})
    return parts
