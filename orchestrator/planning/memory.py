"""Estimates peak memory on each device, and suggests settings with which a run would fit."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations, product
from typing import Any, Self

from orchestrator.config.run import Config
from orchestrator.config.training import DEFAULT_MICRO_BATCH_TOKENS
from orchestrator.models.families import ComputePath, path_with_adapters
from orchestrator.planning.inputs import Device, PlanInputs
from orchestrator.planning.model_shape import ModelShape
from orchestrator.planning.placement import place_processes, samples_in_driver, trains_in_driver

ASSUMED_OBSERVATION_TOKENS = 64


@dataclass(frozen=True)
class Workload:
    shape: ModelShape
    device: Device
    trains: bool
    is_split: bool
    uses_vllm: bool
    training_gpus: int
    inference_gpus: int
    reference_gpus: int
    tensor_parallel: int
    cpu_replicas: int
    cpu_trainers: int
    other_processes: int
    """Beside the run's own: replicas, ranks and their launchers."""
    dtype: str
    lora_rank: int | None
    lora_targets: tuple[str, ...] | None
    has_kl: bool
    gradient_checkpointing: bool
    micro_batch_tokens: int
    concurrency: int
    has_turns: bool
    prompt_tokens: int
    reply_tokens: int
    """In an episode of training."""
    update_tokens: int
    """Distinct tokens in one update."""
    sampling: tuple[tuple[int, int, int], ...]
    """For training and each evaluation set: episodes, how many share a prompt, and their length."""

    @classmethod
    def of(cls, config: Config, facts: PlanInputs, trains: bool) -> Self | None:
        if facts.shape is None or config.topology.engine == "openai":
            return None
        rollout, training, topology = config.rollout, config.training, config.topology
        device, lora = facts.device(config), config.model.lora
        limit = rollout.max_total_tokens or facts.context or math.inf
        prompt = int(min(facts.prompt_tokens(config), limit))

        def episode(max_new_tokens: int) -> int:
            each = rollout.max_observation_tokens or ASSUMED_OBSERVATION_TOKENS
            observed = (config.max_turns - 1) * each
            return int(min(prompt + config.max_turns * max_new_tokens + observed, limit))

        reply = episode(rollout.max_new_tokens) - prompt
        replies = max(1, rollout.batch_size // training.updates_per_step)
        update = math.ceil(replies / rollout.group_size) * prompt + replies * reply
        sampling = [
            ((tasks or rollout.concurrency) * samples, samples, episode(max_new_tokens))
            for tasks, samples, max_new_tokens in facts.set_sizes(config)
        ]
        if trains and config.sft_stages:
            ((_, stage),) = config.sft_stages
            prompt, reply = 0, facts.demonstration_tokens(stage)
            update = stage.batch_size * reply
        elif trains:
            sampling.append((rollout.batch_size, rollout.group_size, prompt + reply))
        automatic = DEFAULT_MICRO_BATCH_TOKENS["cuda" if device.is_gpu else "cpu"]
        usual_dtype = "bfloat16" if device.has_bfloat16 else "float32"
        return cls(
            shape=facts.shape,
            device=device,
            trains=trains,
            is_split=topology.type != "colocated",
            uses_vllm=topology.engine == "vllm",
            training_gpus=config.training_gpus,
            inference_gpus=config.inference_gpus,
            reference_gpus=topology.gpus_for_reference,
            tensor_parallel=topology.tensor_parallel,
            cpu_replicas=0 if topology.url else topology.cpu_replicas,
            cpu_trainers=topology.cpu_trainers,
            other_processes=_other_processes(config, trains),
            dtype=usual_dtype if config.model.dtype == "auto" else config.model.dtype,
            lora_rank=lora.rank if lora else None,
            lora_targets=tuple(lora.target_modules) if lora and lora.target_modules else None,
            has_kl=bool(config.algorithm.kl_coef) and config.has_rl_stage,
            gradient_checkpointing=training.gradient_checkpointing,
            micro_batch_tokens=training.micro_batch_tokens
            or max(automatic, (prompt + reply) * 3 // 2),
            concurrency=rollout.concurrency,
            has_turns=config.max_turns > 1,
            prompt_tokens=prompt,
            reply_tokens=reply,
            update_tokens=update,
            sampling=tuple(sampling),
        )

    @property
    def path(self) -> ComputePath:
        return path_with_adapters(self.shape.path, self.lora_targets or ())

    @property
    def number_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def model_bytes(self) -> int:
        return self.shape.parameters * self.number_bytes

    @property
    def adapter_parameters(self) -> int:
        return self.shape.lora_parameters(self.lora_rank or 0, self.lora_targets)

    @property
    def trained_bytes(self) -> int:
        """An adapter is always float32."""
        return 4 * self.adapter_parameters or self.model_bytes

    @property
    def optimizer_bytes(self) -> int:
        has_master_copy = self.dtype == "bfloat16" and not self.lora_rank
        return (self.adapter_parameters or self.shape.parameters) * (8 + 4 * has_master_copy)

    @property
    def state_bytes(self) -> int:
        """Of a checkpoint."""
        return self.trained_bytes + self.optimizer_bytes


def _other_processes(config: Config, trains: bool) -> int:
    seats = place_processes(config, gpus_per_node=0)
    learners = (
        [*seats.trainers, *seats.reference] if trains and not trains_in_driver(config) else []
    )
    replicas = 0 if samples_in_driver(config) else len(seats.replicas)
    return replicas + sum(1 + seat.processes for seat in learners)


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
class MemoryEstimate:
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


def estimate_memory(work: Workload) -> tuple[MemoryEstimate, ...]:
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
) -> MemoryEstimate:
    device = work.device
    peak = peak + Bytes(runtime=RUNTIME_BYTES[_device_type(work)])
    return MemoryEstimate(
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
        logits = LOGIT_CHUNK_BYTES[_device_type(work)]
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
            prefilled = min(prefilled, PREFILL_TOKENS[_device_type(work)])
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


def _device_type(work: Workload) -> str:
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


MAX_SUGGESTIONS = 3
SUGGESTED_LORA_RANK = 16
# Those that change only memory and speed come before those that change the result.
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
    return tuple(
        {ADJUSTABLE_KEYS[name]: v for name, v in each.items()} for each in found[:MAX_SUGGESTIONS]
    )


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
        yield (
            "lora_rank",
            [SUGGESTED_LORA_RANK] * (not work.lora_rank or work.lora_rank > SUGGESTED_LORA_RANK),
        )


def _halvings(value: int, floor: int) -> list[int]:
    powers = (2**exponent for exponent in range(16, -1, -1))
    return [power for power in powers if floor <= power < value]


def _fits(work: Workload, changes: dict[str, Any]) -> bool:
    return all(memory.fits for memory in estimate_memory(replace(work, **changes)))
