"""The weighted sum of an environment's graders."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import assert_never

from orchestrator.config import graders as kinds
from orchestrator.errors import GraderError, InputError, describe
from orchestrator.grading.code.io_tests import IoTestsGrader
from orchestrator.grading.code.property import PropertyGrader
from orchestrator.grading.code.unit_tests import UnitTestsGrader
from orchestrator.grading.exact import ExactGrader
from orchestrator.grading.length import LengthGrader
from orchestrator.grading.protocol import Grader
from orchestrator.grading.python import PythonGrader
from orchestrator.grading.script import ScriptGrader
from orchestrator.grading.triage import TriagedGrader
from orchestrator.heartbeat import beat
from orchestrator.records import Attempt, Grade, Task
from orchestrator.sandbox.pool import Sandboxes
from orchestrator.tables.columns import list_columns
from orchestrator.tables.templates import RowTemplate, compile_template


class Rubric:
    def __init__(self, configs: Sequence[kinds.GraderConfig], sandboxes: Sandboxes) -> None:
        self._configs = {config.name or config.kind: config for config in configs}
        self._graders = {
            name: build_grader(config, sandboxes) for name, config in self._configs.items()
        }
        self._triaged = {name: TriagedGrader(grader) for name, grader in self._graders.items()}

    def check(self, task: Task) -> None:
        for name, grader in self._graders.items():
            with _blaming(name, task):
                grader.check(task)

    async def rehearse(self, task: Task) -> None:
        from orchestrator.grading.sanity import try_gold  # imports two of the slow graders

        for name, grader in self._graders.items():
            with _blaming(name, task):
                await try_gold(self._configs[name], grader, task)
                await grader.rehearse(task)

    async def start(self) -> None:
        for grader in self._graders.values():
            await grader.start()

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        """If any grader fails, so does the whole, since a part would mislead. Only a `RunError`
        is raised."""
        grades = {name: await each.grade(task, attempt) for name, each in self._triaged.items()}
        beat()
        components = {name: g.reward for name, g in grades.items() if g.reward is not None}
        failed = [name for name, grade in grades.items() if grade.status == "failed"]
        unscored = [name for name in grades if name not in components]
        shown = {name: grades[name] for name in [*failed, *unscored] or grades}
        detail = "; ".join(f"{name}: {g.detail}" for name, g in shown.items() if g.detail)
        traceback = next(filter(None, (grade.traceback for grade in shown.values())), "")
        reward = sum(self._configs[name].weight * value for name, value in components.items())
        # A grader of weight 0 is only watched, so its failure costs the reply only that score.
        if any(self._configs[name].weight for name in failed):
            return Grade(min(reward, 0.0), "failed", detail, components, traceback, failed)
        if unscored:
            return Grade(None, "error", detail, components, traceback)
        return Grade(reward, "ok", detail, components, traceback, failed).if_finite()

    async def close(self) -> None:
        for grader in self._graders.values():
            await grader.close()


@contextmanager
def _blaming(name: str, task: Task) -> Iterator[None]:
    try:
        yield
    except GraderError as error:
        raise InputError(f"{task.origin}: grader `{name}`: {error}") from None


def build_grader(config: kinds.GraderConfig, sandboxes: Sandboxes) -> Grader:
    """Those that are slow to import are imported only when they are used."""
    match config:
        case kinds.MathGraderConfig():
            from orchestrator.grading.math.grader import MathGrader

            return MathGrader(config.answer)
        case kinds.ExactGraderConfig():
            return ExactGrader(config)
        case kinds.RegexGraderConfig():
            from orchestrator.grading.regex import RegexGrader

            return RegexGrader(config)
        case kinds.JsonGraderConfig():
            from orchestrator.grading.json import JsonGrader

            return JsonGrader(config)
        case kinds.LengthGraderConfig():
            return LengthGrader(config)
        case kinds.PythonGraderConfig():
            return PythonGrader(config)
        case kinds.UnitTestsGraderConfig():
            return UnitTestsGrader(config, sandboxes)
        case kinds.IoTestsGraderConfig():
            return IoTestsGrader(config, sandboxes)
        case kinds.PropertyGraderConfig():
            return PropertyGrader(config, sandboxes)
        case kinds.ScriptGraderConfig():
            return ScriptGrader(config, sandboxes)
        case kinds.JudgeGraderConfig():
            from orchestrator.grading.judge import JudgeGrader

            return JudgeGrader(
                config, partial(_filled_in, compile_template(config.rubric, "rubric"))
            )
        case _:
            assert_never(config)


def _filled_in(rubric: RowTemplate, task: Task) -> str:
    try:
        return rubric.render(task.row)
    except Exception as error:
        reason = f"{describe(error)}; the row has {list_columns(task.row)}"
        raise GraderError(f"can't fill in `rubric`: {reason}") from None
