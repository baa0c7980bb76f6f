from collections.abc import Iterator
from itertools import chain, count
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from orchestrator.config.section import ImportPath, Name, Section, Text

GRADER_KEYWORDS = ("completion", "task", "messages")


class GraderSection(Section):
    kind: str
    name: Name | None = None
    """Its key among a grade's components. Left out: the kind, numbered where it repeats."""
    weight: float = 1.0
    """Its score is multiplied by this."""


class MathGraderConfig(GraderSection):
    """1 if the final answer has the gold's value."""

    kind: Literal["math"]
    answer: Text = "answer"
    """The column with the gold answer."""


class ExactGraderConfig(GraderSection):
    """1 if the reply is the gold, apart from the white space around it."""

    kind: Literal["exact"]
    answer: Text = "answer"
    """The column with the gold answer."""
    ignore_case: bool = False
    """Whether upper and lower case are alike."""


class RegexGraderConfig(GraderSection):
    """1 if the pattern occurs or, with `answer`, if its last match is the gold."""

    kind: Literal["regex"]
    pattern: Text
    """A regular expression. If it has groups, the first that matched is the answer."""
    answer: Text | None = None
    """A column that the last match must equal. Left out: any match earns the reward."""


class JsonGraderConfig(GraderSection):
    """1 if the reply is one JSON value that fits the schema and equals the gold."""

    kind: Literal["json"]
    json_schema: dict[str, JsonValue] | None = None
    """A JSON Schema, written as a table."""
    answer: Text | None = None
    """A column that the reply must equal as JSON."""


class LengthGraderConfig(GraderSection):
    """1 within the range; outside it, the ratio to the nearer end."""

    kind: Literal["length"]
    unit: Literal["tokens", "words", "characters"] = "tokens"
    """What is counted."""
    min: NonNegativeInt = 0
    """The shortest reply that scores 1."""
    max: PositiveInt | None = None
    """The longest."""


class PythonGraderConfig(GraderSection):
    """Your own function."""

    kind: Literal["python"]
    function: ImportPath
    """`./file.py:name` or `package.module:name`."""
    timeout_s: PositiveFloat = 60.0
    """For one call. Past it there is no reward."""
    concurrency: PositiveInt | None = None
    """Calls at once. Left out: one for a plain function, no limit for an async one."""


GraderConfig = Annotated[
    MathGraderConfig
    | ExactGraderConfig
    | RegexGraderConfig
    | JsonGraderConfig
    | LengthGraderConfig
    | PythonGraderConfig,
    Field(discriminator="kind"),
]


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


Graders = Annotated[list[GraderConfig], Field(min_length=1), AfterValidator(_name_each)]
