"""The base class of a grader's table. Each kind has its own module under `graders/`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, count
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AfterValidator, Field

from orchestrator.config.keys import leaves
from orchestrator.config.kind import ByKind, Kind
from orchestrator.config.registry import GRADERS
from orchestrator.config.section import HUB_ID, Name
from orchestrator.records import Task

Seconds = Annotated[float, Field(gt=0, le=86_400)]

MAX_OWN_NAME = 55
"""It leaves room in a `Name` for a number."""
OWN_REWARD = "environment"
"""The name of an environment's own reward beside its graders, unless it names its parts."""
RESERVED_NAMES = ("turns", "overlong_penalty", OWN_REWARD)
"""The parts of a reward that do not come from a grader."""
ADD_A_MEASURE = (
    "Add a grader with a weight that scores each reply alone, such as `judge`. To keep it out of "
    "training, give it to one of [[evaluation.sets]]"
)
NAME_BY_KIND = re.compile(r"python(_\d+)?")

_is_named_by_kind = ContextVar("is_named_by_kind", default=False)


class LocalModel(NamedTuple):
    """A model that a grader runs in the run's main process."""

    location: str
    revision: str | None
    dtype: Literal["auto", "float32", "bfloat16"]
    device: str | None
    """None leaves it to the run."""
    batch_tokens: int

    @property
    def is_on_hub(self) -> bool:
        return bool(HUB_ID.fullmatch(self.location))

    @property
    def weights(self) -> "LocalModel":
        """It is equal for graders that can share one copy of the model."""
        return self._replace(batch_tokens=0)


class GraderConfig(Kind):
    """The keys that every kind of grader has."""

    name: Name | None = None
    """The name under which its score is saved. Default: its function's name or else its kind,
    numbered if it repeats."""
    weight: float = 1.0
    """Its score is multiplied by this in the reward. With 0, the score is only monitored."""

    uses_service: ClassVar[bool] = False
    """Whether the grader calls a server, which `rlrun doctor` then tries to reach."""
    checks_answer: ClassVar[bool | None] = None
    """True if a score below 1 means that the answer is wrong, and False if its scores only rank
    replies. None if that depends on how it is used."""
    tells_unreadable: ClassVar[bool] = False
    """Whether it tells a reply that it cannot read from a wrong one, with `Grade.unreadable`."""

    @property
    def is_relative(self) -> bool:
        """Whether its scores only compare the rollouts of one group. It then gets one whole group
        in each call, and no evaluation runs it."""
        return False

    @property
    def why_no_images(self) -> str | None:
        """The reason, if it would misjudge the reply to a prompt that has an image."""
        return None

    @property
    def local_model(self) -> LocalModel | None:
        """The model that it runs, which is then planned, and downloaded for SLURM."""
        return None

    @property
    def own_name(self) -> str:
        """What it is named after, unless `name` is set."""
        return self.kind

    @property
    def needed_columns(self) -> list[tuple[str, tuple[str, ...]]]:
        """Pairs of a key and the names of a column that at least one row must have."""
        return []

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

    def model_problems(self, config: Mapping[str, Any]) -> Iterable[tuple[str, str]]:
        """Given the `config.json` of its `local_model`, the keys that cannot work, and why."""
        return ()

    def build(self, sandboxes: Any) -> Any:
        """Takes the run's `SandboxPool`, and returns the `Grader`."""
        raise NotImplementedError


def without_relative(graders: Iterable[GraderConfig]) -> list[GraderConfig]:
    """The graders that an evaluation runs."""
    return [each for each in graders if not each.is_relative]


def has_names_by_kind(saved: dict[str, Any]) -> bool:
    """Whether a run's saved config is from when Python graders were named `python`, `python_2` and
    so on. Such a run keeps those names."""
    values = {parts: value for parts, value in leaves(saved) if "graders" in parts}
    named = [
        (str(values.get((*parts[:-1], "name"))), str(value).rpartition(":")[2])
        for parts, value in values.items()
        if parts[-1] == "function" and values.get((*parts[:-1], "kind")) == "python"
    ]
    is_by_kind = any(NAME_BY_KIND.fullmatch(name) for name, _ in named)
    return is_by_kind and not any(name == function for name, function in named)


@contextmanager
def graders_named_as_in(saved: dict[str, Any]) -> Iterator[None]:
    """In this block, graders without a `name` get one as those of the saved config did."""
    token = _is_named_by_kind.set(has_names_by_kind(saved))
    try:
        yield
    finally:
        _is_named_by_kind.reset(token)


def _numbered(name: str) -> Iterator[str]:
    return chain([name], (f"{name}_{number}" for number in count(2)))


def _name_each(graders: list[Any]) -> list[Any]:
    taken = {*RESERVED_NAMES, *(grader.name for grader in graders)}
    # The built-in kinds choose first, so that a function called `length` does not rename one.
    for grader in sorted(graders, key=lambda each: each.own_name != each.kind):
        if grader.name is None:
            own = grader.kind if _is_named_by_kind.get() else grader.own_name[:MAX_OWN_NAME]
            # An identifier may have combining marks, which a `Name` may not.
            names = _numbered(re.sub(r"\W", "_", own))
            grader.name = next(name for name in names if name not in taken)
            taken.add(grader.name)
    return graders


_GraderList = list[Annotated[GraderConfig, ByKind(GRADERS)]]
Graders = Annotated[_GraderList, Field(min_length=1), AfterValidator(_name_each)]
OptionalGraders = Annotated[_GraderList, AfterValidator(_name_each)]
