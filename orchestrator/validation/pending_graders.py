"""Checks that are on their way to the graders' own modules."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.graders import (
    GRADER_KEYWORDS,
    JsonGraderConfig,
    JudgeGraderConfig,
    LengthGraderConfig,
    PythonGraderConfig,
    RegexGraderConfig,
    unknown_keyword,
)
from orchestrator.config.issues import Issue
from orchestrator.data.prompts import row_template
from orchestrator.errors import InputError
from orchestrator.python_source import required_arguments


def check_length(self: LengthGraderConfig, context: CheckContext) -> Iterator[Issue]:
    if self.max is None and not self.min:
        yield context.error(".max", "any length would pass; set `min`, `max` or both", ".min")
    if self.max is not None and self.min > self.max:
        message = f"`min` ({self.min}) is above `max` ({self.max}); swap them"
        yield context.error(".min", message, ".max")


def check_rubric(self: JudgeGraderConfig, context: CheckContext) -> Iterator[Issue]:
    try:
        row_template(self.rubric, "rubric")
    except InputError as error:
        yield context.error(".rubric", str(error))


def check_pattern(self: RegexGraderConfig, context: CheckContext) -> Iterator[Issue]:
    from orchestrator.graders.regex import RegexGrader

    try:
        RegexGrader(self)
    except InputError as error:
        yield context.error(".pattern", str(error))


def check_schema(self: JsonGraderConfig, context: CheckContext) -> Iterator[Issue]:
    if self.json_schema and (error := _schema_error(self.model_dump_json())):
        yield context.error(".json_schema", error)


@lru_cache(maxsize=64)
def _schema_error(settings: str) -> str | None:
    """Cached, since checking a schema is slow and the configs of a folder tend to share one."""
    from orchestrator.graders.json import JsonGrader

    try:
        JsonGrader(JsonGraderConfig.model_validate_json(settings))
    except InputError as error:
        return str(error)
    return None


@requires(Access.FILES)
def check_signature(self: PythonGraderConfig, context: CheckContext) -> Iterator[Issue]:
    module, _, name = self.function.rpartition(":")
    if unknown := [a for a in required_arguments(self.function) if a not in GRADER_KEYWORDS]:
        message = f"{module} has a `{name}` that {unknown_keyword(unknown[0])}"
        yield context.error(".function", message)


PENDING: list[Any] = [
    (LengthGraderConfig, check_length),
    (JudgeGraderConfig, check_rubric),
    (RegexGraderConfig, check_pattern),
    (JsonGraderConfig, check_schema),
    (PythonGraderConfig, check_signature),
]
