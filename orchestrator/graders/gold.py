"""Reads a task's gold answer from its row."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.config.graders import (
    CodeGraderSection,
    GraderConfig,
    JsonGraderConfig,
    MathGraderConfig,
)
from orchestrator.data.rows import ABSENT, SpelledFloat, column_value, list_columns
from orchestrator.errors import GraderError
from orchestrator.records import Task


def gold_value(task: Task, column: str) -> Any:
    """The value in `column`, where `a.b` reaches into a nested object."""
    value = column_value(task.row, column)
    if value is ABSENT:
        raise GraderError(f"no column `{column}`; the row has {list_columns(task.row)}")
    if value is None or (isinstance(value, str) and not value.strip()):
        raise GraderError(f"the gold answer in `{column}` is empty; fill it in, or remove the row")
    return value


def gold_text(task: Task, column: str) -> str:
    value = gold_value(task, column)
    if isinstance(value, dict | list):
        raise GraderError(
            f"the gold answer in `{column}` must be text or a number; name a column that is, "
            "or use the `json` grader"
        )
    return str(value) if isinstance(value, str | SpelledFloat) else json.dumps(value)


def gold_text_or_list(task: Task, column: str) -> str | list[Any]:
    value = gold_value(task, column)
    return value if isinstance(value, list) else gold_text(task, column)


def first_present_column(task: Task, columns: Sequence[str]) -> str:
    """The first of the columns that the row has, or else the first."""
    return next(
        (each for each in columns if column_value(task.row, each) is not ABSENT), columns[0]
    )


def gold_columns(graders: Sequence[GraderConfig]) -> list[str]:
    return [name for grader in graders for names in grader.columns.values() for name in names]


def gold_reader(grader: GraderConfig) -> Callable[[Task, str], Any]:
    """How that grader reads its gold, for those who must not build it."""
    if isinstance(grader, MathGraderConfig):
        return gold_text_or_list
    return gold_value if isinstance(grader, JsonGraderConfig | CodeGraderSection) else gold_text
