"""Combines an environment's graders into one reward, their weighted sum."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import regex

from orchestrator.config import graders as kinds
from orchestrator.data.jinja import RowTemplate, compile_template
from orchestrator.data.rows import list_columns
from orchestrator.errors import GraderError, InputError, describe_error
from orchestrator.graders.base import Grader
from orchestrator.graders.code.io_tests import IoTestsGrader
from orchestrator.graders.code.property import PropertyGrader
from orchestrator.graders.code.unit_tests import UnitTestsGrader
from orchestrator.graders.exact import ExactGrader
from orchestrator.graders.failures import RetryingGrader
from orchestrator.graders.gold import gold_text, gold_value
from orchestrator.graders.length import LengthGrader
from orchestrator.graders.math.extraction import gold_answers
from orchestrator.graders.python import PythonGrader
from orchestrator.graders.regex import PATTERN_TIMEOUT_S
from orchestrator.graders.script import ScriptGrader
from orchestrator.heartbeat import beat
from orchestrator.records import Attempt, Grade, Task
from orchestrator.sandbox.pool import SandboxPool

# With these, whether a group matches depends on the text around it.
LOOKS_AROUND = regex.compile(r"\(\?<?[=!]|\(\?P=|\(\?\(|\\[1-9gkKBG]")


async def try_gold(config: kinds.GraderConfig, grader: Grader, task: Task) -> None:
    """Raises `GraderError` if the task can't teach anything under this grader."""
    if (column := getattr(config, "answer", None)) is None:
        return
    gold = f"the gold answer {gold_value(task, column)!r:.80} in `{column}`"
    if isinstance(config, kinds.RegexGraderConfig):
        if not _can_capture(config.pattern, gold_text(task, column).strip()):
            raise GraderError(f"{gold} is nothing that the pattern can read; change either")
    else:
        grade = await grader.grade(task, Attempt(_model_reply(config, task, column)))
        if grade.reward != 1:
            raise GraderError(f"{gold} does not earn full reward ({grade.detail}); correct it")
    if (await grader.grade(task, Attempt(""))).reward:
        raise GraderError(f"an empty reply earns a reward against {gold}; correct the row")


def _model_reply(config: kinds.GraderConfig, task: Task, column: str) -> str:
    if isinstance(config, kinds.MathGraderConfig):
        return rf"\boxed{{{', '.join(gold_answers(gold_value(task, column)))}}}"
    if isinstance(config, kinds.JsonGraderConfig):
        value = gold_value(task, column)
        with suppress(TypeError, ValueError, RecursionError):
            # Text is its JSON value, unless the schema asks for text.
            if (config.json_schema or {}).get("type") != "string":
                return json.dumps(json.loads(value), allow_nan=False)
        return json.dumps(value)
    return gold_text(task, column)


def _can_capture(pattern: str, gold: str) -> bool:
    """No reply can be made from a pattern, but each group can be tried on its own.
    Where that is unsure, the answer is yes."""
    if LOOKS_AROUND.search(pattern):
        return True
    try:
        compiled = regex.compile(pattern)
        if compiled.fullmatch(gold, timeout=PATTERN_TIMEOUT_S) and not compiled.groups:
            return True
        groups = range(2, compiled.groups + 2) or [1]
        calls = "|".join(f"(?{group})" for group in groups)
        alone = regex.compile(f"(?:{calls})(?(DEFINE)({pattern}))", compiled.flags)
        # What a group takes is stripped before it is compared.
        paddings = (f"{left}{gold}{right}" for left in ("", " ") for right in ("", " ", "\n"))
        return any(alone.fullmatch(text, timeout=PATTERN_TIMEOUT_S) for text in paddings)
    except (regex.error, TimeoutError):
        return True


class WeightedGraders:
    def __init__(self, configs: Sequence[kinds.GraderConfig], sandboxes: SandboxPool) -> None:
        self._configs = {config.name or config.kind: config for config in configs}
        self._graders = {
            name: build_grader(config, sandboxes) for name, config in self._configs.items()
        }
        self._triaged = {name: RetryingGrader(grader) for name, grader in self._graders.items()}

    def check(self, task: Task) -> None:
        for name, grader in self._graders.items():
            with _reporting_origin(name, task):
                grader.check(task)

    async def rehearse(self, task: Task) -> None:
        # imports two of the slow graders

        for name, grader in self._graders.items():
            with _reporting_origin(name, task):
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
def _reporting_origin(name: str, task: Task) -> Iterator[None]:
    try:
        yield
    except GraderError as error:
        raise InputError(f"{task.origin}: grader `{name}`: {error}") from None


def build_grader(config: kinds.GraderConfig, sandboxes: SandboxPool) -> Grader:
    """Those that are slow to import are imported only when they are used."""
    match config:
        case kinds.MathGraderConfig():
            from orchestrator.graders.math.grader import MathGrader

            return MathGrader(config.answer)
        case kinds.ExactGraderConfig():
            return ExactGrader(config)
        case kinds.RegexGraderConfig():
            from orchestrator.graders.regex import RegexGrader

            return RegexGrader(config)
        case kinds.JsonGraderConfig():
            from orchestrator.graders.json import JsonGrader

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
            from orchestrator.graders.judge import JudgeGrader

            return JudgeGrader(
                config, partial(_filled_in, compile_template(config.rubric, "rubric"))
            )
        case _:
            raise TypeError(config.kind)


def _filled_in(rubric: RowTemplate, task: Task) -> str:
    try:
        return rubric.render(task.row)
    except Exception as error:
        reason = f"{describe_error(error)}; the row has {list_columns(task.row)}"
        raise GraderError(f"can't fill in `rubric`: {reason}") from None
