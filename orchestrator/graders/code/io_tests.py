"""The `io_tests` grader: for each input, the reply's program must print the expected output, or its
function must return it.

The expected outputs are compared here, and never enter the sandbox.
"""

import ast
import json
import reprlib
from typing import TYPE_CHECKING, Literal, NamedTuple

from pydantic import PositiveFloat

from orchestrator.config.graders import Seconds
from orchestrator.config.section import Text
from orchestrator.errors import GraderError
from orchestrator.graders.code.base import (
    SOLUTION_CLASS,
    STARTER_COLUMN,
    CodeGraderConfig,
    SandboxedGrader,
    first_text,
    is_starter,
    load_json,
    parse_python,
    structured,
    with_body,
)
from orchestrator.graders.code.cases import (
    OWN_COLUMN,
    PUBLISHED_COLUMNS,
    Case,
    Layout,
    case_columns,
    read_cases,
)
from orchestrator.graders.code.extraction import extract_function, extract_program
from orchestrator.graders.code.implicit_imports import prelude
from orchestrator.graders.code.outputs import same_value, same_words
from orchestrator.graders.code.suite import describe_exit, grade_from_counts, harness_program
from orchestrator.graders.gold import gold_value
from orchestrator.records import Attempt, Grade, Task
from orchestrator.sandbox.base import PYTHON, CommandResult, SandboxFileError, last_line
from orchestrator.sandbox.supervision import MAX_OUTPUT_BYTES

if TYPE_CHECKING:
    from orchestrator.sandbox.pool import SandboxPool


PROGRAM_FILE, JOB_FILE = "solution.py", "job.json"
MAX_TRIED_SOLUTIONS = 3
PYTHON_3 = (3, "PYTHON3")
"""How CodeContests marks the language of a solution."""


class IoTestsGraderConfig(CodeGraderConfig):
    """Scores 1 if the reply's Python program prints the expected output for each input, or if
    the function that the row names returns it."""

    kind: Literal["io_tests"]
    timeout_s: Seconds = 10.0
    """The time limit for one case. A reply that exceeds it fails that case and the later ones."""
    tests: Text = OWN_COLUMN
    """The column with the cases: a list of `input` and `output`, or the lists `inputs` and
    `outputs`. A row without `tests` may have the columns of APPS, LiveCodeBench, CodeContests
    or verl."""
    solution: Text | None = None
    """The column with a correct program, or with a list of them, which preflight tests. Default:
    `solution`, where the row has one."""
    tolerance: PositiveFloat | None = None
    """How far a number may be off, absolutely or relatively. Default: the output must match
    exactly, or by the rules of the data set whose columns the row has."""

    @property
    def columns(self) -> dict[str, tuple[str, ...]]:
        return {"tests": (self.tests, *(PUBLISHED_COLUMNS if self.tests == OWN_COLUMN else ()))}

    def check_gold(self, task: Task, column: str) -> None:
        case_columns(task, self.tests)

    def build(self, sandboxes: "SandboxPool") -> "IoTestsGrader":
        return IoTestsGrader(self, sandboxes)


