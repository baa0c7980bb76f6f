"""What a plan depends on besides the config: the model's sizes, the data and the device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.config.compute import GpuType
from orchestrator.config.resolved_stage import OWN_TABLE, ResolvedStage
from orchestrator.config.settings import Settings
from orchestrator.config.stages import TASKS, RowBatch, SampledTasks
from orchestrator.models.shape import ModelShape
from orchestrator.planning.images import ImageEstimate

GIB = 2**30
# Roughly what a process can use of each GPU. ECC and the driver take some of the nominal size.
GPU_GIB = {
    "T4": 14.5, "V100": 15.7, "L4": 22, "A10": 22, "A10G": 22, "3090": 23.6, "4090": 23.6,
    "A5000": 23.6, "5090": 31.3, "A40": 44.3, "L40": 44.3, "L40S": 44.3, "A6000": 47.4,
    "A100": 79, "H100": 79, "H800": 79, "H20": 95, "GH200": 94.5, "H200": 139, "B200": 178,
    "MI300X": 191,
}  # fmt: skip
WITHOUT_BFLOAT16 = frozenset({"T4", "V100", "V100S", "P100", "P40", "1080", "2080"})
# The usable share of a size that is stated in a GPU's name.
USABLE_SHARE = 0.985

# Planning has no tokenizer, so it estimates lengths from characters.
CHARACTERS_PER_TOKEN = 3.5
CHAT_TEMPLATE_TOKENS = 32
# For data that could not be read.
ASSUMED_PROMPT_TOKENS = 512
ASSUMED_ROW_TOKENS = 2048


class Device(NamedTuple):
    name: str
    is_gpu: bool
    capacity: int | None = None
    """Its memory in bytes, if that is known."""

    @property
    def has_bfloat16(self) -> bool:
        return self.is_gpu and WITHOUT_BFLOAT16.isdisjoint(GpuType.read(self.name).words)


def named_gpu(name: str) -> Device:
    """A size in the name, as in A100-SXM4-40GB, takes precedence over the table of known GPUs."""
    words, stated_gib = GpuType.read(name)
    known_gib = next((GPU_GIB[word] for word in words if word in GPU_GIB), 0)
    gib = stated_gib * USABLE_SHARE if stated_gib else known_gib
    return Device(name, is_gpu=True, capacity=int(gib * GIB) or None)


class SetSize(NamedTuple):
    """The size of an evaluation set."""

    tasks: int | None
    samples: int
    max_new_tokens: int


@dataclass(frozen=True)
class PlanInputs:
    """Validation gathers these. Any of them may be unknown."""

    shape: ModelShape | None = None
    context: int | None = None
    """The model's context length."""
    rows: Mapping[str, int] = field(default_factory=dict)
    """The number of rows in each source of data, by the key that names it."""
    longest_prompt_characters: int | None = None
    longest_demonstration_characters: int | None = None
    machine: Device | None = None
    host_memory: int | None = None
    """In bytes. It is known if the run will use this machine's GPUs."""
    other_shapes: Mapping[tuple[str, str | None], ModelShape | None] = field(default_factory=dict)
    """Those of the models that roles and graders name, by their location and revision."""
    prompt_images: ImageEstimate | None = None
    """It and `row_images` are None unless the model sees, and may be given images."""
    row_images: ImageEstimate | None = None
    stages: Mapping[str, "PlanInputs"] = field(default_factory=dict)
    """The inputs of each stage by name, since stages may have different data."""

    def for_stage(self, name: str) -> "PlanInputs":
        return self.stages.get(name, self)

    def count_steps(self, stage: ResolvedStage) -> int | None:
        prefix, rows = f"{OWN_TABLE}.", self.for_stage(stage.name).rows
        own = {key.removeprefix(prefix): n for key, n in rows.items() if key.startswith(prefix)}
        if all(tasks := self._task_counts(stage)):
            own[TASKS] = sum(filter(None, tasks))
        return stage.spec.count_steps(stage.settings, own)

    def sampled_tasks(self, stage: ResolvedStage) -> SampledTasks | None:
        return stage.spec.sampled_tasks(stage.settings, self._task_counts(stage))

    def _task_counts(self, stage: ResolvedStage) -> list[int | None]:
        rows = self.for_stage(stage.name).rows
        return [rows.get(f"environment.{n}.train") for n in range(len(stage.settings.environment))]

    def device(self, settings: Settings) -> Device:
        """The GPU that the config names, or else this machine if the run will use it."""
        compute, machine = settings.compute, self.machine
        if compute.gpu_type and compute.gpu_count != 0:
            return named_gpu(compute.gpu_type)
        wants_gpu = None if compute.gpu_count is None else compute.gpu_count > 0
        if machine and compute.executor != "ray" and wants_gpu in (None, machine.is_gpu):
            return machine
        return Device("GPU" if wants_gpu else "CPU", is_gpu=bool(wants_gpu))

    def prompt_tokens(self, settings: Settings) -> int:
        """An estimate of the longest prompt."""
        limit = settings.rollout.max_prompt_tokens
        images = self.prompt_images.prompt_tokens if self.prompt_images else 0
        if self.longest_prompt_characters is None:
            return limit or ASSUMED_PROMPT_TOKENS + images
        return _estimate_tokens(self.longest_prompt_characters, images, limit)

    def row_tokens(self, batch: RowBatch) -> int:
        """An estimate of the longest training row, with all its sequences."""
        images = self.row_images.prompt_tokens if self.row_images else 0
        if self.longest_demonstration_characters is None:
            assumed = ASSUMED_ROW_TOKENS + images
            assumed = min(self.context or assumed, assumed)
            return batch.sequences * (batch.max_tokens or assumed)
        limit = batch.max_tokens or self.context
        characters = self.longest_demonstration_characters
        return _estimate_tokens(characters, images, limit and batch.sequences * limit)

    def count_images(self) -> int | None:
        """At most how many different images the stage's rows have, if that is known."""
        known = list(filter(None, (self.prompt_images, self.row_images)))
        if not known or any(
            each.in_later_turn or (each.is_assumed and each.in_prompt) for each in known
        ):
            return None
        return sum(self.rows.values()) * max(each.in_prompt for each in known)

    def set_sizes(self, settings: Settings) -> list[SetSize]:
        """In the order of `settings.set_names`."""
        evaluation = settings.evaluation
        held_out = [
            (each.held_out_count or self.rows.get(f"environment.{number}.eval"), evaluation)
            for number, each in enumerate(settings.environment)
            if each.is_evaluated
        ]
        named = [
            (self.rows.get(f"{key}.data"), each) for key, each in evaluation.measurements()[1:]
        ]
        return [
            SetSize(
                min(filter(None, (tasks and tasks - each.skip, each.instances)), default=None),
                each.samples,
                each.max_new_tokens or settings.rollout.max_new_tokens,
            )
            for tasks, each in (*held_out, *named)
        ]


def _estimate_tokens(characters: int, image_tokens: int, limit: int | None) -> int:
    estimate = round(characters / CHARACTERS_PER_TOKEN) + image_tokens + CHAT_TEMPLATE_TOKENS
    return min(estimate, limit or estimate)
