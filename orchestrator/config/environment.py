from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from orchestrator.config.graders import Graders, MathGraderConfig
from orchestrator.config.section import FilePath, Name, Section, Text, require_distinct


class EnvironmentSection(Section):
    kind: str
    name: Name | None = None
    """Left out: the kind."""
    weight: PositiveFloat = 1.0
    """Its share of the training prompts, among several environments."""
    system: Text | None = None
    """A system message; Jinja over the row."""

    @property
    def label(self) -> str:
        return self.name or self.kind

    @property
    def has_tasks(self) -> bool:
        return True


class DatasetConfig(EnvironmentSection):
    kind: Literal["dataset"]
    train: FilePath | None = None
    eval: FilePath | None = None
    """Left out: rows held out of `train`."""
    held_out: PositiveInt | None = None
    """How many prompts to hold out, up to half. Left out: `evaluation.instances`, or a tenth."""
    prompt: Text | None = None
    """Jinja over the row. Left out: the row's `messages` or `prompt`."""
    graders: Graders

    @property
    def has_tasks(self) -> bool:
        return bool(self.train or self.eval)

    @model_validator(mode="after")
    def _one_source_of_eval_tasks(self) -> Self:
        if self.eval and self.held_out:
            raise ValueError("`held_out` has no effect where `eval` names a file; remove one")
        return self


class ArithmeticConfig(EnvironmentSection):
    kind: Literal["arithmetic"]
    operations: Annotated[list[Literal["add", "subtract", "multiply"]], Field(min_length=1)] = [
        "add",
        "subtract",
    ]
    max_operand: Annotated[int, Field(ge=5, le=10**9)] = 50
    prompt: Text = "{{ question }}"
    graders: Graders = [MathGraderConfig(kind="math", name="math")]


EnvironmentConfig = Annotated[DatasetConfig | ArithmeticConfig, Field(discriminator="kind")]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, dict) else value


def _distinct(environments: list[Any]) -> list[Any]:
    require_distinct([environment.label for environment in environments], "environments")
    return environments


Environments = Annotated[
    list[EnvironmentConfig],
    Field(min_length=1),
    BeforeValidator(_as_list),
    AfterValidator(_distinct),
]
