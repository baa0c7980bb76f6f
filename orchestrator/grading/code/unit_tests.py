from orchestrator.config.graders import UnitTestsGraderConfig
from orchestrator.errors import GraderError
from orchestrator.grading.code.base import SandboxedGrader
from orchestrator.grading.code.checking import Suite, run_suite
from orchestrator.grading.code.rows import Problem, structured
from orchestrator.grading.code.suites import unit_suite
from orchestrator.grading.gold import gold_value, present
from orchestrator.records import Attempt, Grade, Task
from orchestrator.sandbox.pool import Sandboxes

SETUP_COLUMNS = ("test_imports", "test_setup_code")


class UnitTestsGrader(SandboxedGrader):
    def __init__(self, config: UnitTestsGraderConfig, sandboxes: Sandboxes) -> None:
        super().__init__(sandboxes)
        self._config = config

    def check(self, task: Task) -> None:
        self._read(task)

    async def rehearse(self, task: Task) -> None:
        await self._try_reference(task, Problem.of(task, self._config).reference)

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        problem, suite = self._read(task)
        code = problem.code(attempt.completion, suite.own)
        config, seed = self._config, attempt.group_seed
        return await run_suite(self._sandboxes, config, suite, code, seed, config.in_place)

    def _read(self, task: Task) -> tuple[Problem, Suite]:
        config, problem = self._config, Problem.of(task, self._config)
        column = present(task, config.columns["tests"])
        gold_value(task, column)
        setup_columns = [config.setup] if config.setup else SETUP_COLUMNS
        setup = tuple(source for each in setup_columns for source in _sources(task, each))
        tests = _sources(task, column)
        return problem, unit_suite(problem, setup, tests, column, config.partial_credit)


def _sources(task: Task, column: str) -> tuple[str, ...]:
    value = structured(task, column) or []
    sources = value if isinstance(value, list) else [value]
    if not all(isinstance(source, str) for source in sources):
        raise GraderError(f"`{column}` must be Python source, or a list of it")
    return tuple(sources)
