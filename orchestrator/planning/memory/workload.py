"""Describes a job by the sizes and settings that determine its memory."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.seats import SeatsConfig
from orchestrator.config.stages import POLICY, ModelRole
from orchestrator.inference.builtin.gpu_memory import SamplingMemory
from orchestrator.models.families import ComputePath, path_with_adapters
from orchestrator.models.shape import ModelShape
from orchestrator.planning.episodes import longest_episode
from orchestrator.planning.images import ImageEstimate
from orchestrator.planning.inputs import Device, PlanInputs
from orchestrator.planning.memory.graders import GraderModel, grader_models
from orchestrator.planning.placement import (
    place_processes,
    samples_in_driver,
    syncs_in_memory,
    trains_in_driver,
)
from orchestrator.store.layout import VERSIONS_KEPT

PARTS = (
    "runtime",
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "logits",
    "kv_cache",
    "packed_weights",
    "graders",
)
IMAGE_PARTS = ("tower", "image_cache")
"""These are listed only for a job that has images."""
Bytes = Counter[str]
"""Memory by the names in `PARTS` and `IMAGE_PARTS`."""

ASSUMED_OBSERVATION_TOKENS = 64
QUANTIZED_BYTES = 4.5 / 8
"""Of one weight: a 4-bit code, and its share of a float32 scale for every 64."""
MOMENTS_8BIT_BYTES = 2 * (1 + 4 / 256)


class SamplingBatch(NamedTuple):
    episodes: int
    group_size: int
    """How many of the episodes share a prompt."""
    tokens: int
    """The length of one episode, with its prompt."""


class Role(NamedTuple):
    """One of the models of a stage. What it leaves open is as the policy has it."""

    name: str
    is_trained: bool
    has_value_head: bool = False
    shape: ModelShape | None = None
    dtype: str | None = None
    """It is set for a frozen model from another source, which has no adapter either."""
    quantization: str | None = None

    @classmethod
    def of(cls, role: ModelRole, inputs: PlanInputs, default_dtype: str) -> Self:
        if (source := role.source) is None:
            return cls(role.name, role.is_trained, role.has_value_head)
        shape = inputs.other_shapes.get((source.base, source.revision))
        if role.is_trained:
            return cls(role.name, True, role.has_value_head, shape)
        dtype = default_dtype if source.dtype == "auto" else source.dtype
        return cls(role.name, False, role.has_value_head, shape, dtype, source.quantization)


@dataclass(frozen=True)
class Workload:
    """Everything about one job that determines its memory. The sizes of a model that it gives are
    the policy's; `trained` and `frozen` have a workload for each of the job's models."""

    shape: ModelShape
    device: Device
    host_memory: int | None
    roles: tuple[Role, ...]
    """It is empty for a job that does not train."""
    graders: tuple[GraderModel, ...]
    samples_rollouts: bool
    """Whether each training step samples. Then the last of `sampling` is its batch."""
    is_split: bool
    has_paged_cache: bool
    has_tensor_parallel: bool
    has_engine_settings: bool
    """Whether the config has settings that only its own engine takes."""
    training_gpus: int
    inference_gpus: int
    reference_gpus: int
    tensor_parallel: int
    full_sharding: bool | None
    """None until it is chosen, which counts as true."""
    cpu_replicas: int
    cpu_trainers: int
    child_processes: int
    """Replicas, ranks and their launchers."""
    syncs_in_memory: bool
    dtype: str
    lora_rank: int | None
    lora_targets: tuple[str, ...] | None
    saved_modules: tuple[str, ...]
    """With LoRA, those that are trained whole."""
    added_tokens: int
    quantization: str | None
    optimizer: str
    offload_optimizer: bool | None
    """The setting. `estimate.with_offloading_decided` fills in its default."""
    gradient_checkpointing: bool
    micro_batch_tokens: int | None
    concurrency: int
    is_multi_turn: bool
    prompt_tokens: int
    reply_tokens: int
    """The rest of a training sequence, after its prompt."""
    update_tokens: int
    """The tokens in one update. A group's prompt counts once."""
    sampling: tuple[SamplingBatch, ...]
    """One for each evaluation set, and one for training if that samples. A paged cache has one more
    for the longest episode that it must have room for."""
    has_value_head: bool = False
    has_entropy_bonus: bool = False
    seats: int = 1
    """How many conversations of one episode the policy holds."""
    images: ImageEstimate | None = None
    distinct_images: int | None = None
    """How many images the job can meet, if that is known."""
    trains_vision: bool = False

    @classmethod
    def of(cls, stage: ResolvedStage, inputs: PlanInputs, trains: bool) -> Self | None:
        """None if the model's sizes are unknown, or if it runs behind an endpoint."""
        settings = stage.settings
        rollout, training, topology = settings.rollout, settings.training, settings.topology
        if inputs.shape is None or topology.is_remote:
            return None
        limit = rollout.max_total_tokens or inputs.context or math.inf
        prompt, images = int(min(inputs.prompt_tokens(settings), limit)), inputs.prompt_images

        seated = (
            each.seats or () for each in settings.environment if isinstance(each, SeatsConfig)
        )
        others = max(map(len, seated), default=0) - 1
        has_seats, seats = others > 0, settings.policy_seat_count

        def episode_tokens(max_new_tokens: int) -> int:
            observation = rollout.max_observation_tokens or ASSUMED_OBSERVATION_TOKENS
            if has_seats:  # what a seat is told may hold the replies of all the others
                observation = (
                    rollout.max_observation_tokens or observation + others * max_new_tokens
                )
            observation += images.later_turn_tokens if images else 0
            turns = settings.max_turns
            return int(min(prompt + turns * max_new_tokens + (turns - 1) * observation, limit))

        concurrency = settings.concurrency(inputs.device(settings).is_gpu)
        sampling = [
            SamplingBatch((tasks or concurrency) * samples, samples, episode_tokens(tokens))
            for tasks, samples, tokens in inputs.set_sizes(settings)
        ]
        if sampled := inputs.sampled_tasks(stage):
            tasks, size = sampled.tasks or concurrency, sampled.group_size
            sampling = [SamplingBatch(tasks * size, size, episode_tokens(rollout.max_new_tokens))]
        samples_rollouts = trains and stage.spec.samples_rollouts
        if samples_rollouts and not all(each.has_rewards for each in settings.environment):
            # Their held-out tasks are in no evaluation set, and the stage samples them itself.
            held_out = settings.evaluation
            episodes = (held_out.instances or concurrency) * held_out.samples
            tokens = episode_tokens(held_out.max_new_tokens or rollout.max_new_tokens)
            sampling.append(SamplingBatch(episodes, held_out.samples, tokens))
        longest = longest_episode(settings)
        if longest and topology.engine_kind.has_paged_cache and (sampling or samples_rollouts):
            sampling.append(SamplingBatch(concurrency, 1, int(min(longest, limit))))
        reply = episode_tokens(rollout.max_new_tokens) - prompt
        replies = max(1, rollout.batch_size // training.updates_per_step)
        update = seats * (math.ceil(replies / rollout.group_size) * prompt + replies * reply)
        if samples_rollouts:
            sampling.append(SamplingBatch(rollout.batch_size, rollout.group_size, prompt + reply))
        elif trains:
            batch = stage.spec.row_batch()
            prompt, reply = 0, inputs.row_tokens(batch)
            update, images = batch.rows * reply, inputs.row_images or images

        device, model, lora = inputs.device(settings), settings.model, settings.model.lora
        roles = stage.roles if trains else ()
        default_dtype = "bfloat16" if device.has_bfloat16 else "float32"
        if any(role.name == POLICY.name and role.has_value_head for role in roles):
            sampling = []  # such a model writes no text
        return cls(
            shape=inputs.shape,
            device=device,
            host_memory=inputs.host_memory,
            roles=tuple(Role.of(role, inputs, default_dtype) for role in roles),
            graders=grader_models(stage, inputs) if stage.grades or not trains else (),
            samples_rollouts=samples_rollouts,
            has_entropy_bonus=samples_rollouts and settings.algorithm.entropy_coef > 0,
            seats=seats,
            is_split=topology.type != "colocated",
            has_paged_cache=topology.engine_kind.has_paged_cache,
            has_tensor_parallel=topology.engine_kind.has_tensor_parallel,
            has_engine_settings=bool(topology.url or topology.vllm or topology.tensor_parallel > 1),
            training_gpus=settings.training_gpus,
            inference_gpus=settings.inference_gpus,
            reference_gpus=topology.gpus_for_reference,
            tensor_parallel=topology.tensor_parallel,
            full_sharding=settings.full_sharding,
            cpu_replicas=0 if topology.url else topology.cpu_replicas,
            cpu_trainers=topology.cpu_trainers,
            child_processes=_count_child_processes(stage, trains),
            syncs_in_memory=syncs_in_memory(settings),
            dtype=default_dtype if model.dtype == "auto" else model.dtype,
            lora_rank=lora.rank if lora else None,
            lora_targets=tuple(lora.target_modules) if lora and lora.target_modules else None,
            saved_modules=tuple(lora.modules_to_save or ()) if lora else (),
            added_tokens=len(model.added_tokens or ()),
            quantization=model.quantization,
            optimizer=training.optimizer,
            offload_optimizer=training.offload_optimizer if device.is_gpu and trains else False,
            gradient_checkpointing=training.gradient_checkpointing,
            micro_batch_tokens=training.micro_batch_tokens,
            concurrency=concurrency,
            is_multi_turn=settings.max_turns > 1,
            prompt_tokens=prompt,
            reply_tokens=reply,
            update_tokens=update,
            sampling=tuple(sampling),
            images=images if images and images.in_prompt else None,
            distinct_images=inputs.count_images(),
            trains_vision=trains and model.train_vision,
        )

    @property
    def trains(self) -> bool:
        return any(role.is_trained for role in self.roles)

    @cached_property
    def trained(self) -> list["Workload"]:
        return [self._of_role(role) for role in self.roles if role.is_trained]

    @cached_property
    def frozen(self) -> list["Workload"]:
        """Those that have weights of their own. With LoRA, a reference on the trainer's devices is
        the policy with its adapter switched off."""
        is_shared = self.lora_rank and not self.reference_gpus
        own = (r for r in self.roles if not r.is_trained and (r.dtype or not is_shared))
        return [self._of_role(role) for role in own]

    @property
    def policy(self) -> "Workload":
        """The model that the job saves."""
        return next((self._of_role(r) for r in self.roles if r.name == POLICY.name), self)

    def _of_role(self, role: Role) -> "Workload":
        shape = role.shape or self.shape
        if role.has_value_head:  # it takes the place of the output head
            shape = shape._replace(is_tied=True)
        work = replace(self, shape=shape, roles=(role,), has_value_head=role.has_value_head)
        if role.dtype is None:
            return work
        return replace(
            work,
            dtype=role.dtype,
            quantization=role.quantization,
            lora_rank=None,
            lora_targets=None,
            saved_modules=(),
        )

    def grader_bytes(self, role: str) -> Bytes:
        """What the graders' models take on the devices with this role."""
        return Bytes(graders=sum(each.peak_bytes for each in self.graders if each.place == role))

    @property
    def shards(self) -> int:
        """How many ranks divide the weights, their gradients and the optimizer's state."""
        is_replicated = self.is_quantized or (self.lora_rank and self.full_sharding is False)
        return 1 if is_replicated else max(1, self.training_gpus)

    @property
    def path(self) -> ComputePath:
        return path_with_adapters(self.shape.path, self.lora_targets or (), self._wrapped_modules)

    @property
    def has_wrapped_head(self) -> bool:
        names = () if self.has_value_head else self._wrapped_modules
        return any(name.endswith("lm_head") for name in names)

    @property
    def _wrapped_modules(self) -> tuple[str, ...]:
        """Those that the adapter trains whole, or in the rows of added tokens."""
        has_rows = self.lora_rank and self.added_tokens
        return self.saved_modules + (("lm_head",) if has_rows else ())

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
    def sampling_memory(self) -> SamplingMemory:
        return SamplingMemory(self.shape, self.dtype_bytes)

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization) or self.shape.is_4bit

    @property
    def unquantized_bytes(self) -> int:
        return self.shape.parameters * self.dtype_bytes

    @property
    def model_bytes(self) -> int:
        """In memory. A quantized model also has one layer dequantized at a time."""
        if not self.is_quantized:
            return self.unquantized_bytes
        saved = self.shape.linear_parameters * (self.dtype_bytes - QUANTIZED_BYTES)
        return self.unquantized_bytes - int(saved) + self.shape.largest_linear * self.dtype_bytes

    @property
    def adapter_parameters(self) -> int:
        if not self.lora_rank:
            return 0
        shape = self.shape
        rows = self.added_tokens * shape.hidden * (1 if shape.is_tied else 2)
        whole = shape.saved_parameters(self.saved_modules)
        tower = shape.vision.lora_parameters(self.lora_rank) * self.trains_vision
        return shape.lora_parameters(self.lora_rank, self.lora_targets) + whole + rows + tower

    @property
    def trained_parameters(self) -> int:
        tower = self.shape.vision.parameters * self.trains_vision
        return self.adapter_parameters or self.shape.text_parameters + tower

    @property
    def trained_bytes(self) -> int:
        """The size of one model's trained weights. An adapter is always float32."""
        return 4 * self.adapter_parameters or self.model_bytes

    @property
    def published_bytes(self) -> int:
        """The host memory that holds weights on their way to the replicas."""
        is_published = self.syncs_in_memory and self.trains and self.sampling
        return VERSIONS_KEPT * self.trained_bytes if is_published else 0

    @property
    def optimizer_bytes(self) -> int:
        """AdamW's two moments for one model, and a float32 master copy of bfloat16 weights."""
        has_master_copy = self.dtype == "bfloat16" and not self.lora_rank
        in_8_bits = 0
        if self.optimizer == "adamw_8bit":  # the embedding's moments stay in float32
            in_8_bits = self.adapter_parameters or (
                self.trained_parameters
                - self.shape.embedding_parameters
                - self.shape.per_layer_embeddings
            )
        saved = int(in_8_bits * (8 - MOMENTS_8BIT_BYTES))
        return self.trained_parameters * (8 + 4 * has_master_copy) - saved

    @property
    def offloaded_bytes(self) -> int:
        """The optimizer state that all ranks together keep in host memory."""
        if not self.offload_optimizer:
            return 0
        # Under FSDP the float32 shards are the master weights, and they stay on the GPUs.
        has_shards = self.training_gpus > 1 and not self.lora_rank
        master_bytes = 4 * (has_shards and self.dtype == "bfloat16")
        return sum(
            each.optimizer_bytes - master_bytes * each.trained_parameters for each in self.trained
        )

    @property
    def checkpoint_bytes(self) -> int:
        return sum(each.trained_bytes + each.optimizer_bytes for each in self.trained)


def _count_child_processes(stage: ResolvedStage, trains: bool) -> int:
    placement = place_processes(stage, gpus=0)
    has_ranks = trains and not trains_in_driver(stage.settings)
    slots = [*placement.trainers, *placement.reference] if has_ranks else []
    replicas = 0 if samples_in_driver(stage.settings) else len(placement.replicas)
    return replicas + sum(1 + slot.processes for slot in slots)
