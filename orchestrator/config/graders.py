"""The base class of a grader's table. Each kind has its own module under `graders/`."""

from collections.abc import Iterator
from itertools import chain, count
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field

from orchestrator.config.kind import ByKind, Kind
from orchestrator.config.registry import GRADERS
from orchestrator.config.section import Name
from orchestrator.records import Task

Seconds = Annotated[float, Field(gt=0, le=86_400)]


class GraderConfig(Kind):
    """The keys that every kind of grader has."""

    name: Name | None = None
    """The name under which its score is saved. Default: the kind, numbered if it repeats."""
    weight: float = 1.0
    """Its score is multiplied by this in the reward. With 0, the score is only monitored."""

    uses_service: ClassVar[bool] = False
    """Whether the grader calls a server, which `rlrun doctor` then tries to reach."""

    @property
    def columns(self) -> dict[str, tuple[str, ...]]:
        """The columns that every row needs, by the key that names them. Any one name will do.

        By default this is the column that the kind's `answer` key names, if it has that key.
        """
        answer = getattr(self, "answer", None)
        return {"answer": (answer,)} if answer else {}

    @property
    def optional_columns(self) -> dict[str, str]:
        """The columns that the user has named but that a row may lack, by key."""
        return {}

    def check_gold(self, task: Task, column: str) -> None:
        """Raises `GraderError` if the row's value in one of `columns` is unusable.

        Validation calls this for every row, so it must be fast and must not build the grader.
        """

    def build(self, sandboxes: Any) -> Any:
        """Takes the run's `SandboxPool`, and returns the `Grader`."""
        raise NotImplementedError


def _numbered(kind: str) -> Iterator[str]:
    return chain([kind], (f"{kind}_{number}" for number in count(2)))


def _name_each(graders: list[Any]) -> list[Any]:
    taken = {grader.name for grader in graders}
    names: dict[str, Iterator[str]] = {}
    for grader in graders:
        if grader.name is None:
            unused = names.setdefault(grader.kind, _numbered(grader.kind))
            grader.name = next(name for name in unused if name not in taken)
    return graders


Graders = Annotated[
    list[Annotated[GraderConfig, ByKind(GRADERS)]], Field(min_length=1), AfterValidator(_name_each)
]
