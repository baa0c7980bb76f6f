"""Guesses where a row keeps its gold, since a user's own reward function does not say."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from orchestrator.config.graders import GraderConfig
from orchestrator.data.rows import ABSENT, SpelledFloat, column_value
from orchestrator.errors import GraderError
from orchestrator.graders.code.base import CodeProblem, FunctionGraderConfig
from orchestrator.graders.gold import VERL_GOLD
from orchestrator.images.nested import holds_image
from orchestrator.records import Task

GOLD_NAME = re.compile(r"(?i)answer|gold|label|truth|solution|expected|correct")
PROMPT_NAME = re.compile(r"(?i)prompt|messages|question|problem|system|seed|id|index|data_source")
FINAL_ANSWER = re.compile(r"(?s).*(?:####\s*([^\n]+)|\\boxed\{((?:[^{}]|\{[^{}]*\})+)\})")
MAX_GOLD_CHARACTERS = 20_000


@dataclass(frozen=True, eq=False)
class Gold:
    """One way to read a right answer from a row."""

    column: str
    is_part: bool = False
    """Whether only a part is used: a worked solution's final answer, or a list's first item."""
    code_grader: FunctionGraderConfig | None = None

    @property
    def is_named_so(self) -> bool:
        """Whether the column's name alone shows that it holds the answer."""
        return bool(GOLD_NAME.search(self.column))

    def of(self, task: Task) -> str | None:
        if self.code_grader:
            with suppress(GraderError):
                return CodeProblem.of(task, self.code_grader).solution
            return None
        value = column_value(task.row, self.column)
        if self.is_part and isinstance(value, list | dict):
            while value and isinstance(value, list | dict):
                value = next(iter(value.values() if isinstance(value, dict) else value))
            return _as_text(value)
        text = _as_text(value)
        if not text or len(text) > MAX_GOLD_CHARACTERS:
            return None
        if self.is_part:
            return (found[1] or found[2]).strip() if (found := FINAL_ANSWER.match(text)) else None
        return text

    def counts(self, tasks: Sequence[Task]) -> Counter[str]:
        return Counter(filter(None, map(self.of, tasks)))


def possible_golds(graders: Sequence[GraderConfig], task: Task) -> list[Gold]:
    """The likeliest come first: what a grader names, then what is named like an answer."""
    code = [Gold("solution", code_grader=g) for g in graders if isinstance(g, FunctionGraderConfig)]
    named = [name for each in graders for name in each.columns.get("answer", ())]
    others = [name for name in task.row if not PROMPT_NAME.fullmatch(name)]
    others.sort(key=lambda name: not GOLD_NAME.search(name))
    columns = dict.fromkeys([*named, VERL_GOLD, *others])

    def readings() -> Iterator[Gold]:
        yield from code
        for column in columns:
            yield from (Gold(column, is_part=True), Gold(column))

    return [each for each in readings() if each.of(task)]


def _as_text(value: Any) -> str | None:
    if value is ABSENT or value is None or holds_image(value):
        return None
    if isinstance(value, str | SpelledFloat):
        return str(value).strip("\n")
    return json.dumps(value, ensure_ascii=False, default=str)
