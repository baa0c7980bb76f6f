"""Adds up the memory of everything that shares a device."""

import math
from dataclasses import dataclass, replace

from orchestrator.planning.inputs import Device
from orchestrator.planning.memory.graders import ON_OWN_GPU
from orchestrator.planning.memory.passes import (
    backward_pass,
    forward_tokens,
    frozen_rank,
    largest_pass,
)
from orchestrator.planning.memory.sampling import decoding_memory, replica_memory
from orchestrator.planning.memory.trainer_state import offloaded_bucket, trainer_state
from orchestrator.planning.memory.vision import image_cache
from orchestrator.planning.memory.workload import IMAGE_PARTS, PARTS, Bytes, Workload

# Python, torch and transformers on a CPU; the CUDA context and its workspaces on a GPU.
RUNTIME_BYTES = {"cpu": 600_000_000, "gpu": 1_000_000_000}
CHILD_RUNTIME_BYTES = 500_000_000
# These three are guesses, since nothing has been measured on a GPU.
NCCL_BYTES = 500_000_000
SLEEPING_SERVER_BYTES = 1_500_000_000
"""Its CUDA context, and its graphs and workspaces, which sleeping does not free."""
GPU_FRAGMENTATION = 0.05
"""The share of what an update allocates that is lost between its tensors."""
# On a CPU, fragmentation keeps these shares of what training and sampling free. They are fitted to
# the runs in docs/benchmarks.md.
HEAP_FRAGMENTATION = {"full": (0.05, 0.05), "lora": (0.25, 0.05)}
# A paged KV cache gets this share of the GPU memory that the trainer leaves free.
SAMPLER_HEADROOM = 0.85
# Optimizer state below this share of the GPU is offloaded only if that makes the run fit.
NEGLIGIBLE_STATE = 0.05


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory of each device in a group that does the same work."""

    role: str
    """`training`, `sampling`, `reference`, `graders`, or `all` if the devices do everything."""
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
    offloaded_bytes: int = 0
    """The optimizer state that each of the devices keeps in host memory."""
    pass_tokens: int | None = None
    """The tokens in a trainer's largest pass on a GPU."""


def with_offloading_decided(work: Workload) -> Workload:
    """Offloading costs two copies of the state for each update. So by default it is used only if
    training would not fit without it, or if it more than doubles a KV cache that is too small."""
    if work.offload_optimizer is not None:
        return work
    kept, offloaded = (replace(work, offload_optimizer=each) for each in (False, True))
    if not (capacity := work.device.capacity) or not fits_on_host(offloaded):
        return kept
    freed = trainer_state(kept).total() - trainer_state(offloaded).total()
    if not estimate_memory(kept)[0].fits:
        helps = freed > NEGLIGIBLE_STATE * capacity or estimate_memory(offloaded)[0].fits
    elif work.samples_rollouts and not work.is_split:
        room = _left_for_sampler(kept) - _colocated_sampling(kept)["weights"]
        helps = room < min(freed, _whole_batch_cache(work))
    else:
        helps = False
    return offloaded if helps else kept


def fits_on_host(work: Workload) -> bool:
    """Whether the offloaded state leaves room for a model that is loading, or a server's that is
    asleep. It is assumed to if the host's memory is not known."""
    needed = work.offloaded_bytes + work.published_bytes + work.model_bytes
    return not (work.offloaded_bytes and work.host_memory and needed > work.host_memory)


def estimate_memory(work: Workload) -> tuple[MemoryEstimate, ...]:
    """The trainer's devices come first, if the job trains."""
    estimates = _models_devices(with_offloading_decided(work))
    if not work.grader_bytes(ON_OWN_GPU).total():
        return estimates
    gpu = work.device if work.device.is_gpu else Device("GPU", is_gpu=True)
    return *estimates, _estimate(ON_OWN_GPU, replace(work, device=gpu), 1, Bytes())


def _models_devices(work: Workload) -> tuple[MemoryEstimate, ...]:
    if work.child_processes and not work.device.is_gpu:
        return (_estimate("all" if work.trains else "sampling", work, 1, _cpu_processes(work)),)
    if not work.trains:
        return (_estimate("sampling", work, work.inference_gpus, _replica(work)),)
    if work.device.is_gpu:
        return _split_gpus(work) if work.is_split else (_colocated_gpus(work),)
    state, backward = trainer_state(work), largest_pass(work)
    sampling = _colocated_sampling(work)
    phases = (backward, sampling)
    if work.is_fused:
        shares = HEAP_FRAGMENTATION["lora" if work.lora_rank else "full"]
        fragmented = (
            phase + Bytes(runtime=round(share * phase.total()))
            for phase, share in zip(phases, shares, strict=True)
        )
        return (_estimate("all", work, 1, state + max(fragmented, key=Bytes.total), phases),)
    return (_estimate("all", work, 1, state + backward + sampling),)


