"""Peak memory on each kind of device. docs/config/checking.md derives the formula."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from orchestrator.planning.workload import Workload

PARTS = (
    "runtime",
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "logits",
    "kv_cache",
    "packed_weights",
)
# Python, torch and transformers on a CPU; the CUDA context and its workspaces on a GPU.
RUNTIME_BYTES = {"cpu": 600_000_000, "gpu": 1_000_000_000}
CHILD_RUNTIME_BYTES = 500_000_000
SPARE_CACHE_TOKENS = 32
PREFILL_TOKENS = {"cpu": 1024, "gpu": 8192}
LOGIT_CHUNK_BYTES = {"cpu": 16 * 2**20, "gpu": 512 * 2**20}
# Of what training and sampling free, the shares that a CPU's allocator keeps in holes.
HEAP_SLACK = (0.35, 0.05)
SAMPLER_LOGIT_COPIES = 4
SAMPLER_HEADROOM = 0.85

Bytes = Counter[str]


@dataclass(frozen=True)
class Memory:
    role: str
    device: str
    devices: int
    parts: dict[str, int]
    peak_bytes: int
    capacity_bytes: int | None
    fits: bool | None
    measured: bool
    """Whether the formula has been compared with real runs on this kind of device."""
    sampler_share: float | None = None
    """Of a GPU that vLLM shares with the trainer, what it may take while awake."""


def estimate(work: Workload) -> tuple[Memory, ...]:
    if work.other_processes and not work.device.is_gpu:
        return (_memory("all" if work.trains else "sampling", work, 1, _cpu_processes(work)),)
    if not work.trains:
        return (_memory("sampling", work, work.inference_gpus, _sampler(work)),)
    if work.is_split and work.device.is_gpu:
        roles = [
            ("training", work.training_gpus or 1, _state(work) + _backward(work)),
            ("sampling", work.inference_gpus, _sampler(work)),
            ("reference", work.reference_gpus, _reference(work)),
        ]
        return tuple(_memory(role, work, gpus, parts) for role, gpus, parts in roles if gpus)
    own_weights = bool(work.other_processes) or work.training_gpus > 1
    sampling = _sampler(work) if own_weights else _decoding(work)
    phases = (_backward(work), sampling)
    if work.device.is_gpu:  # they take turns, and each frees its memory for the other
        passing = max(phases, key=Bytes.total)
        shared = _memory("all", work, work.training_gpus, _state(work) + passing, phases)
        return (replace(shared, sampler_share=_sampler_share(work)),)
    if work.path == "tuned":
        with_holes = (
            phase + Bytes(runtime=round(share * phase.total()))
            for phase, share in zip(phases, HEAP_SLACK, strict=True)
        )
        passing = max(with_holes, key=Bytes.total)
        return (_memory("all", work, 1, _state(work) + passing, phases),)
    return (_memory("all", work, 1, _state(work) + phases[0] + phases[1]),)


def _sampler_share(work: Workload) -> float | None:
    """Most of what the trainer leaves between its steps, and at least what one episode needs."""
    if not work.uses_vllm or not (capacity := work.device.capacity):
        return None
    left = capacity - _state(work).total() - RUNTIME_BYTES["gpu"]
    return math.ceil(100 * max(SAMPLER_HEADROOM * left, _sampler(work).total()) / capacity) / 100


def _cpu_processes(work: Workload) -> Bytes:
    """They share one memory, and none gives its part back for another."""
    parts = Bytes(runtime=work.other_processes * CHILD_RUNTIME_BYTES)
    parts.update({part: size * work.cpu_replicas for part, size in _sampler(work).items()})
    if work.trains:
        rank = replace(work, training_gpus=work.cpu_trainers)
        own = _state(rank) + _backward(rank)
        parts.update({part: size * work.cpu_trainers for part, size in own.items()})
    return parts


def _memory(
    role: str, work: Workload, devices: int, peak: Bytes, phases: tuple[Bytes, ...] = ()
) -> Memory:
    device = work.device
    peak = peak + Bytes(runtime=RUNTIME_BYTES[_kind(work)])
    return Memory(
        role=role,
        device=device.name,
        devices=max(1, devices),
        parts={part: max(each[part] for each in (peak, *phases)) for part in PARTS},
        peak_bytes=peak.total(),
        capacity_bytes=device.capacity,
        fits=peak.total() <= device.capacity if device.capacity else None,
        measured=not device.is_gpu and not work.other_processes and not work.uses_vllm,
    )


def _state(work: Workload) -> Bytes:
    """What the trainer holds for the whole run, sharded over its GPUs."""
    shape, shards = work.shape, max(1, work.training_gpus)
    has_reference = work.has_kl and not work.lora_rank and not work.reference_gpus
    weights = (work.model_bytes * (1 + has_reference) + 4 * work.adapter_parameters) // shards
    if shards > 1:  # the layer at work and the next are gathered whole
        weights += (2 * shape.layer_parameters + shape.embedding_parameters) * work.number_bytes
        if work.dtype == "bfloat16" and not work.lora_rank:  # the shard is the float32 copy
            weights -= work.model_bytes // shards
    return Bytes(weights=weights, optimizer=work.optimizer_bytes // shards)


def _backward(work: Workload) -> Bytes:
    shape, shards = work.shape, max(1, work.training_gpus)
    tokens = _pass_tokens(work)
    per_layer = _layer_activations(work)
    kept = shape.layers * per_layer
    if work.gradient_checkpointing:
        kept = shape.layers * shape.hidden * work.number_bytes + per_layer
    predicted = max(work.reply_tokens, tokens - work.prompt_tokens)
    logits = 2 * predicted * shape.vocabulary * work.number_bytes  # with their gradient
    gradients = 4 * _trained(work) // shards
    if shards > 1 and not work.lora_rank:  # FSDP's buffers for the largest unit
        gradients += 8 * max(shape.layer_parameters, shape.embedding_parameters)
    if work.path == "tuned":
        logits = LOGIT_CHUNK_BYTES[_kind(work)]
        kept += (work.prompt_tokens + work.reply_tokens) * work.number_bytes  # attention's masks
        gradients += 0 if work.lora_rank else shape.embedding_parameters * work.number_bytes
    return Bytes(gradients=gradients, activations=tokens * kept, logits=logits)


def _reference(work: Workload) -> Bytes:
    tokens = _pass_tokens(work)
    return Bytes(
        weights=work.model_bytes // max(1, work.reference_gpus),
        activations=tokens * _layer_activations(work),
        logits=tokens * work.shape.vocabulary * work.number_bytes,
    )


def _sampler(work: Workload) -> Bytes:
    parts = _decoding(work) + Bytes(weights=work.model_bytes)
    return Bytes({part: size // work.tensor_parallel for part, size in parts.items()})


def _decoding(work: Workload) -> Bytes:
    """The costliest of training's batches and the evaluation sets'."""
    shape, replicas = (
        work.shape,
        max(1, work.inference_gpus // work.tensor_parallel, work.cpu_replicas),
    )
    per_token = 2 * shape.layers * shape.kv_width * work.number_bytes
    batches = [Bytes()]
    for episodes, group_size, length in work.sampling:
        rows = math.ceil(min(episodes, work.concurrency) / replicas)
        prompts, prompt = math.ceil(rows / group_size), work.prompt_tokens
        cached, prefilled = rows * (length + SPARE_CACHE_TOKENS), prompts * prompt
        if work.uses_vllm:  # it queues what its cache can't hold, so one episode is enough
            cached, prefilled = length + SPARE_CACHE_TOKENS, prompt
        elif work.path == "tuned":  # a buffer that is filled or grown is there twice
            cached = 2 * (prefilled + rows * (length - prompt + SPARE_CACHE_TOKENS))
            prefilled = min(prefilled, PREFILL_TOKENS[_kind(work)])
        elif work.has_turns:  # each turn copies the episodes' caches into a new batch
            cached *= 2
        batches.append(
            Bytes(
                kv_cache=cached * per_token,
                activations=prefilled * _layer_activations(work),
                logits=rows * shape.vocabulary * 4 * SAMPLER_LOGIT_COPIES,
            )
        )
    is_packed = work.path == "tuned" and not work.device.is_gpu and work.dtype == "float32"
    packed = Bytes(packed_weights=work.model_bytes * (is_packed and bool(work.sampling)))
    return max(batches, key=Bytes.total) + packed


def _kind(work: Workload) -> str:
    return "gpu" if work.device.is_gpu else "cpu"


def _trained(work: Workload) -> int:
    return work.adapter_parameters or work.shape.parameters


def _pass_tokens(work: Workload) -> int:
    share = work.update_tokens // max(1, work.training_gpus)
    return max(work.prompt_tokens + work.reply_tokens, min(work.micro_batch_tokens, share))


def _layer_activations(work: Workload) -> int:
    """Bytes that one layer keeps of one token for the backward pass."""
    shape = work.shape
    mlp = shape.mlp_width * shape.active_experts
    numbers = 6 * shape.hidden + 5 * shape.query_width + 4 * mlp
    if work.path == "tuned":
        numbers = 2 * shape.hidden + 3 * shape.query_width + 3 * shape.kv_width + 2 * mlp
    elif (
        work.lora_rank and not work.device.is_gpu
    ):  # each adapter's output leaves a hole in the heap
        numbers += 2 * shape.hidden + shape.query_width + 2 * shape.kv_width + 2 * mlp
    # A bfloat16 layer's input is copied to float32 for each adapter on it.
    copies = 5 * shape.hidden + shape.query_width + mlp
    is_copied = bool(work.lora_rank) and work.dtype == "bfloat16"
    return numbers * work.number_bytes + 4 * copies * is_copied
