"""What a plan depends on besides the config: the model's sizes, the data and the device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.config.compute import GpuType
from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.run import Config
from orchestrator.config.stages import SftStage
from orchestrator.planning.model_shape import ModelShape

GIB = 2**30
# Roughly what a process can use of each: less than the label, where ECC or the driver takes some.
GPU_GIB = {
    "T4": 14.5, "V100": 15.7, "L4": 22, "A10": 22, "A10G": 22, "3090": 23.6, "4090": 23.6,
    "A5000": 23.6, "5090": 31.3, "A40": 44.3, "L40": 44.3, "L40S": 44.3, "A6000": 47.4,
    "A100": 79, "H100": 79, "H800": 79, "H20": 95, "GH200": 94.5, "H200": 139, "B200": 178,
    "MI300X": 191,
}  # fmt: skip
WITHOUT_BFLOAT16 = frozenset({"T4", "V100", "V100S", "P100", "P40", "1080", "2080"})
USABLE_SHARE = 0.985


class Device(NamedTuple):
    name: str
    is_gpu: bool
    capacity: int | None = None
    """In bytes."""

    @property
    def has_bfloat16(self) -> bool:
        return self.is_gpu and WITHOUT_BFLOAT16.isdisjoint(GpuType.read(self.name).words)


def named_gpu(name: str) -> Device:
    """A size in the name wins, as in A100-SXM4-40GB."""
    words, stated = GpuType.read(name)
    known = next((GPU_GIB[word] for word in words if word in GPU_GIB), 0)
    size = stated * USABLE_SHARE if stated else known
    return Device(name, is_gpu=True, capacity=int(size * GIB) or None)


CHARACTERS_PER_TOKEN = 3.5
TEMPLATE_TOKENS = 32
ASSUMED_PROMPT_TOKENS = 512
ASSUMED_ROW_TOKENS = 2048


@dataclass(frozen=True)
class PlanInputs:
    """What a plan needs beyond the config. Any of it may be unknown."""

    shape: ModelShape | None = None
    context: int | None = None
    rows: Mapping[str, int] = field(default_factory=dict)
    """By the key that names them."""
    longest_prompt_characters: int | None = None
    longest_demonstration_characters: int | None = None
    machine: Device | None = None
    stages: Mapping[str, "PlanInputs"] = field(default_factory=dict)
    """Those of each stage, whose data may differ."""

    def of_stage(self, name: str) -> "PlanInputs":
        return self.stages.get(name, self)

    def steps(self, staged: ResolvedStage) -> int | None:
        stage, rows = staged.stage, self.of_stage(staged.name).rows.get("stages.0.data")
        if isinstance(stage, SftStage) and stage.epochs:
            return rows and stage.epochs * stage.steps_per_epoch(rows)
        return staged.config.training.steps

    def device(self, config: Config) -> Device:
        compute, machine = config.compute, self.machine
        if compute.gpu_type and compute.gpu_count != 0:
            return named_gpu(compute.gpu_type)
        wants_gpu = None if compute.gpu_count is None else compute.gpu_count > 0
        if machine and compute.executor != "ray" and wants_gpu in (None, machine.is_gpu):
            return machine
        return Device("GPU" if wants_gpu else "CPU", is_gpu=bool(wants_gpu))

    def prompt_tokens(self, config: Config) -> int:
        """The longest prompt, guessed without a tokenizer."""
        limit = config.rollout.max_prompt_tokens
        if self.longest_prompt_characters is None:
            return limit or ASSUMED_PROMPT_TOKENS
        return _guess_tokens(self.longest_prompt_characters, limit)

    def demonstration_tokens(self, stage: SftStage) -> int:
        limit = stage.max_tokens or self.context
        if self.longest_demonstration_characters is None:
            return stage.max_tokens or min(limit or ASSUMED_ROW_TOKENS, ASSUMED_ROW_TOKENS)
        return _guess_tokens(self.longest_demonstration_characters, limit)

    def set_sizes(self, config: Config) -> list[tuple[int | None, int, int]]:
        """For each evaluation set: its tasks, its samples of each, and its reply limit."""
        evaluation = config.evaluation
        sets = [
            (self._held_out(number, environment), evaluation)
            for number, environment in enumerate(config.environment)
            if environment.has_tasks
        ]
        named = [
            (self.rows.get(f"{key}.data"), each) for key, each in evaluation.measurements()[1:]
        ]
        return [
            (
                min(filter(None, (tasks and tasks - each.skip, each.instances)), default=None),
                each.samples,
                each.max_new_tokens or config.rollout.max_new_tokens,
            )
            for tasks, each in (*sets, *named)
        ]

    def _held_out(self, number: int, environment: EnvironmentConfig) -> int | None:
        return environment.held_out_count or self.rows.get(f"environment.{number}.eval")


def _guess_tokens(characters: int, limit: int | None) -> int:
    guess = round(characters / CHARACTERS_PER_TOKEN) + TEMPLATE_TOKENS
    return min(guess, limit or guess)
