"""Tries a grader on a task's own gold answer, and on no answer at all."""

import json
from contextlib import suppress

import regex

from orchestrator.config import graders as kinds
from orchestrator.errors import GraderError
from orchestrator.grading.gold import gold_text, gold_value
from orchestrator.grading.math.reference import reference_answers
from orchestrator.grading.protocol import Grader
from orchestrator.grading.regex import DEADLINE_S
from orchestrator.records import Attempt, Task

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
        return rf"\boxed{{{', '.join(reference_answers(gold_value(task, column)))}}}"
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
        if compiled.fullmatch(gold, timeout=DEADLINE_S) and not compiled.groups:
            return True
        groups = range(2, compiled.groups + 2) or [1]
        calls = "|".join(f"(?{group})" for group in groups)
        alone = regex.compile(f"(?:{calls})(?(DEFINE)({pattern}))", compiled.flags)
        # What a group takes is stripped before it is compared.
        paddings = (f"{left}{gold}{right}" for left in ("", " ") for right in ("", " ", "\n"))
        return any(alone.fullmatch(text, timeout=DEADLINE_S) for text in paddings)
    except (regex.error, TimeoutError):
        return True
