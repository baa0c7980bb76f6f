"""Estimates peak memory on each device, and suggests settings with which a run would fit."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations, product
from typing import Any, NamedTuple, Self

from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.training import DEFAULT_MICRO_BATCH_TOKENS
from orchestrator.models.families import ComputePath, path_with_adapters
from orchestrator.planning.inputs import Device, PlanInputs
from orchestrator.planning.model_shape import ModelShape
from orchestrator.planning.placement import place_processes, samples_in_driver, trains_in_driver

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
Bytes = Counter[str]
"""Memory by the names in `PARTS`."""

# Python, torch and transformers on a CPU; the CUDA context and its workspaces on a GPU.
RUNTIME_BYTES = {"cpu": 600_000_000, "gpu": 1_000_000_000}
CHILD_RUNTIME_BYTES = 500_000_000
ASSUMED_OBSERVATION_TOKENS = 64
SPARE_CACHE_TOKENS = 32
PREFILL_TOKENS = {"cpu": 1024, "gpu": 8192}
LOGIT_CHUNK_BYTES = {"cpu": 16 * 2**20, "gpu": 512 * 2**20}
SAMPLER_LOGIT_COPIES = 4
# On a CPU, fragmentation keeps these shares of what training and sampling free.
HEAP_FRAGMENTATION = (0.35, 0.05)
# A paged KV cache gets this share of the GPU memory that the trainer leaves free.
SAMPLER_HEADROOM = 0.85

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


class SamplingBatch(NamedTuple):
    episodes: int
    group_size: int
    """How many of the episodes share a prompt."""
    tokens: int
    """The length of one episode, with its prompt."""


@dataclass(frozen=True)
class Workload:
    """Everything about one job that determines its memory."""

    shape: ModelShape
    device: Device
    trained_models: int
    """How many of the stage's roles are trained. It is 0 for a job that does not train."""
    frozen_models: int
    is_split: bool
    has_paged_cache: bool
    has_tensor_parallel: bool
    training_gpus: int
    inference_gpus: int
    reference_gpus: int
    tensor_parallel: int
    cpu_replicas: int
    cpu_trainers: int
    child_processes: int
    """Replicas, ranks and their launchers."""
    dtype: str
    lora_rank: int | None
    lora_targets: tuple[str, ...] | None
    gradient_checkpointing: bool
    micro_batch_tokens: int
    concurrency: int
    is_multi_turn: bool
    prompt_tokens: int
    reply_tokens: int
    """The rest of a training sequence, after its prompt."""
    update_tokens: int
    """The tokens in one update. A group's prompt counts once."""
    sampling: tuple[SamplingBatch, ...]
    """One for each evaluation set, and one for training if that samples."""

    @classmethod
    def of(cls, stage: ResolvedStage, inputs: PlanInputs, trains: bool) -> Self | None:
        """None if the model's sizes are unknown, or if it runs behind an endpoint."""
        settings = stage.settings
        rollout, training, topology = settings.rollout, settings.training, settings.topology
        if inputs.shape is None or topology.is_remote:
            return None
        limit = rollout.max_total_tokens or inputs.context or math.inf
        prompt = int(min(inputs.prompt_tokens(settings), limit))

        def episode_tokens(max_new_tokens: int) -> int:
            observation = rollout.max_observation_tokens or ASSUMED_OBSERVATION_TOKENS
            turns = settings.max_turns
            return int(min(prompt + turns * max_new_tokens + (turns - 1) * observation, limit))

        sampling = [
            SamplingBatch((tasks or rollout.concurrency) * samples, samples, episode_tokens(tokens))
            for tasks, samples, tokens in inputs.set_sizes(settings)
        ]
        reply = episode_tokens(rollout.max_new_tokens) - prompt
        replies = max(1, rollout.batch_size // training.updates_per_step)
        update = math.ceil(replies / rollout.group_size) * prompt + replies * reply
        if trains and stage.spec.samples_rollouts:
            sampling.append(SamplingBatch(rollout.batch_size, rollout.group_size, prompt + reply))
        elif trains:
            batch = stage.spec.row_batch()
            prompt, reply = 0, inputs.row_tokens(batch.max_tokens)
            update = batch.rows * reply

        device, model, lora = inputs.device(settings), settings.model, settings.model.lora
        roles = stage.roles if trains else ()
        default_tokens = DEFAULT_MICRO_BATCH_TOKENS["gpu" if device.is_gpu else "cpu"]
        default_dtype = "bfloat16" if device.has_bfloat16 else "float32"
        return cls(
            shape=inputs.shape,
            device=device,
            trained_models=sum(role.is_trained for role in roles),
            frozen_models=sum(not role.is_trained for role in roles),
            is_split=topology.type != "colocated",
            has_paged_cache=topology.engine_kind.has_paged_cache,
            has_tensor_parallel=topology.engine_kind.has_tensor_parallel,
            training_gpus=settings.training_gpus,
            inference_gpus=settings.inference_gpus,
            reference_gpus=topology.gpus_for_reference,
            tensor_parallel=topology.tensor_parallel,
            cpu_replicas=0 if topology.url else topology.cpu_replicas,
            cpu_trainers=topology.cpu_trainers,
            child_processes=_count_child_processes(stage, trains),
            dtype=default_dtype if model.dtype == "auto" else model.dtype,
            lora_rank=lora.rank if lora else None,
            lora_targets=tuple(lora.target_modules) if lora and lora.target_modules else None,
            gradient_checkpointing=training.gradient_checkpointing,
            micro_batch_tokens=training.micro_batch_tokens
            or max(default_tokens, (prompt + reply) * 3 // 2),
            concurrency=rollout.concurrency,
            is_multi_turn=settings.max_turns > 1,
            prompt_tokens=prompt,
            reply_tokens=reply,
            update_tokens=update,
            sampling=tuple(sampling),
        )

    @property
    def trains(self) -> bool:
        return self.trained_models > 0

    @property
    def path(self) -> ComputePath:
        return path_with_adapters(self.shape.path, self.lora_targets or ())

    @property
    def is_fused(self) -> bool:
        """Whether the model runs through rlrun's own forward pass."""
        return self.path == "tuned"

    @property
    def device_type(self) -> str:
        return "gpu" if self.device.is_gpu else "cpu"

    @property
    def dtype_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def model_bytes(self) -> int:
        return self.shape.parameters * self.dtype_bytes

    @property
    def adapter_parameters(self) -> int:
        return self.shape.lora_parameters(self.lora_rank or 0, self.lora_targets)

    @property
    def trained_parameters(self) -> int:
        return self.adapter_parameters or self.shape.parameters

    @property
    def trained_bytes(self) -> int:
        """The size of one model's trained weights. An adapter is always float32."""
        return 4 * self.adapter_parameters or self.model_bytes

    @property
    def optimizer_bytes(self) -> int:
        """AdamW's two moments for one model, and a float32 master copy of bfloat16 weights."""
        has_master_copy = self.dtype == "bfloat16" and not self.lora_rank
        return self.trained_parameters * (8 + 4 * has_master_copy)

    @property
    def checkpoint_bytes(self) -> int:
        return self.trained_models * (self.trained_bytes + self.optimizer_bytes)

    @property
    def forward_tokens(self) -> int:
        """The tokens in the largest forward pass. One sequence is never split."""
        per_rank = self.update_tokens // max(1, self.training_gpus)
        return max(self.prompt_tokens + self.reply_tokens, min(self.micro_batch_tokens, per_rank))


def _count_child_processes(stage: ResolvedStage, trains: bool) -> int:
    placement = place_processes(stage, gpus=0)
    has_ranks = trains and not trains_in_driver(stage.settings)
    slots = [*placement.trainers, *placement.reference] if has_ranks else []
    replicas = 0 if samples_in_driver(stage.settings) else len(placement.replicas)
    return replicas + sum(1 + slot.processes for slot in slots)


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
        return (_estimate("sampling", work, work.inference_gpus, _replica(work)),)
    state, backward = _trainer_state(work), _backward_pass(work)
    if work.is_split and work.device.is_gpu:
        roles = [
            ("training", work.training_gpus or 1, state + backward),
            ("sampling", work.inference_gpus, _replica(work)),
            ("reference", work.reference_gpus, _frozen_rank(work)),
        ]
        return tuple(_estimate(role, work, gpus, parts) for role, gpus, parts in roles if gpus)

    shares_weights = not work.child_processes and work.training_gpus <= 1
    sampling = _decoding(work) if shares_weights else _replica(work)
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
    free = capacity - _trainer_state(work).total() - RUNTIME_BYTES["gpu"]
    return math.ceil(100 * max(SAMPLER_HEADROOM * free, _replica(work).total()) / capacity) / 100


def _cpu_processes(work: Workload) -> Bytes:
    """The processes share one machine's memory, and their peaks add up."""
    parts = Bytes(runtime=work.child_processes * CHILD_RUNTIME_BYTES)
    parts.update({part: size * work.cpu_replicas for part, size in _replica(work).items()})
    if work.trains:
        sharded = replace(work, training_gpus=work.cpu_trainers)
        rank = _trainer_state(sharded) + _backward_pass(sharded)
        parts.update({part: size * work.cpu_trainers for part, size in rank.items()})
    return parts


def _trainer_state(work: Workload) -> Bytes:
    """What one trainer rank holds for the whole stage."""
    shape, shards, trained = work.shape, max(1, work.training_gpus), work.trained_models
    # With LoRA, a frozen model is the trained one with its adapter switched off.
    frozen = 0 if work.lora_rank or work.reference_gpus else work.frozen_models
    adapters = trained * 4 * work.adapter_parameters
    weights = (work.model_bytes * (trained + frozen) + adapters) // shards
    if shards > 1:  # FSDP gathers the current layer and the next one in full
        weights += (2 * shape.layer_parameters + shape.embedding_parameters) * work.dtype_bytes
        if work.dtype == "bfloat16" and not work.lora_rank:  # the shard is the master copy
            weights -= trained * work.model_bytes // shards
    return Bytes(weights=weights, optimizer=trained * work.optimizer_bytes // shards)


def _backward_pass(work: Workload) -> Bytes:
    """What one rank needs on top of its state. Models are updated one at a time."""
    shape, shards, tokens = work.shape, max(1, work.training_gpus), work.forward_tokens
    per_layer = _layer_activations(work)
    per_token = shape.layers * per_layer
    if work.gradient_checkpointing:
        per_token = shape.layers * shape.hidden * work.dtype_bytes + per_layer
    predicted = max(work.reply_tokens, tokens - work.prompt_tokens)
    logits = 2 * predicted * shape.vocabulary * work.dtype_bytes  # with their gradient
    gradients = 4 * work.trained_parameters // shards
    if shards > 1 and not work.lora_rank:  # FSDP's buffers for the largest unit
        gradients += 8 * max(shape.layer_parameters, shape.embedding_parameters)
    if work.is_fused:
        logits = LOGIT_CHUNK_BYTES[work.device_type]
        per_token += (work.prompt_tokens + work.reply_tokens) * work.dtype_bytes  # attention masks
        gradients += 0 if work.lora_rank else shape.embedding_parameters * work.dtype_bytes
    return Bytes(gradients=gradients, activations=tokens * per_token, logits=logits)


def _frozen_rank(work: Workload) -> Bytes:
    return Bytes(
        weights=max(1, work.frozen_models) * work.model_bytes // max(1, work.reference_gpus),
        activations=work.forward_tokens * _layer_activations(work),
        logits=work.forward_tokens * work.shape.vocabulary * work.dtype_bytes,
    )


def _replica(work: Workload) -> Bytes:
    """One device of a sampler that has its own copy of the weights."""
    parts = _decoding(work) + Bytes(weights=work.model_bytes)
    return Bytes({part: size // work.tensor_parallel for part, size in parts.items()})


def _decoding(work: Workload) -> Bytes:
    """What a sampler needs besides its weights, for the most expensive of its batches."""
    shape, prompt = work.shape, work.prompt_tokens
    replicas = max(1, work.inference_gpus // work.tensor_parallel, work.cpu_replicas)
    cache_per_token = 2 * shape.layers * shape.kv_width * work.dtype_bytes
    batches = [Bytes()]
    for episodes, group_size, length in work.sampling:
        rows = math.ceil(min(episodes, work.concurrency) / replicas)
        cached = rows * (length + SPARE_CACHE_TOKENS)
        prefilled = math.ceil(rows / group_size) * prompt
        if work.has_paged_cache:  # it queues what does not fit, so one episode is enough
            cached, prefilled = length + SPARE_CACHE_TOKENS, prompt
        elif work.is_fused:  # a buffer exists twice while it is being filled or grown
            cached = 2 * (prefilled + rows * (length - prompt + SPARE_CACHE_TOKENS))
            prefilled = min(prefilled, PREFILL_TOKENS[work.device_type])
        elif work.is_multi_turn:  # each turn copies the episodes' caches into a new batch
            cached *= 2
        batches.append(
            Bytes(
                kv_cache=cached * cache_per_token,
                activations=prefilled * _layer_activations(work),
                logits=rows * shape.vocabulary * 4 * SAMPLER_LOGIT_COPIES,
            )
        )
    is_packed = work.is_fused and not work.device.is_gpu and work.dtype == "float32"
    packed = Bytes(packed_weights=work.model_bytes if is_packed and work.sampling else 0)
    return max(batches, key=Bytes.total) + packed


def _layer_activations(work: Workload) -> int:
    """The bytes that one layer keeps of one token for the backward pass."""
    shape = work.shape
    mlp = shape.mlp_width * shape.active_experts
    numbers = 6 * shape.hidden + 5 * shape.query_width + 4 * mlp
    if work.is_fused:
        numbers = 2 * shape.hidden + 3 * shape.query_width + 3 * shape.kv_width + 2 * mlp
    elif work.lora_rank and not work.device.is_gpu:
        # The freed output of each adapter fragments the heap.
        numbers += 2 * shape.hidden + shape.query_width + 2 * shape.kv_width + 2 * mlp
    # A bfloat16 layer's input is copied to float32 for each adapter on it.
    copies = 5 * shape.hidden + shape.query_width + mlp
    is_copied = bool(work.lora_rank) and work.dtype == "bfloat16"
    return numbers * work.dtype_bytes + 4 * copies * is_copied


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
        yield "micro_batch_tokens", _powers_of_two(max(1, longest // 2), work.micro_batch_tokens)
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
