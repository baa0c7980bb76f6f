"""What the code graders share, including how they read a programming problem from a row."""

import ast
import json
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from orchestrator.config.graders import SOLUTION_COLUMNS, FunctionGraderSection
from orchestrator.data.rows import ABSENT, column_value
from orchestrator.errors import GraderError
from orchestrator.graders.base import Grader
from orchestrator.graders.code.extraction import (
    ExtractedCode,
    continuations,
    defines,
    extract_function,
)
from orchestrator.graders.gold import gold_text
from orchestrator.records import Attempt, Task
from orchestrator.sandbox.pool import SandboxPool

# The checker's own, and those of most solutions.
COMMON_IMPORTS = (
    "__future__",
    "collections.abc",
    "contextlib",
    "copy",
    "json",
    "math",
    "random",
    "string",
    "typing",
)


class SandboxedGrader(Grader):
    def __init__(self, sandboxes: SandboxPool) -> None:
        self._sandboxes = sandboxes
        sandboxes.expect_imports(COMMON_IMPORTS)

    async def start(self) -> None:
        await self._sandboxes.start()

    async def _try_reference(self, task: Task, reference: str | None) -> None:
        if reference:
            grade = await self.grade(task, Attempt(fenced(reference)))
            if grade.reward != 1:
                raise GraderError(
                    f"the reference solution of task `{task.id}` fails ({grade.detail}); "
                    "mend the row, or remove it"
                )
        if (await self.grade(task, Attempt("pass"))).reward == 1:
            raise GraderError(f"code that does nothing passes task `{task.id}`; add a test")


def fenced(code: str) -> str:
    fence = "`" * 10
    return f"{fence}python\n{code}\n{fence}"


STATEMENT_COLUMNS = ("prompt", "messages", "text", "question", "problem", "instruction")


@dataclass(frozen=True)
class CodeProblem:
    entry_point: str | None
    starter: str
    """Python that ends in the function's head, if the row has that."""
    reference: str | None
    statement: str = ""
    """The text of the task, as far as the usual columns hold it."""

    @classmethod
    def of(cls, task: Task, config: FunctionGraderSection) -> "CodeProblem":
        entry_point = (first_text(task, [config.entry_point]) or "").strip() or None
        if entry_point and not entry_point.isidentifier():
            raise GraderError(f"`{config.entry_point}` is {entry_point!r:.80}, which is no name")
        starter = first_text(task, [config.starter]) or ""
        is_python = entry_point and defines(starter, [entry_point]) and _with_body(starter)
        reference = first_text(task, SOLUTION_COLUMNS)
        if config.solution:
            reference = gold_text(task, config.solution)
        cells = (column_value(task.row, column) for column in (config.starter, *STATEMENT_COLUMNS))
        statement = "\n".join(_text(cell) for cell in cells)
        return cls(entry_point, starter if is_python else "", reference, statement)

    @property
    def given(self) -> str:
        """The starter's imports and helpers, with a stub of the function."""
        return _with_body(self.starter)

    def code(self, completion: str, names: Sequence[str] = ()) -> ExtractedCode:
        expected = [self.entry_point] if self.entry_point else names
        return extract_function(completion, expected, self.starter, self.given)


def _text(cell: Any) -> str:
    """Also of a list of messages."""
    if isinstance(cell, list | dict):
        return "\n".join(map(_text, cell.values() if isinstance(cell, dict) else cell))
    return cell if isinstance(cell, str) else ""


def first_text(task: Task, columns: Sequence[str]) -> str | None:
    values = (column_value(task.row, column) for column in columns)
    return next((value for value in values if isinstance(value, str) and value.strip()), None)


def structured_value(task: Task, column: str) -> Any:
    """A list or an object, also where a CSV cell holds it as JSON or as Python wrote it."""
    value = column_value(task.row, column)
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return read(value)
    return None if value is ABSENT else value


def parse_python(source: str, column: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise GraderError(f"`{column}` is not valid Python: {error}") from None


@lru_cache(maxsize=1024)
def _with_body(starter: str) -> str:
    for source in (starter, continuations(starter, "pass")[-1]):
        with suppress(GraderError):
            parse_python(source, "")
            return source
    return ""
