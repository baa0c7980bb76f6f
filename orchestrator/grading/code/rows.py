"""Reads a programming problem from a row. The row is the user's, so its code may be parsed."""

import ast
import json
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from orchestrator.config.graders import SOLUTION_COLUMNS, FunctionGraderSection
from orchestrator.errors import GraderError
from orchestrator.grading.code.extraction import Code, continuations, defines, extract_function
from orchestrator.grading.gold import gold_text
from orchestrator.records import Task
from orchestrator.tables.columns import ABSENT, look_up

STATEMENT_COLUMNS = ("prompt", "messages", "text", "question", "problem", "instruction")


@dataclass(frozen=True)
class Problem:
    entry_point: str | None
    starter: str
    """Python that ends in the function's head, if the row has that."""
    reference: str | None
    statement: str = ""
    """The text of the task, as far as the usual columns hold it."""

    @classmethod
    def of(cls, task: Task, config: FunctionGraderSection) -> "Problem":
        entry_point = (first_text(task, [config.entry_point]) or "").strip() or None
        if entry_point and not entry_point.isidentifier():
            raise GraderError(f"`{config.entry_point}` is {entry_point!r:.80}, which is no name")
        starter = first_text(task, [config.starter]) or ""
        is_python = entry_point and defines(starter, [entry_point]) and _with_body(starter)
        reference = first_text(task, SOLUTION_COLUMNS)
        if config.solution:
            reference = gold_text(task, config.solution)
        cells = (look_up(task.row, column) for column in (config.starter, *STATEMENT_COLUMNS))
        statement = "\n".join(_text(cell) for cell in cells)
        return cls(entry_point, starter if is_python else "", reference, statement)

    @property
    def given(self) -> str:
        """The starter's imports and helpers, with a stub of the function."""
        return _with_body(self.starter)

    def code(self, completion: str, names: Sequence[str] = ()) -> Code:
        expected = [self.entry_point] if self.entry_point else names
        return extract_function(completion, expected, self.starter, self.given)


def _text(cell: Any) -> str:
    """Also of a list of messages."""
    if isinstance(cell, list | dict):
        return "\n".join(map(_text, cell.values() if isinstance(cell, dict) else cell))
    return cell if isinstance(cell, str) else ""


def first_text(task: Task, columns: Sequence[str]) -> str | None:
    values = (look_up(task.row, column) for column in columns)
    return next((value for value in values if isinstance(value, str) and value.strip()), None)


def structured(task: Task, column: str) -> Any:
    """A list or an object, also where a CSV cell holds it as JSON or as Python wrote it."""
    value = look_up(task.row, column)
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return read(value)
    return None if value is ABSENT else value


def parse(source: str, column: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise GraderError(f"`{column}` is not valid Python: {error}") from None


@lru_cache(maxsize=1024)
def _with_body(starter: str) -> str:
    for source in (starter, continuations(starter, "pass")[-1]):
        with suppress(GraderError):
            parse(source, "")
            return source
    return ""