class IoTestsGrader(SandboxedGrader):
    def __init__(self, config: IoTestsGraderConfig, sandboxes: "SandboxPool") -> None:
        super().__init__(sandboxes)
        self._config = config

    def check(self, task: Task) -> None:
        read_cases(task, self._config.tests)

    async def self_test(self, task: Task) -> None:
        column = self._config.solution
        solutions = _solutions(task, column) if column else [first_text(task, ["solution"])]
        await self._test_solution(task, *solutions[:MAX_TRIED_SOLUTIONS])

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        config, cases = self._config, read_cases(task, self._config.tests)
        if cases.function:
            program = _function_caller(task, attempt.completion, cases.function)
        else:
            program = _whole_program(attempt.completion, cases.layout)
        if not program:
            return Grade.unreadable("the reply has no code")
        passed, failure = 0, ""
        async with self._sandboxes.fresh() as sandbox:
            try:
                await sandbox.write_file(program.file, program.content.encode(errors="replace"))
            except SandboxFileError as error:
                return Grade(0.0, detail=str(error))
            for number, case in enumerate(cases.items, start=1):
                run = await sandbox.exec(program.command, config.timeout_s, case.stdin)
                reason = self._run_failure(run) or (
                    self._wrong_result(run, case)
                    if cases.function
                    else self._wrong_output(run, case, cases.layout)
                )
                passed += not reason
                failure = failure or (reason and f"case {number}: {reason}")
                if reason and (run.exceeded or run.exit_code > 128 or not config.partial_credit):
                    break
        return grade_from_counts(passed, len(cases.items), failure, config.partial_credit)

    def _run_failure(self, run: CommandResult) -> str:
        if run.exit_code or run.exceeded:
            return describe_exit(run, self._config.timeout_s)
        if len(run.stdout) == MAX_OUTPUT_BYTES:
            return "printed more than is kept"
        if not run.stdout.strip() and b"Traceback (most recent call last)" in run.stderr:
            return f"raised in a thread: {last_line(run.stderr):.200}"
        return ""

    def _wrong_output(self, run: CommandResult, case: Case, layout: Layout) -> str:
        if (tolerance := self._config.tolerance) is None:
            is_right = layout.same_output(run.stdout, case.expected)
        else:
            is_right = same_words(run.stdout, case.expected, tolerance)
        printed, expected = (e[:80].decode(errors="replace") for e in (run.stdout, case.expected))
        return "" if is_right else f"printed {printed!r}, not {expected!r}"

    def _wrong_result(self, run: CommandResult, case: Case) -> str:
        # Nothing says whether a list of one is the result or only holds it, so either is right.
        readings = [*(case.expected if case.is_wrapped else ()), case.expected]
        try:
            returned = load_json(run.stdout.decode())
            if any(same_value(returned, each, self._config.tolerance) for each in readings):
                return ""
        except (ValueError, RecursionError):
            return "the function did not return"
        return f"returned {reprlib.repr(returned):.80}, not {reprlib.repr(readings[0]):.80}"


class _Program(NamedTuple):
    """A file to write, and the command that then runs one case."""

    file: str
    content: str
    command: list[str]


def _whole_program(completion: str, layout: Layout) -> _Program | None:
    if not (code := extract_program(completion)).strip():
        return None
    if not layout.has_implicit_imports:
        return _Program(PROGRAM_FILE, code, [PYTHON, PROGRAM_FILE])
    runner = harness_program(f"run_program({JOB_FILE!r})", "program")
    job = {"code": code, "prelude": prelude([code])}
    return _Program(JOB_FILE, json.dumps(job), [PYTHON, "-c", runner])


def _function_caller(task: Task, completion: str, function: str) -> _Program | None:
    names, starter = (function, SOLUTION_CLASS), first_text(task, [STARTER_COLUMN]) or ""
    starter = starter if is_starter(starter, names) else ""
    stub = with_body(starter)
    given, helpers, answers = extract_function(completion, names, starter, stub)
    if not answers:
        return None
    # The starter's `Solution` must not be called in place of a reply's plain function.
    given = [*given, *(f"globals().pop({name!r}, None)" for name in names)]
    given.insert(0, prelude([stub, *helpers, *answers], own=names))
    job = {"code": [given, helpers, answers], "function": function, "hints": _hints(stub, function)}
    caller = harness_program(f"call({JOB_FILE!r})", "loading", "call")
    return _Program(JOB_FILE, json.dumps(job), [PYTHON, "-c", caller])


def _hints(stub: str, function: str) -> list[str]:
    """The starter's annotation of each parameter, and then that of the result."""
    for node in ast.walk(parse_python(stub, STARTER_COLUMN)):
        if isinstance(node, ast.FunctionDef) and node.name == function:
            hints = [each.annotation for each in node.args.args if each.arg != "self"]
            return [ast.unparse(hint) if hint else "" for hint in (*hints, node.returns)]
    return []


def _solutions(task: Task, column: str) -> list[str | None]:
    """The Python solutions in a cell, which may be APPS's or CodeContests' `solutions`."""
    cell = gold_value(task, column)
    parsed = structured(cell)
    if isinstance(parsed, dict) and all(
        type(parsed.get(k)) is list for k in ("language", "solution")
    ):
        pairs = zip(parsed["language"], parsed["solution"], strict=False)
        parsed = [solution for language, solution in pairs if language in PYTHON_3]
    if isinstance(parsed, list) and all(isinstance(each, str) for each in parsed):
        return parsed
    if not isinstance(cell, str):
        raise GraderError(f"`{column}` must be a program, or a list of programs")
    return [cell]
