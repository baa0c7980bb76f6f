"""The `regex` grader: a pattern must occur in the reply, or capture the gold answer."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal
from unicodedata import normalize

from orchestrator.config.checks import CheckContext
from orchestrator.config.graders import GraderConfig
from orchestrator.config.issues import Issue
from orchestrator.config.section import Text
from orchestrator.errors import GraderError, InputError
from orchestrator.graders.base import Grader
from orchestrator.graders.gold import (
    describe_gold,
    gold_text,
    require_empty_reply_fails,
)
from orchestrator.records import Attempt, Grade, Task
from orchestrator.thinking import after_thinking

if TYPE_CHECKING:
    from orchestrator.sandbox.pool import SandboxPool


PATTERN_TIMEOUT_S = 1.0

# With lookaround or a backreference, whether a group matches depends on the text around it.
DEPENDS_ON_CONTEXT = re.compile(r"\(\?<?[=!]|\(\?P=|\(\?\(|\\[1-9gkKBG]")
# Where `regex` may find syntax that `re` takes for text, or where `re` would warn of that.
EXTENDED_SYNTAX = re.compile(r"\{|\([?*]|\[\^?\]|\[[^\]]*[\\[]|--|&&|~~|\|\|")


class RegexGraderConfig(GraderConfig):
    """Scores 1 if the pattern occurs or, with `answer`, if its last match is the gold answer."""

    kind: Literal["regex"]
    pattern: Text
    """A regular expression. If it has groups, the first that matched is the answer."""
    answer: Text | None = None
    """A column that the last match must equal. Default: any match earns the reward."""

    tells_unreadable = True

    def check(self, context: CheckContext) -> Iterator[Issue]:
        if _is_plain_and_valid(self.pattern):
            return
        try:
            RegexGrader(self)
        except InputError as error:
            yield context.error(".pattern", str(error))

    def check_gold(self, task: Task, column: str) -> None:
        gold_text(task, column)

    def build(self, sandboxes: "SandboxPool") -> "RegexGrader":
        return RegexGrader(self)


class RegexGrader(Grader):
    def __init__(self, config: RegexGraderConfig) -> None:
        import regex

        self._answer = config.answer
        try:
            self._pattern = regex.compile(config.pattern)
        except regex.error as error:
            raise InputError(f"the pattern {config.pattern!r} is not valid: {error}") from None

    def check(self, task: Task) -> None:
        if self._answer:
            gold_text(task, self._answer)

    async def self_test(self, task: Task) -> None:
        if not (column := self._answer):
            return
        if not _can_capture(self._pattern.pattern, gold_text(task, column).strip()):
            raise GraderError(
                f"the pattern can never capture {describe_gold(task, column)}; "
                "correct the pattern or the row"
            )
        await require_empty_reply_fails(self, task, column)

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        # A format pattern may cover the thinking, but an answer inside the thinking does not count.
        text = after_thinking(attempt.completion) if self._answer else attempt.completion
        gold = self._answer and gold_text(task, self._answer).strip()
        try:
            matches = list(self._pattern.finditer(text, timeout=PATTERN_TIMEOUT_S))
        except TimeoutError:
            return Grade.failed(f"the pattern took more than {PATTERN_TIMEOUT_S:g} s on this reply")
        if not matches:
            return Grade.unreadable("no match")
        if not gold:
            return Grade(1.0)
        groups = (group for group in matches[-1].groups() if group is not None)
        found = next(groups, matches[-1].group()).strip()
        is_gold = normalize("NFC", found) == normalize("NFC", gold)
        return Grade(float(is_gold), detail=f"read {found!r:.80}")


def _is_plain_and_valid(pattern: str) -> bool:
    """It spares most validations the import of `regex`."""
    try:
        return not EXTENDED_SYNTAX.search(pattern) and bool(re.compile(pattern))
    except (re.error, RecursionError):
        return False


def _can_capture(pattern: str, gold: str) -> bool:
    """Whether any group of the pattern, tried on its own, matches the gold. True if unsure."""
    import regex

    if DEPENDS_ON_CONTEXT.search(pattern):
        return True
    try:
        compiled = regex.compile(pattern)
        if compiled.fullmatch(gold, timeout=PATTERN_TIMEOUT_S) and not compiled.groups:
            return True
        groups = range(2, compiled.groups + 2) or [1]
        calls = "|".join(f"(?{group})" for group in groups)
        alone = regex.compile(f"(?:{calls})(?(DEFINE)({pattern}))", compiled.flags)
        # What a group captures is stripped before it is compared.
        paddings = (f"{left}{gold}{right}" for left in ("", " ") for right in ("", " ", "\n"))
        return any(alone.fullmatch(text, timeout=PATTERN_TIMEOUT_S) for text in paddings)
    except (regex.error, TimeoutError):
        return True
