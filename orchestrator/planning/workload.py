"""The settings of a run that decide its memory."""

import math
from dataclasses import dataclass
from typing import Self

from orchestrator.config.run import Config
from orchestrator.config.training import DEFAULT_MICRO_BATCH_TOKENS
from orchestrator.families import Path, with_adapters
from orchestrator.planning.facts import Facts
from orchestrator.planning.hardware import Device
from orchestrator.planning.seating import samples_in_driver, seating, trains_in_driver
from orchestrator.planning.shape import Shape

UNSEEN_OBSERVATION_TOKENS = 64


@dataclass(frozen=True)
class Workload:
    shape: Shape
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
    def of(cls, config: Config, facts: Facts, trains: bool) -> Self | None:
        if facts.shape is None or config.topology.engine == "openai":
            return None
        rollout, training, topology = config.rollout, config.training, config.topology
        device, lora = facts.device(config), config.model.lora
        limit = rollout.max_total_tokens or facts.context or math.inf
        prompt = int(min(facts.prompt_tokens(config), limit))

        def episode(max_new_tokens: int) -> int:
            each = rollout.max_observation_tokens or UNSEEN_OBSERVATION_TOKENS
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
    def path(self) -> Path:
        return with_adapters(self.shape.path, self.lora_targets or ())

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
    seats = seating(config, gpus_per_node=0)
    learners = (
        [*seats.trainers, *seats.reference] if trains and not trains_in_driver(config) else []
    )
    replicas = 0 if samples_in_driver(config) else len(seats.replicas)
    return replicas + sum(1 + seat.processes for seat in learners)
