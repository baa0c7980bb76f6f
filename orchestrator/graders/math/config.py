"""The keys of the `math` grader. The rules are slow to import, so they are imported on use."""

from typing import TYPE_CHECKING, Literal

from orchestrator.config.graders import GraderConfig
from orchestrator.config.section import Text
from orchestrator.errors import GraderError
from orchestrator.graders.base import Grader
from orchestrator.graders.gold import (
    gold_text_or_list,
)
from orchestrator.records import Task

if TYPE_CHECKING:
    from orchestrator.sandbox.pool import SandboxPool


class MathGraderConfig(GraderConfig):
    """Scores 1 if the reply's final answer has the same value as the gold answer."""

    kind: Literal["math"]
    answer: Text = "answer"
    """The column with the gold (expected) answer."""

    checks_answer = True
    tells_unreadable = True

    def check_gold(self, task: Task, column: str) -> None:
        """Extracts the answer. Whether its LaTeX parses is left to preflight."""
        gold = gold_text_or_list(task, column)
        if isinstance(gold, str) and gold.isdecimal() and len(gold) < 20:
            return
        from orchestrator.graders.math.extraction import NoAnswerError, gold_answers

        try:
            gold_answers(gold)
        except NoAnswerError as reason:
            raise GraderError(
                f"the gold answer {gold!r:.60} in `{column}` cannot be read: {reason}"
            ) from None

    def build(self, sandboxes: "SandboxPool") -> Grader:
        from orchestrator.graders.math.grader import MathGrader

        return MathGrader(self.answer)
