"""Finds a task's gold answer."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.errors import GraderError
from orchestrator.records import Task


def gold_value(task: Task, column: str) -> Any:
    """The value in `column`, where `a.b` reaches into a nested object."""
    columns = {column: task.row[column]} if column in task.row else dict(_flatten(task.row))
    if column not in columns:
        raise GraderError(f"no column `{column}`; the row has {list_columns(task.row)}")
    value = columns[column]
    if value is None or (isinstance(value, str) and not value.strip()):
        raise GraderError(f"the gold answer in `{column}` is empty")
    return value


def gold_text(task: Task, column: str) -> str:
    value = gold_value(task, column)
    if isinstance(value, dict | list):
        raise GraderError(f"the gold answer in `{column}` must be text or a number")
    return value if isinstance(value, str) else json.dumps(value)


def list_columns(row: Mapping[str, Any]) -> str:
    return ", ".join(f"`{name}`" for name, _ in _flatten(row)) or "no columns"


def _flatten(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        yield prefix + name, value
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