def _split_gpus(work: Workload) -> tuple[MemoryEstimate, ...]:
    others = [
        ("sampling", work.inference_gpus, _replica(work)),
        ("reference", work.reference_gpus, frozen_rank(work) + _nccl(work.reference_gpus)),
    ]
    return (
        _trainer_gpus("training", work, _update_phases(work)),
        *(_estimate(role, work, gpus, parts) for role, gpus, parts in others if gpus),
    )


def _colocated_gpus(work: Workload) -> MemoryEstimate:
    """Sampling and training alternate, and each frees its memory for the other."""
    server = Bytes()
    if work.sampling and not _shares_weights(work):
        server = Bytes(runtime=SLEEPING_SERVER_BYTES) + _nccl(work.tensor_parallel)
    phases = tuple(server + each for each in (*_update_phases(work), _colocated_sampling(work)))
    share = None
    if work.has_paged_cache and (capacity := work.device.capacity):
        # Most of what the trainer leaves free between steps, and at least what one episode needs.
        taken = max(SAMPLER_HEADROOM * _left_for_sampler(work), phases[-1].total())
        share = math.ceil(100 * taken / capacity) / 100
    return replace(_trainer_gpus("all", work, phases), sampler_share=share)


def _trainer_gpus(role: str, work: Workload, phases: tuple[Bytes, ...]) -> MemoryEstimate:
    ranks = max(1, work.training_gpus)
    peak = trainer_state(work) + _nccl(ranks) + max(phases, key=Bytes.total)
    estimate = _estimate(role, work, ranks, peak, phases)
    offloaded = work.offloaded_bytes // work.shards
    return replace(estimate, offloaded_bytes=offloaded, pass_tokens=forward_tokens(work))


def _update_phases(work: Workload) -> tuple[Bytes, ...]:
    """The passes, and then the optimizer's step if that brings offloaded state to the GPU."""
    phases = [largest_pass(work)]
    for model in work.trained if work.offloaded_bytes else ():
        gradients = backward_pass(model, tokens=0)["gradients"]
        phases.append(Bytes(gradients=gradients, optimizer=offloaded_bucket(model)))
    return tuple(each + Bytes(runtime=round(GPU_FRAGMENTATION * each.total())) for each in phases)


def _shares_weights(work: Workload) -> bool:
    return not work.child_processes and work.training_gpus <= 1


def _colocated_sampling(work: Workload) -> Bytes:
    return decoding_memory(work) if _shares_weights(work) else replica_memory(work)


def _replica(work: Workload) -> Bytes:
    return replica_memory(work) + _nccl(work.tensor_parallel)


def _nccl(ranks: int) -> Bytes:
    return Bytes(runtime=NCCL_BYTES if ranks > 1 else 0)


def _left_for_sampler(work: Workload) -> int:
    """What a colocated trainer leaves of each GPU between its steps."""
    held = trainer_state(work) + _nccl(work.training_gpus) + work.grader_bytes("all")
    return (work.device.capacity or 0) - held.total() - RUNTIME_BYTES["gpu"]


def _whole_batch_cache(work: Workload) -> int:
    """The KV cache on each GPU with which no episode of a training batch would have to wait."""
    episodes, _, tokens = work.sampling[-1]
    per_token = work.sampling_memory.cache_per_token
    return min(episodes, work.concurrency) * tokens * per_token // max(1, work.inference_gpus)


def _estimate(
    role: str, work: Workload, devices: int, peak: Bytes, phases: tuple[Bytes, ...] = ()
) -> MemoryEstimate:
    device = work.device
    peak = peak + Bytes(runtime=RUNTIME_BYTES[work.device_type]) + work.grader_bytes(role)
    if role == "sampling":  # in a job that only samples, these are all the devices
        peak += work.grader_bytes("all")
    if not device.is_gpu:
        peak += image_cache(work)
    parts = PARTS + IMAGE_PARTS if work.images else PARTS
    return MemoryEstimate(
        role=role,
        device=device.name,
        devices=max(1, devices),
        parts={part: max(each[part] for each in (peak, *phases)) for part in parts},
        peak_bytes=peak.total(),
        capacity_bytes=device.capacity,
        fits=peak.total() <= device.capacity if device.capacity else None,
        measured=not (device.is_gpu or work.child_processes or work.has_paged_cache or work.images),
    )


def _cpu_processes(work: Workload) -> Bytes:
    """The processes share one machine's memory, and their peaks add up."""
    parts = Bytes(runtime=work.child_processes * CHILD_RUNTIME_BYTES, weights=work.published_bytes)
    parts.update({part: size * work.cpu_replicas for part, size in replica_memory(work).items()})
    if work.trains:
        sharded = replace(work, training_gpus=work.cpu_trainers)
        rank = trainer_state(sharded) + largest_pass(sharded)
        parts.update({part: size * work.cpu_trainers for part, size in rank.items()})
    return parts
