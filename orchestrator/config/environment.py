"""The base classes of the kinds of environment."""

from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from orchestrator.config.graders import GraderConfig
from orchestrator.config.kind import ByKind, Kind
from orchestrator.config.registry import ENVIRONMENTS
from orchestrator.config.section import DataSource, ImportPath, Name, lone_table_as_list

USUAL_TURNS = 8

Share = Annotated[float, Field(gt=0, le=0.5)]


class EnvironmentConfig(Kind):
    """The keys that every kind of environment has."""

    name: Name | None = None
    """Names its evaluation set. Left out: the kind."""
    weight: PositiveFloat = 1.0
    """Its share of the training prompts, among several environments."""

    writes_own_prompts: ClassVar[bool] = False
    """Whether its prompts are known only once an episode is under way."""
    may_call_endpoint: ClassVar[bool] = False
    """Whether it may call the model itself, through `rollout.endpoint`."""
    may_save_state: ClassVar[bool] = False
    """Whether it may have state for `rollout.snapshots` to save."""
    has_solver: ClassVar[bool] = False
    """Whether a script can solve its tasks, to make demonstrations for SFT."""

    @property
    def label(self) -> str:
        return self.name or self.kind

    @property
    def has_tasks(self) -> bool:
        return True

    @property
    def has_training_tasks(self) -> bool:
        return True

    @property
    def is_single_turn(self) -> bool:
        return False

    @property
    def usual_turns(self) -> int:
        """For a config that leaves `rollout.max_turns` out."""
        return 1 if self.is_single_turn else USUAL_TURNS

    @property
    def held_out_count(self) -> int | None:
        """Where the config alone says how many tasks there are to evaluate on."""
        return None

    def apply_evaluation_defaults(self, skip: int, instances: int | None) -> None:
        """Sizes its held-out set from `[evaluation]`, if its own table does not."""


class RowsConfig(EnvironmentConfig):
    """An environment with a task for each of the user's rows."""

    train: DataSource | None = None
    """The rows to train on. `rlrun eval` and `rlrun grade` don't need them."""
    eval: DataSource | None = None
    """The rows to evaluate on. Left out: rows held out of `train`."""
    held_out: PositiveInt | Share | None = None
    """How many prompts to hold out, up to half, or a share such as 0.1. Left out:
    `evaluation.instances`, or about a tenth."""

    @property
    def has_tasks(self) -> bool:
        return bool(self.train or self.eval)

    @property
    def has_training_tasks(self) -> bool:
        return bool(self.train)

    def apply_evaluation_defaults(self, skip: int, instances: int | None) -> None:
        if not self.eval:
            self.held_out = self.held_out or instances


class PromptedConfig(EnvironmentConfig):
    """An environment whose prompt, graders and tools are written in the config."""

    tools: list[ImportPath] = []
    """Typed Python functions that the model may call. The episode continues until a reply calls
    none."""

    if TYPE_CHECKING:  # Each subclass defines these fields, with its own defaults.
        prompt: str | None
        system: str | None
        graders: list[GraderConfig]

    @property
    def is_single_turn(self) -> bool:
        return not self.tools


Environments = Annotated[
    list[Annotated[EnvironmentConfig, ByKind(ENVIRONMENTS)]], BeforeValidator(lone_table_as_list)
]
