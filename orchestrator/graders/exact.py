"""The `exact` grader: the reply must be the gold answer."""

from typing import TYPE_CHECKING, Literal
from unicodedata import normalize

from orchestrator.config.graders import GraderConfig
from orchestrator.config.section import Text
from orchestrator.graders.base import Grader
from orchestrator.graders.gold import (
    gold_text,
    require_empty_reply_fails,
    require_gold_passes,
)
from orchestrator.records import Attempt, Grade, Task

if TYPE_CHECKING:
    from orchestrator.sandbox.pool import SandboxPool


class ExactGraderConfig(GraderConfig):
    """Scores 1 if the reply equals the gold answer, apart from the white space around it."""

    kind: Literal["exact"]
    answer: Text = "answer"
    """The column with the gold (expected) answer."""
    ignore_case: bool = False
    """Whether to ignore the difference between upper and lower case."""

    checks_answer = True

    def check_gold(self, task: Task, column: str) -> None:
        gold_text(task, column)

    def build(self, sandboxes: "SandboxPool") -> "ExactGrader":
        return ExactGrader(self)


class ExactGrader(Grader):
    def __init__(self, config: ExactGraderConfig) -> None:
        self._config = config

    def check(self, task: Task) -> None:
        gold_text(task, self._config.answer)

    async def self_test(self, task: Task) -> None:
        column = self._config.answer
        await require_gold_passes(self, task, column, gold_text(task, column))
        await require_empty_reply_fails(self, task, column)

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        # NFC, because some systems store an accent as a separate character.
        gold = normalize("NFC", gold_text(task, self._config.answer).strip())
        reply = normalize("NFC", attempt.answer)
        if self._config.ignore_case:
            gold, reply = gold.casefold(), reply.casefold()
        return Grade(1.0) if reply == gold else Grade(0.0, detail="differs from the gold answer")
