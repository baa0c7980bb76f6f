"""What the code graders share, including how they read a programming problem from a row."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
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

STARTER_COLUMN = "starter_code"
STATEMENT_COLUMNS = (
    "prompt", "messages", "text", "question", "problem", "instruction", STARTER_COLUMN,
)  # fmt: skip
SOLUTION_CLASS = "Solution"
"""The class whose method a LeetCode problem asks for."""
METHOD_ENTRY_POINT = re.compile(r"(\w+)(?:\(\))?\.(\w+)")
METHOD_NAME = re.compile(r"def (\w+) *\(\s*self\b")
MAX_INT_DIGITS = 4300
"""Python refuses to read a longer integer."""

OPTIONAL_COLUMN_KEYS = ("entry_point", "starter", "setup")
SOLUTION_COLUMNS = ("canonical_solution", "code")


class CodeGraderConfig(GraderConfig):
    """The keys of every grader that tests the reply's code."""

    timeout_s: Seconds = 10.0
    """The time limit for all of a reply's tests. A reply that exceeds it has failed."""
    partial_credit: bool = False
    """Whether to score the share of tests that pass, instead of all or nothing."""

    uses_sandbox = True
    checks_answer = True
    tells_unreadable = True

    def check_gold(self, task: Task, column: str) -> None:
        gold_value(task, column)


class FunctionGraderConfig(CodeGraderConfig):
    """The keys of the graders that call a function in the reply."""

    entry_point: Text = "entry_point"
    """The column that names the function under test, or a method as in `Solution().twoSum`."""
    starter: Text = "prompt"
    """The column with starter code, such as a signature, that a reply may continue. It is ignored
    unless it is Python, and `starter_code` is then tried."""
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

    async def _test_solution(self, task: Task, *solutions: str | None) -> None:
        """Requires that one of these solutions passes, and that code that does nothing fails."""
        failures = []
        for solution in filter(None, solutions):
            grade = await self.grade(task, Attempt(fenced(solution)))
            if grade.reward == 1:
                break
            failures.append(grade.detail)
        else:
            if failures:
                raise GraderError(
                    f"the solution of task `{task.id}` fails ({failures[0]}); "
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
    """The function or class that the reply must define."""
    starter: str
    """Python code that ends in the function's signature, or empty if the row has none."""
    solution: str | None
    statement: str = ""
    """The text of the task, from whichever of the usual columns the row has."""
    method: str | None = None
    """The method under test, if `entry_point` is a class."""
    prelude: str = ""
    """Imports and helpers that run before both the reply and the tests."""

    @classmethod
    def of(cls, task: Task, config: FunctionGraderConfig) -> "CodeProblem":
        texts = [first_text(task, [column]) or "" for column in (config.starter, STARTER_COLUMN)]
        entry_point, method = _entry_point(task, config.entry_point, texts)
        starters = (text for text in texts if is_starter(text, [entry_point or SOLUTION_CLASS]))
        # LeetCodeDataset has its imports in `prompt`, and its solution in `completion`.
        solution = first_text(task, [*SOLUTION_COLUMNS, *(["completion"] if method else [])])
        if config.solution:
            solution = gold_text(task, config.solution)
        starter = next(starters, "")
        prelude = _as_prelude(texts[0]) if method and texts[0] != starter else ""
        cells = (column_value(task.row, column) for column in (config.starter, *STATEMENT_COLUMNS))
        statement = "\n".join(_text(cell) for cell in cells)
        return cls(entry_point, starter, solution, statement, method, prelude)

    @property
    def given(self) -> str:
        """The starter's imports and helpers, with a stub of the function."""
        return with_body(self.starter)

    def code(self, completion: str, names: Sequence[str] = ()) -> ExtractedCode:
        expected = [self.entry_point] if self.entry_point else names
        code = extract_function(completion, expected, self.starter, self.given)
        return code._replace(given=[self.prelude, *code.given]) if self.prelude else code


def _entry_point(task: Task, column: str, starters: list[str]) -> tuple[str | None, str | None]:
    """Returns the name that the reply must define, and the method to test if that is a class."""
    if not (text := (first_text(task, [column]) or "").strip()):
        return None, None
    parts = method.groups() if (method := METHOD_ENTRY_POINT.fullmatch(text)) else (text,)
    if not all(part.isidentifier() for part in parts):
        raise GraderError(f"`{column}` is {text!r:.80}, which is not a Python name")
    if method:
        return method[1], method[2]
    for starter in starters:
        is_method = text in METHOD_NAME.findall(starter) and not defines(starter, parts)
        if is_method and is_starter(starter, [SOLUTION_CLASS]):
            return SOLUTION_CLASS, text
    return text, None


def is_starter(text: str, names: Sequence[str]) -> bool:
    return defines(text, names) and bool(with_body(text))


@lru_cache(maxsize=1024)
def _as_prelude(text: str) -> str:
    """Empty unless the text is Python that imports something."""
    with suppress(GraderError):
        if any(isinstance(n, ast.Import | ast.ImportFrom) for n in parse_python(text, "").body):
            # After `from math import *`, a right reply's `pow(a, b, m)` would raise.
            return f"{text}\nfrom builtins import pow\n" if "import *" in text else text
    return ""


def _text(cell: Any) -> str:
    """All the text in a cell, which may be a list of messages."""
    if isinstance(cell, list | dict):
        return "\n".join(map(_text, cell.values() if isinstance(cell, dict) else cell))
    return cell if isinstance(cell, str) else ""


def is_filled(task: Task, column: str) -> bool:
    value = column_value(task.row, column)
    return not (value is ABSENT or value is None or (isinstance(value, str) and not value.strip()))


def first_text(task: Task, columns: Sequence[str]) -> str | None:
    values = (column_value(task.row, column) for column in columns)
    return next((value for value in values if isinstance(value, str) and value.strip()), None)


def structured_value(task: Task, column: str) -> Any:
    value = column_value(task.row, column)
    return None if value is ABSENT else structured(value)


def structured(value: Any) -> Any:
    """Parses a list or an object that was saved as JSON or as a `repr`."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for read in (load_json, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return read(value)
    return value


def load_json(text: str) -> Any:
    """A very long integer becomes a `Decimal`, which is exact and is read in linear time."""
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise
    except ValueError:
        return json.loads(text, parse_int=lambda n: (int, Decimal)[len(n) > MAX_INT_DIGITS](n))


def parse_python(source: str, column: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise GraderError(f"`{column}` is not valid Python: {error}") from None


@lru_cache(maxsize=1024)
def with_body(starter: str) -> str:
    """The starter as valid Python, with `pass` as its body if needed. Empty if it is not Python."""
    for source in (starter, continuations(starter, "pass")[-1]):
        with suppress(GraderError):
            parse_python(source, "")
            return source
    return ""
