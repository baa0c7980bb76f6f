"""The schema, checks and factory of the `python` environment."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import JsonValue

from orchestrator.config.checks import CheckContext
from orchestrator.config.environment import (
    DEFAULT_HELD_OUT_SEEDS,
    DEFAULT_TRAINING_SEEDS,
    FIRST_HELD_OUT_SEED,
    MaxEpisodesConfig,
    RowsConfig,
)
from orchestrator.config.issues import Issue
from orchestrator.config.seats import SeatsConfig
from orchestrator.config.section import ImportPath
from orchestrator.config.traits import Trait
from orchestrator.data.tasks import SeedList, row_tasks
from orchestrator.environments.base import Environment
from orchestrator.environments.seat_checks import seat_issues
from orchestrator.records import Task


class PythonEnvironmentConfig(SeatsConfig, MaxEpisodesConfig, RowsConfig):
    """An environment of your own. Without `train` and `eval`, its tasks are seeds."""

    kind: Literal["python"]
    factory: Annotated[ImportPath, Trait.GRADING]
    """The class or function that makes one episode, as `./file.py:name` or
    `package.module:name`."""
    options: Annotated[dict[str, JsonValue], Trait.GRADING] = {}
    """Keyword arguments for the factory, besides `task` and `seed`."""

    may_call_endpoint = True
    may_save_state = True
    runs_in_process = True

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
    def is_endless(self) -> bool:
        return not self.has_rows

    @property
    def held_out_count(self) -> int | None:
        return None if self.has_rows else int(self.held_out or 0) or DEFAULT_HELD_OUT_SEEDS

    def check(self, context: CheckContext) -> Iterator[Issue]:
        if not self.has_rows and isinstance(self.held_out, float):
            message = "is a share of the rows, but there are none; give a count, or set `train`"
            yield context.error(".held_out", message, ".train")
        if self.map and not self.has_rows:
            yield context.error(".map", "has no rows to map; set `train`, or remove it", ".train")
        if self.images and not self.has_rows:
            yield context.error(
                ".images", "has no rows to read; set `train`, or remove it", ".train"
            )
        for name in ("task", "seed"):
            if name in self.options:
                yield context.error(f".options.{name}", f"`{name}` is given by the run; remove it")
        yield from seat_issues(self, context)

    def build(self, sandboxes: object) -> Environment:
        from orchestrator.environments.python.environment import EpisodeFactory, PythonEnvironment

        factory = EpisodeFactory(self.factory, self.options)
        return PythonEnvironment(
            self.label,
            *self._tasks(),
            factory,
            self.max_episodes,
            self.continue_final_message,
            self.seating,
        )

    def _tasks(self) -> tuple[Sequence[Task], Sequence[Task]]:
        if not (count := self.held_out_count):
            return row_tasks(self)
        held_out = range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + count)
        return SeedList(range(DEFAULT_TRAINING_SEEDS)), SeedList(held_out)
