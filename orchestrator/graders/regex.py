"""The `regex` grader: a pattern must occur in the reply, or capture the gold answer."""

from unicodedata import normalize

import regex

from orchestrator.config.graders import RegexGraderConfig
from orchestrator.errors import InputError
from orchestrator.graders.base import Grader
from orchestrator.graders.gold import gold_text
from orchestrator.graders.thinking import after_thinking
from orchestrator.records import Attempt, Grade, Task

PATTERN_TIMEOUT_S = 1.0


class RegexGrader(Grader):
    """The pattern occurs or, given a gold column, its last match is the gold answer."""

    def __init__(self, config: RegexGraderConfig) -> None:
        self._answer = config.answer
        try:
            self._pattern = regex.compile(config.pattern)
        except regex.error as error:
            raise InputError(f"the pattern {config.pattern!r} is not valid: {error}") from None

    def check(self, task: Task) -> None:
        if self._answer:
            gold_text(task, self._answer)

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        # A format may be about the thinking, but an answer can't be in it.
        text = after_thinking(attempt.completion) if self._answer else attempt.completion
        gold = self._answer and gold_text(task, self._answer).strip()
        try:
            matches = list(self._pattern.finditer(text, timeout=PATTERN_TIMEOUT_S))
        except TimeoutError:
            return Grade.failed(f"the pattern took more than {PATTERN_TIMEOUT_S:g} s on this reply")
        if not matches:
            return Grade(0.0, detail="no match")
        if not gold:
            return Grade(1.0)
        groups = (group for group in matches[-1].groups() if group is not None)
        found = next(groups, matches[-1].group()).strip()
        is_gold = normalize("NFC", found) == normalize("NFC", gold)
        return Grade(float(is_gold), detail=f"read {found!r:.80}")
