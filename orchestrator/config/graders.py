from itertools import chain, count
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from orchestrator.config.section import ImportPath, Name, Section, Text, require_distinct


class GraderSection(Section):
    kind: str
    name: Name | None = None
    """Its key among a grade's components. Left out: the kind, numbered where it repeats."""
    weight: float = 1.0


class MathGraderConfig(GraderSection):
    kind: Literal["math"]
    answer: Text = "answer"
    """The column with the gold answer."""


class ExactGraderConfig(GraderSection):
    kind: Literal["exact"]
    answer: Text = "answer"
    ignore_case: bool = False


class RegexGraderConfig(GraderSection):
    kind: Literal["regex"]
    pattern: Text
    answer: Text | None = None
    """A column that the last match must equal. Left out: any match earns the reward."""


class JsonGraderConfig(GraderSection):
    kind: Literal["json"]
    json_schema: dict[str, JsonValue] | None = None
    answer: Text | None = None
    """A column that the reply must equal as JSON."""


class LengthGraderConfig(GraderSection):
    kind: Literal["length"]
    unit: Literal["tokens", "words", "characters"] = "tokens"
    min: NonNegativeInt = 0
    max: PositiveInt | None = None

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.max is None and not self.min:
            raise ValueError("set `min`, `max` or both")
        if self.max is not None and self.min > self.max:
            raise ValueError(f"`min` ({self.min}) is above `max` ({self.max})")
        return self


class PythonGraderConfig(GraderSection):
    kind: Literal["python"]
    function: ImportPath
    timeout_s: PositiveFloat = 60.0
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


def _name_each(graders: list[Any]) -> list[Any]:
    taken = [grader.name for grader in graders if grader.name]
    require_distinct(taken, "graders")
    for grader in graders:
        if grader.name is None:
            numbered = (f"{grader.kind}_{number}" for number in count(2))
            grader.name = next(n for n in chain([grader.kind], numbered) if n not in taken)
            taken.append(grader.name)
    return graders


Graders = Annotated[list[GraderConfig], Field(min_length=1), AfterValidator(_name_each)]
