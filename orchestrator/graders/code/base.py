"""What the code graders share, including how they read a programming problem from a row."""

import ast
import json
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from orchestrator.config.graders import GraderConfig, Seconds
from orchestrator.config.section import Text
from orchestrator.data.rows import ABSENT, column_value
from orchestrator.errors import GraderError
from orchestrator.graders.base import Grader
from orchestrator.graders.code.extraction import (
    ExtractedCode,
    continuations,
    defines,
    extract_function,
)
from orchestrator.graders.gold import (
    gold_text,
    gold_value,
)
from orchestrator.records import Attempt, Task

if TYPE_CHECKING:
    from orchestrator.sandbox.pool import SandboxPool


# Modules that the test harness or most solutions import.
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

STATEMENT_COLUMNS = ("prompt", "messages", "text", "question", "problem", "instruction")

OPTIONAL_COLUMN_KEYS = ("entry_point", "starter", "setup")
SOLUTION_COLUMNS = ("canonical_solution", "code")


class CodeGraderConfig(GraderConfig):
    """The keys of every grader that tests the reply's code."""

    timeout_s: Seconds = 10.0
    """The time limit for all of a reply's tests. A reply that exceeds it has failed."""
    partial_credit: bool = False
    """Whether to score the share of tests that pass, instead of all or nothing."""

    uses_sandbox = True

    def check_gold(self, task: Task, column: str) -> None:
        gold_value(task, column)


class FunctionGraderConfig(CodeGraderConfig):
    """The keys of the graders that call a function in the reply."""

    entry_point: Text = "entry_point"
    """The column that names the function under test."""
    starter: Text = "prompt"
    """The column with starter code, such as a signature, that a reply may continue. It is ignored
    unless it is Python."""
    solution: Text | None = None
    """The column with a correct solution, which preflight tests. Default:
    `canonical_solution` or `code`."""
    in_place: bool = True
    """Whether tests see every change to a call's arguments, as in plain Python. If false, changes
    to lists, dicts and sets are seen only after a call that returns nothing."""

    @property
    def optional_columns(self) -> dict[str, str]:
        fields = type(self).model_fields
        keys = (key for key in OPTIONAL_COLUMN_KEYS if key in fields and key not in self.columns)
        return {
            key: getattr(self, key) for key in keys if getattr(self, key) != fields[key].default
        }


class SandboxedGrader(Grader):
    def __init__(self, sandboxes: "SandboxPool") -> None:
        self._sandboxes = sandboxes
        sandboxes.expect_imports(COMMON_IMPORTS)

    async def start(self) -> None:
        await self._sandboxes.start()

    async def _test_solution(self, task: Task, solution: str | None) -> None:
        """Requires that the row's solution passes, and that code that does nothing fails."""
        if solution:
            grade = await self.grade(task, Attempt(fenced(solution)))
            if grade.reward != 1:
                raise GraderError(
                    f"the solution of task `{task.id}` fails ({grade.detail}); "
                    "fix the row, or remove it"
                )
        if (await self.grade(task, Attempt("pass"))).reward == 1:
            raise GraderError(f"code that does nothing passes task `{task.id}`; add a test")


def fenced(code: str) -> str:
    fence = "`" * 10
    return f"{fence}python\n{code}\n{fence}"


@dataclass(frozen=True)
class CodeProblem:
    entry_point: str | None
    starter: str
    """Python code that ends in the function's signature, or empty if the row has none."""
    solution: str | None
    statement: str = ""
    """The text of the task, from whichever of the usual columns the row has."""

    @classmethod
    def of(cls, task: Task, config: FunctionGraderConfig) -> "CodeProblem":
        entry_point = (first_text(task, [config.entry_point]) or "").strip() or None
        if entry_point and not entry_point.isidentifier():
            raise GraderError(
                f"`{config.entry_point}` is {entry_point!r:.80}, which is not a Python name"
            )
        starter = first_text(task, [config.starter]) or ""
        is_python = entry_point and defines(starter, [entry_point]) and _with_body(starter)
        solution = first_text(task, SOLUTION_COLUMNS)
        if config.solution:
            solution = gold_text(task, config.solution)
        cells = (column_value(task.row, column) for column in (config.starter, *STATEMENT_COLUMNS))
        statement = "\n".join(_text(cell) for cell in cells)
        return cls(entry_point, starter if is_python else "", solution, statement)

    @property
    def given(self) -> str:
        """The starter's imports and helpers, with a stub of the function."""
        return _with_body(self.starter)

    def code(self, completion: str, names: Sequence[str] = ()) -> ExtractedCode:
        expected = [self.entry_point] if self.entry_point else names
        return extract_function(completion, expected, self.starter, self.given)


def _text(cell: Any) -> str:
    """All the text in a cell, which may be a list of messages."""
    if isinstance(cell, list | dict):
        return "\n".join(map(_text, cell.values() if isinstance(cell, dict) else cell))
    return cell if isinstance(cell, str) else ""


def first_text(task: Task, columns: Sequence[str]) -> str | None:
    values = (column_value(task.row, column) for column in columns)
    return next((value for value in values if isinstance(value, str) and value.strip()), None)


def structured_value(task: Task, column: str) -> Any:
    """The column's value. A list or an object that was saved as JSON or as a `repr` is parsed."""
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
    """The starter as valid Python, with `pass` as its body if needed. Empty if it is not Python."""
    for source in (starter, continuations(starter, "pass")[-1]):
        with suppress(GraderError):
            parse_python(source, "")
            return source
    return ""
