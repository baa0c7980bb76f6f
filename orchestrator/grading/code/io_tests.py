"""The expected outputs are compared here, and never enter the sandbox."""

from typing import Any

from orchestrator.config.graders import IoTestsGraderConfig
from orchestrator.errors import GraderError
from orchestrator.grading.code.base import SandboxedGrader
from orchestrator.grading.code.checking import ending, scored
from orchestrator.grading.code.extraction import extract_code
from orchestrator.grading.code.rows import first_text, structured
from orchestrator.grading.gold import gold_text, gold_value
from orchestrator.records import Attempt, Grade, Task
from orchestrator.sandbox.pool import Sandboxes
from orchestrator.sandbox.protocol import PYTHON, Execution, SandboxFileError

FILE = "solution.py"
INPUT_KEYS, OUTPUT_KEYS = ("input", "stdin"), ("output", "stdout", "expected", "expected_output")


class IoTestsGrader(SandboxedGrader):
    def __init__(self, config: IoTestsGraderConfig, sandboxes: Sandboxes) -> None:
        super().__init__(sandboxes)
        self._config = config

    def check(self, task: Task) -> None:
        self._cases(task)

    async def rehearse(self, task: Task) -> None:
        column = self._config.solution
        reference = gold_text(task, column) if column else first_text(task, ["solution"])
        await self._try_reference(task, reference)

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        config, cases = self._config, self._cases(task)
        if not (code := extract_code(attempt.completion)).strip():
            return Grade(0.0, detail="the reply has no code")
        passed, failure = 0, ""
        async with self._sandboxes.fresh() as sandbox:
            try:
                await sandbox.write_file(FILE, _bytes(code))
            except SandboxFileError as error:
                return Grade(0.0, detail=str(error))
            for number, (given, expected) in enumerate(cases, start=1):
                run = await sandbox.exec([PYTHON, FILE], config.timeout_s, _bytes(given))
                fault = self._fault(run, expected)
                passed += not fault
                failure = failure or (fault and f"case {number}: {fault}")
                if fault and (run.exceeded or run.exit_code > 128 or not config.partial_credit):
                    break
        return scored(passed, len(cases), failure, config.partial_credit)

    def _fault(self, run: Execution, expected: str) -> str:
        if run.exit_code or run.exceeded:
            return ending(run, self._config.timeout_s)
        if run.is_truncated:
            return "printed more than is kept"
        if _lines(run.stdout) != _lines(_bytes(expected)):
            return f"printed {run.stdout[:80].decode(errors='replace')!r}, not {expected[:80]!r}"
        return ""

    def _cases(self, task: Task) -> list[tuple[str, str]]:
        column = self._config.tests
        gold_value(task, column)
        try:
            if cases := [(_text(i), _text(o)) for i, o in _pairs(structured(task, column))]:
                return cases
        except (TypeError, ValueError, KeyError):
            pass
        raise GraderError(
            f"`{column}` holds no usable cases; give a list of objects with `input` and `output`, "
            "or the equally long lists `inputs` and `outputs`"
        )


def _pairs(tests: Any) -> list[tuple[Any, Any]]:
    if isinstance(tests, dict):
        return list(zip(tests["inputs"], tests["outputs"], strict=True))
    return [(_first(case, INPUT_KEYS), _first(case, OUTPUT_KEYS)) for case in tests]


def _first(case: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return case[next((key for key in keys if key in case), keys[0])]


def _text(value: Any) -> str:
    """A list is its lines."""
    if value is None or isinstance(value, dict):
        raise TypeError
    return "".join(f"{_text(line)}\n" for line in value) if isinstance(value, list) else str(value)


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


def _lines(output: bytes) -> list[bytes]:
    return [line.rstrip() for line in output.rstrip().split(b"\n")]
