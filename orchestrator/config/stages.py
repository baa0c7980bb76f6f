"""The base class of the kinds of stage, and what a stage declares for planning."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt

from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.compute import ComputeConfig, TopologyConfig
from orchestrator.config.environment import Environments
from orchestrator.config.evaluation import EvaluationConfig
from orchestrator.config.kind import ByKind, Kind, Needs
from orchestrator.config.model import ModelConfig
from orchestrator.config.registry import PLUGIN_STAGE_BASE, STAGES
from orchestrator.config.rollout import RolloutConfig
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.config.section import DataSource, Fraction, Name
from orchestrator.config.settings import Settings
from orchestrator.config.training import TrainingConfig
from orchestrator.config.traits import Trait
from orchestrator.wording import counted

USUAL_VALIDATION_SHARE = 20
MAX_USUAL_VALIDATION_ROWS = 200
MAX_DEMONSTRATIONS = 100_000


class ModelRole(NamedTuple):
    """A model that a stage keeps in memory while it trains, besides the sampler's copy."""

    name: str
    is_trained: bool
    """A trained model has gradients, optimizer state and checkpoints. Any other is frozen."""


POLICY = ModelRole("policy", is_trained=True)
REFERENCE = ModelRole("reference", is_trained=False)


class RowBatch(NamedTuple):
    """The size of one step's batch, in a stage that trains on rows instead of rollouts."""

    rows: int
    max_tokens: int | None = None
    """The limit for one row. None means the model's context."""


class StageConfig(Kind):
    """The keys that every kind of stage has."""

    name: Name | None = None
    """The name of its job, files and results. Default: the kind, with a number from the second
    stage of that kind on."""
    model: ModelConfig | None = None
    """Overrides `[model]`, except for `base` and `revision`. `lora = false` trains all weights."""
    algorithm: AlgorithmConfig | None = None
    """Overrides `[algorithm]`. A different `name` starts from that preset's settings."""
    environment: Environments = []
    """Overrides `[environment]`."""
    rollout: RolloutConfig | None = None
    """Overrides `[rollout]`."""
    training: TrainingConfig | None = None
    """Overrides `[training]`."""
    evaluation: EvaluationConfig | None = None
    """Overrides `[evaluation]`. A `gate` here applies to this stage's result."""
    sandbox: SandboxConfig | None = None
    """Overrides `[sandbox]`."""
    compute: ComputeConfig | None = None
    """Overrides `[compute]`."""
    topology: TopologyConfig | None = None
    """Overrides `[topology]`."""

    trains: ClassVar[bool] = True
    samples_rollouts: ClassVar[bool] = False
    """Whether it trains on rollouts of the environments' tasks."""
    exports: ClassVar[bool] = False
    """Whether it writes the weights out. A stage that neither trains nor exports evaluates."""
    unused_sections: ClassVar[tuple[str, ...]] = ()
    """The tables that it does not read, so that overriding one earns a warning."""

    @property
    def label(self) -> str:
        """Its kind or, if that is an import path, the name of the class."""
        return self.kind.rpartition(":")[2]

    @property
    def needs(self) -> Needs:
        own_code = {"kind": self.kind} if ":" in self.kind else {}
        return Needs.union([super().needs, Needs(import_paths=own_code)])

    @property
    def validation_set(self) -> tuple[object, ...] | None:
        """The values that select the rows of its validation loss, if it has one. The losses of
        two runs are compared only if these are equal."""
        return None

    def roles(self, settings: Settings) -> tuple[ModelRole, ...]:
        """The models that the plan places, and whose memory and checkpoints it counts."""
        return (POLICY,) if self.trains else ()

    def row_batch(self) -> RowBatch:
        """For the memory estimate of a stage that does not sample rollouts."""
        return RowBatch(rows=1)

    def count_steps(self, settings: Settings, rows: Mapping[str, int]) -> int | None:
        """How many steps it will take, or None if that is not known yet. `rows` has the number
        of training rows under each key of this table whose data has been read."""
        return settings.training.steps

    def describe(self, settings: Settings, weights: str) -> str:
        """Its line in the plan. `weights` is "all weights" or "a LoRA adapter"."""
        return f"{counted(settings.training.steps, 'step')} on {weights}"


class UnloadedStageConfig(StageConfig):
    """Takes the place of a stage that is named by import path, wherever the user's code is not
    imported: in `validate` and in reports. It keeps the stage's own keys without checking them."""

    model_config = ConfigDict(extra="allow")


class SftStage(StageConfig):
    """Supervised fine-tuning on the assistant's replies in chat rows."""

    kind: Literal["sft"]
    data: DataSource | None = None
    """Rows of `messages`. A launch needs it, or `demonstrations`."""
    demonstrations: Annotated[int, Field(ge=1, le=MAX_DEMONSTRATIONS)] | None = None
    """In place of `data`: how many games the solver of `wordle` or `sokoban` plays for it."""
    validation_data: DataSource | None = None
    """Rows for the validation loss. Left out: rows held out of `data`."""
    validation_rows: Annotated[NonNegativeInt | None, Trait.FIXED_ONCE_BEGUN] = None
    """How many prompts to hold out, up to half; 0 trains on all. Left out: about 5%, up to 200."""
    epochs: Annotated[PositiveInt | None, Trait.LENGTH] = None
    """Passes over the data. Left out: `training.steps` batches."""
    batch_size: Annotated[PositiveInt, Trait.FIXED_ONCE_BEGUN] = 8
    """Rows in an optimiser step, over all devices."""
    max_tokens: PositiveInt | None = None
    """A longer row is refused at preflight. Left out: the model's context."""
    warmup_ratio: Fraction | None = None
    """The share of the steps that warm up. Left out: `training.warmup_steps`."""

    unused_sections = ("algorithm",)

    @property
    def validation_set(self) -> tuple[object, ...] | None:
        if self.validation_data:
            return (self.validation_data,)
        if self.validation_rows == 0:
            return None
        return self.data, self.demonstrations, self.validation_rows

    def row_batch(self) -> RowBatch:
        return RowBatch(self.batch_size, self.max_tokens)

    def count_steps(self, settings: Settings, rows: Mapping[str, int]) -> int | None:
        if not self.epochs:
            return settings.training.steps
        count = rows.get("data")
        return count and self.epochs * self.steps_per_epoch(count)

    def describe(self, settings: Settings, weights: str) -> str:
        steps = counted(settings.training.steps, "step")
        length = counted(self.epochs, "epoch") if self.epochs else steps
        return f"{length} on {weights}, {counted(self.batch_size, 'row')} a step"

    def held_out(self, prompts: int) -> int:
        if self.validation_data:
            return 0
        if self.validation_rows is None:
            return min(prompts // USUAL_VALIDATION_SHARE, MAX_USUAL_VALIDATION_ROWS)
        return min(self.validation_rows, prompts // 2)

    def steps_per_epoch(self, training_rows: int) -> int:
        return -(-training_rows // self.batch_size)


Stages = list[Annotated[StageConfig, ByKind(STAGES, UnloadedStageConfig, PLUGIN_STAGE_BASE)]]
STAGE_SECTIONS = tuple(key for key in StageConfig.model_fields if key not in ("kind", "name"))
"""The tables that a stage may override."""
