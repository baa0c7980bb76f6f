"""The `exact` grader: the reply must be the gold answer."""

from unicodedata import normalize

from orchestrator.config.graders import ExactGraderConfig
from orchestrator.graders.base import Grader
from orchestrator.graders.gold import gold_text
from orchestrator.graders.thinking import after_thinking
from orchestrator.records import Attempt, Grade, Task


class ExactGrader(Grader):
    """The reply is the gold answer, apart from the white space around it."""

    def __init__(self, config: ExactGraderConfig) -> None:
        self._config = config

    def check(self, task: Task) -> None:
        gold_text(task, self._config.answer)

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        # Some systems save an accent apart from its letter.
        gold = normalize("NFC", gold_text(task, self._config.answer).strip())
        reply = normalize("NFC", after_thinking(attempt.completion).strip())
        if self._config.ignore_case:
            gold, reply = gold.casefold(), reply.casefold()
        return Grade(1.0) if reply == gold else Grade(0.0, detail="differs from the gold answer")
