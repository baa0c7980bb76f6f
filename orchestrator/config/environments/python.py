from typing import Annotated, Literal

from pydantic import JsonValue, PositiveInt

from orchestrator.config.environment import RowsConfig
from orchestrator.config.section import ImportPath
from orchestrator.config.traits import Trait

TRAINING_SEEDS = 100_000
HELD_OUT_SEEDS = 128


class PythonEnvironmentConfig(RowsConfig):
    """An environment of your own. Without `train` and `eval`, its tasks are seeds."""

    kind: Literal["python"]
    factory: Annotated[ImportPath, Trait.GRADING]
    """A class or function that makes one episode."""
    options: Annotated[dict[str, JsonValue], Trait.GRADING] = {}
    """Keywords for the factory, besides `task` and `seed`."""
    max_episodes: PositiveInt | None = None
    """Episodes open at once. Left out: only `rollout.concurrency` limits them."""

    may_call_endpoint = True
    may_save_state = True

    @property
    def has_rows(self) -> bool:
        return bool(self.train or self.eval)

    @property
    def has_tasks(self) -> bool:
        return True

    @property
    def has_training_tasks(self) -> bool:
        return bool(self.train) or not self.has_rows

    @property
    def held_out_count(self) -> int | None:
        return None if self.has_rows else int(self.held_out or 0) or HELD_OUT_SEEDS
