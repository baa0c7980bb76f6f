"""The `io_tests` grader: the reply's program must print the expected output for each input.

The expected outputs are compared here, and never enter the sandbox.
"""

import math
from typing import TYPE_CHECKING, Any, Literal

from pydantic import PositiveFloat

from orchestrator.config.graders import Seconds
from orchestrator.config.section import Text
from orchestrator.errors import GraderError
from orchestrator.graders.code.base import (
    CodeGraderConfig,
    SandboxedGrader,
    first_text,
    structured_value,
)
from orchestrator.graders.code.extraction import extract_program
from orchestrator.graders.code.suite import describe_exit, grade_from_counts
from orchestrator.graders.gold import (
    gold_text,
    gold_value,
)
from orchestrator.records import Attempt, Grade, Task
from orchestrator.sandbox.base import PYTHON, CommandResult, SandboxFileError, last_line
from orchestrator.sandbox.supervision import MAX_OUTPUT_BYTES

if TYPE_CHECKING:
    from orchestrator.sandbox.pool import SandboxPool


FILE = "solution.py"
INPUT_KEYS, OUTPUT_KEYS = ("input", "stdin"), ("output", "stdout", "expected", "expected_output")


class IoTestsGraderConfig(CodeGraderConfig):
    """Scores 1 if the reply's Python program prints the expected output for each input."""

    kind: Literal["io_tests"]
    timeout_s: Seconds = 10.0
    """The time limit for one case. A reply that exceeds it fails that case and the later ones."""
    tests: Text = "tests"
    """The column with the cases: a list of `input` and `output`, or the lists `inputs` and
    `outputs`."""
    solution: Text | None = None
    """The column with a correct program, which preflight tests. Default: `solution`, where
    the row has one."""
    tolerance: PositiveFloat | None = None
    """How far a printed number may be off, absolutely or relatively. Default: the output must
    match exactly."""

    @property
    def columns(self) -> dict[str, tuple[str, ...]]:
        return {"tests": (self.tests,)}

    def build(self, sandboxes: "SandboxPool") -> "IoTestsGrader":
        return IoTestsGrader(self, sandboxes)


class IoTestsGrader(SandboxedGrader):
    def __init__(self, config: IoTestsGraderConfig, sandboxes: "SandboxPool") -> None:
        super().__init__(sandboxes)
        self._config = config

    def check(self, task: Task) -> None:
        self._cases(task)

    async def self_test(self, task: Task) -> None:
        column = self._config.solution
        solution = gold_text(task, column) if column else first_text(task, ["solution"])
        await self._test_solution(task, solution)

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        config, cases = self._config, self._cases(task)
        if not (code := extract_program(attempt.completion)).strip():
            return Grade(0.0, detail="the reply has no code")
        passed, failure = 0, ""
        async with self._sandboxes.fresh() as sandbox:
            try:
                await sandbox.write_file(FILE, _bytes(code))
            except SandboxFileError as error:
                return Grade(0.0, detail=str(error))
            for number, (given, expected) in enumerate(cases, start=1):
                run = await sandbox.exec([PYTHON, FILE], config.timeout_s, _bytes(given))
                reason = self._case_failure(run, expected)
                passed += not reason
                failure = failure or (reason and f"case {number}: {reason}")
                if reason and (run.exceeded or run.exit_code > 128 or not config.partial_credit):
                    break
        return grade_from_counts(passed, len(cases), failure, config.partial_credit)

    def _case_failure(self, run: CommandResult, expected: str) -> str:
        if run.exit_code or run.exceeded:
            return describe_exit(run, self._config.timeout_s)
        if len(run.stdout) == MAX_OUTPUT_BYTES:
            return "printed more than is kept"
        if not run.stdout.strip() and b"Traceback (most recent call last)" in run.stderr:
            return f"raised in a thread: {last_line(run.stderr):.200}"
        if not _agree(run.stdout, _bytes(expected), self._config.tolerance):
            return f"printed {run.stdout[:80].decode(errors='replace')!r}, not {expected[:80]!r}"
        return ""

    def _cases(self, task: Task) -> list[tuple[str, str]]:
        column = self._config.tests
        gold_value(task, column)
        tests = structured_value(task, column)
        if isinstance(tests, dict) and tests.get("fn_name"):
            raise GraderError(f"`{column}` has `fn_name`, so it calls a function; use `unit_tests`")
        try:
            cases = [(_text(given), _text(expected)) for given, expected in _pairs(tests)]
            if cases and all(len(expected) < MAX_OUTPUT_BYTES for _, expected in cases):
                return cases
        except (TypeError, ValueError, KeyError):
            pass
        raise GraderError(
            f"`{column}` holds no usable cases; give a list of objects with `input` and `output`, "
            "or the equally long lists `inputs` and `outputs`, each output under 10 MiB"
        )


def _pairs(tests: Any) -> list[tuple[Any, Any]]:
    if isinstance(tests, dict):
        return list(zip(tests["inputs"], tests["outputs"], strict=True))
    return [(_first(case, INPUT_KEYS), _first(case, OUTPUT_KEYS)) for case in tests]


def _first(case: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return case[next((key for key in keys if key in case), keys[0])]


def _text(value: Any) -> str:
    """The text of an input or an output. A list has one item for each line."""
    if value is None or isinstance(value, dict):
        raise TypeError
    return "".join(f"{_text(line)}\n" for line in value) if isinstance(value, list) else str(value)


def _bytes(text: str) -> bytes:
    return text.replace("\r\n", "\n").encode(errors="replace")


def _agree(printed: bytes, expected: bytes, tolerance: float | None) -> bool:
    if tolerance is None:
        return _lines(printed) == _lines(expected)
    try:
        pairs = zip(printed.split(), expected.split(), strict=True)
        return all(
            ours == theirs
            or math.isclose(float(ours), float(theirs), rel_tol=tolerance, abs_tol=tolerance)
            for ours, theirs in pairs
        )
    except ValueError:
        return False


def _lines(output: bytes) -> list[bytes]:
    return [line.rstrip() for line in output.rstrip().split(b"\n")]
