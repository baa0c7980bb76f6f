"""Reads a task's gold answer from its row, and tests a grader on it."""

import json
from collections.abc import Sequence
from typing import Any

from orchestrator.config.graders import GraderConfig
from orchestrator.data.rows import ABSENT, SpelledFloat, column_value, list_columns
from orchestrator.errors import GraderError
from orchestrator.graders.base import Grader
from orchestrator.images.nested import holds_image
from orchestrator.records import Attempt, Task
from orchestrator.wording import clipped

VERL_GOLD = "reward_model.ground_truth"
USUAL_GOLD_COLUMNS = ("answer", VERL_GOLD, "ground_truth", "gold", "solution", "canonical_solution")
MAX_SHOWN_CHARACTERS = 500


def gold_value(task: Task, column: str) -> Any:
    """The value in `column`, where `a.b` reaches into a nested object."""
    value = column_value(task.row, column := _gold_column(task, column))
    if value is ABSENT:
        raise GraderError(f"no column `{column}`; the row has {list_columns(task.row)}")
    if holds_image(value):
        raise GraderError(f"`{column}` holds an image; name the column with the gold answer")
    if value is None or (isinstance(value, str) and not value.strip()):
        raise GraderError(f"the gold answer in `{column}` is empty; fill it in, or remove the row")
    return value


def _gold_column(task: Task, column: str) -> str:
    """A row in verl's layout has no `answer`, and keeps its gold in another place."""
    is_missing = column == "answer" and column_value(task.row, column) is ABSENT
    return VERL_GOLD if is_missing and column_value(task.row, VERL_GOLD) is not ABSENT else column


def gold_text(task: Task, column: str) -> str:
    value = gold_value(task, column)
    if isinstance(value, dict | list):
        raise GraderError(
            f"the gold answer in `{column}` must be text or a number; name a column that is, "
            "or use the `json` grader"
        )
    return str(value) if isinstance(value, str | SpelledFloat) else json.dumps(value)


def gold_text_or_list(task: Task, column: str) -> str | list[Any]:
    value = gold_value(task, column)
    return value if isinstance(value, list) else gold_text(task, column)


def first_present_column(task: Task, columns: Sequence[str]) -> str:
    """The first of these columns that the row has. If it has none, the first, for the error."""
    for each in columns:
        if column_value(task.row, each) is not ABSENT:
            return each
    return columns[0]


def gold_columns(graders: Sequence[GraderConfig]) -> list[str]:
    return [name for grader in graders for names in grader.columns.values() for name in names]


def shown_golds(task: Task, graders: Sequence[GraderConfig]) -> dict[str, str]:
    """The gold answers by column. If no grader names one, the first of the usual names is taken."""
    named = [name for each in graders for name in each.columns.get("answer", ())]
    golds = {}
    for column in (_gold_column(task, name) for name in named or USUAL_GOLD_COLUMNS):
        value = column_value(task.row, column)
        if value is not ABSENT and value is not None and not holds_image(value):
            is_text = isinstance(value, str | SpelledFloat)
            text = str(value) if is_text else json.dumps(value, ensure_ascii=False, default=str)
            golds[column] = clipped(text, MAX_SHOWN_CHARACTERS)
            if not named:
                break
    return golds


def describe_gold(task: Task, column: str) -> str:
    return f"the gold answer {gold_value(task, column)!r:.80} in `{_gold_column(task, column)}`"


async def require_gold_passes(grader: Grader, task: Task, column: str, reply: str) -> None:
    """`reply` states the gold answer as a model would."""
    grade = await grader.grade(task, Attempt(reply))
    if grade.reward != 1:
        gold = describe_gold(task, column)
        raise GraderError(f"{gold} does not earn full reward ({grade.detail}); correct it")


async def require_empty_reply_fails(grader: Grader, task: Task, column: str) -> None:
    if (await grader.grade(task, Attempt(""))).reward:
        gold = describe_gold(task, column)
        raise GraderError(f"an empty reply earns a reward against {gold}; correct the row")
