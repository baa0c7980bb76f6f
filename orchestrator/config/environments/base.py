from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from orchestrator.config.section import DataSource, Name, Section

USUAL_TURNS = 8

Share = Annotated[float, Field(gt=0, le=0.5)]


class EnvironmentSection(Section):
    kind: str
    name: Name | None = None
    """Names its evaluation set. Left out: the kind."""
    weight: PositiveFloat = 1.0
    """Its share of the training prompts, among several environments."""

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

    @property
    def import_paths(self) -> dict[str, str]:
        """The user's code that it runs, by key."""
        return {}

    @property
    def files(self) -> dict[str, str]:
        """What else it reads, besides rows, by key."""
        return {}


class RowsConfig(EnvironmentSection):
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
