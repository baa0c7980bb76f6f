"""The base class of the kinds of stage, and what a stage declares for planning."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, NamedTuple

from pydantic import ConfigDict

from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.compute import ComputeConfig, TopologyConfig
from orchestrator.config.environment import Environments
from orchestrator.config.evaluation import EvaluationConfig
from orchestrator.config.figures import Curve, Figure
from orchestrator.config.kind import ByKind, Kind, Needs
from orchestrator.config.model import ModelConfig
from orchestrator.config.registry import PLUGIN_STAGE_BASE, STAGES
from orchestrator.config.rollout import RolloutConfig
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.config.section import Name, Product, RowFile
from orchestrator.config.settings import Settings
from orchestrator.config.training import TrainingConfig, whole_steps
from orchestrator.wording import counted


class ModelRole(NamedTuple):
    """A model that a stage keeps in memory while it trains, besides the sampler's copy."""

    name: str
    is_trained: bool
    """A trained model has gradients, optimizer state and checkpoints. Any other is frozen."""
    source: ModelConfig | None = None
    """The model to load, if it is another than the policy. A frozen one has no `lora`."""
    has_value_head: bool = False
    """Whether it gives one number for each position, as a critic or a reward model does."""
    learning_rate: float | None = None
    """Its peak learning rate, if that is another than `training.learning_rate`."""


POLICY = ModelRole("policy", is_trained=True)
REFERENCE = ModelRole("reference", is_trained=False)
CRITIC = ModelRole("critic", is_trained=True, has_value_head=True)


TASKS = "environment"


def describe_length(training: TrainingConfig) -> str:
    if training.epochs:
        return f"{training.epochs:g} epoch{'s' * (training.epochs != 1)}"
    return counted(training.steps, "step")


class RowBatch(NamedTuple):
    """The size of one step's batch, in a stage that trains on rows instead of rollouts."""

    rows: int
    max_tokens: int | None = None
    """The limit for one row. None means the model's context."""
    sequences: int = 1
    """How many sequences a row has. They share a pass, and each may reach the limit."""


class SampledTasks(NamedTuple):
    """What a stage samples in one pass over training tasks, without training on them."""

    tasks: int | None
    group_size: int


class StageConfig(Kind):
    """The keys that every kind of stage has."""

    name: Name | None = None
    """The name of its job, files and results. Default: the kind, with a number from the second
    stage of that kind on."""
    model: ModelConfig | None = None
    """Overrides `[model]`, except for `base` and `revision`, which only `generate` may set, to name
    a teacher. `lora = false` trains all weights."""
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
    produces: ClassVar[Product | None] = Product.POLICY
    """What later stages can name as `stage:NAME`. Unless that is the policy, the stage is not
    evaluated, and the next one continues from the weights that this one began with."""
    samples_rollouts: ClassVar[bool] = False
    """Whether it trains on rollouts of the environments' tasks."""
    needs_rewards: ClassVar[bool] = True
    """Whether those rollouts must be graded. Otherwise an environment may have no graders."""
    counts_epochs: ClassVar[bool] = False
    """Whether it trains on rows, and `count_steps` and `schedule` apply `training.epochs`."""
    may_use_other_model: ClassVar[bool] = False
    """Whether its own `model.base`, or an endpoint, may take the policy's place for this stage."""
    exports: ClassVar[bool] = False
    """Whether it writes the weights out. A stage that neither produces nor exports evaluates."""
    unused_sections: ClassVar[tuple[str, ...]] = ()
    """The tables that it does not read, so that overriding one earns a warning."""
    curves: ClassVar[tuple[Curve, ...]] = ()
    """Its own metrics, for the reports and the progress line."""
    figures: ClassVar[tuple[Figure, ...]] = ()
    """What its method's `validate` measures on each held-out row."""
    row_file = RowFile.REPLIES

    @property
    def samples_tasks(self) -> bool:
        """Whether it samples the environments' training tasks, to train on or for another use."""
        return self.samples_rollouts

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

    @property
    def loss_settings(self) -> tuple[object, ...]:
        """The values that set the scale of its validation loss, which must be equal too."""
        return ()

    def trains_on_rewards(self, settings: Settings) -> bool:
        """Whether rewards decide what it teaches, or which replies it keeps."""
        return self.samples_tasks and any(each.has_rewards for each in settings.environment)

    def default_learning_rate(self, settings: Settings) -> float | None:
        """Replaces the default of `training.learning_rate`, for a method that needs another."""
        return None

    def roles(self, settings: Settings) -> tuple[ModelRole, ...]:
        """The models that the plan places, and whose memory and checkpoints it counts."""
        return (POLICY,) if self.trains else ()

    def row_batch(self) -> RowBatch:
        """For the memory estimate of a stage that does not sample rollouts."""
        return RowBatch(rows=1)

    def sampled_tasks(
        self, settings: Settings, counts: Sequence[int | None]
    ) -> SampledTasks | None:
        """For the plan's totals and memory. `counts` has each environment's number of training
        tasks, where that is known."""
        return None

    def count_steps(self, settings: Settings, rows: Mapping[str, int]) -> int | None:
        """How many steps it will take, or None if that is not known yet. `rows` has the number
        of training rows under each key of this table whose data has been read, and under
        `TASKS` the number of the environments' training tasks."""
        if not (epochs := settings.training.epochs):
            return settings.training.steps
        tasks = rows.get(TASKS)
        return tasks and whole_steps(epochs * tasks / settings.rollout.prompts_per_step)

    def describe(self, settings: Settings, weights: str) -> str:
        """Its line in the plan. `weights` says what is trained, such as "a LoRA adapter"."""
        return f"{describe_length(settings.training)} on {weights}"

    def method_name(self, settings: Settings) -> str:
        """What a model card calls its training method."""
        return self.label


class UnloadedStageConfig(StageConfig):
    """Takes the place of a stage that is named by import path, wherever the user's code is not
    imported: in `validate` and in reports. It keeps the stage's own keys without checking them."""

    model_config = ConfigDict(extra="allow")


Stages = list[Annotated[StageConfig, ByKind(STAGES, UnloadedStageConfig, PLUGIN_STAGE_BASE)]]
STAGE_SECTIONS = tuple(key for key in StageConfig.model_fields if key not in ("kind", "name"))
"""The tables that a stage may override."""
