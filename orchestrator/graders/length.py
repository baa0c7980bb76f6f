"""The `length` grader: rewards replies whose length is within a range."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeInt, PositiveInt

from orchestrator.config.checks import CheckContext
from orchestrator.config.graders import GraderConfig
from orchestrator.config.issues import Issue
from orchestrator.errors import GraderError
from orchestrator.graders.base import Grader
from orchestrator.records import Attempt, Grade, Task

if TYPE_CHECKING:
    from orchestrator.sandbox.pool import SandboxPool


class LengthGraderConfig(GraderConfig):
    """Scores 1 if the reply's length is in range, and otherwise its ratio to the nearer limit."""

    kind: Literal["length"]
    unit: Literal["tokens", "words", "characters"] = "tokens"
    """The unit of `min` and `max`."""
    min: NonNegativeInt = 0
    """The shortest reply that scores 1."""
    max: PositiveInt | None = None
    """The longest reply that scores 1."""

    checks_answer = False

    def check(self, context: CheckContext) -> Iterator[Issue]:
        if self.max is None and not self.min:
            yield context.error(".max", "any length would pass; set `min`, `max` or both", ".min")
        if self.max is not None and self.min > self.max:
            message = f"`min` ({self.min}) is above `max` ({self.max}); swap them"
            yield context.error(".min", message, ".max")

    def build(self, sandboxes: "SandboxPool") -> "LengthGrader":
        return LengthGrader(self)


class LengthGrader(Grader):
    def __init__(self, config: LengthGraderConfig) -> None:
        self._config = config

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        config, length = self._config, self._measure(attempt)
        reward = 1.0
        if length < config.min:
            reward = length / config.min
        elif config.max is not None and length > config.max:
            reward = config.max / length
        return Grade(reward, detail=f"{length} {config.unit}")

    def _measure(self, attempt: Attempt) -> int:
        if self._config.unit == "characters":
            return len(attempt.completion)
        if self._config.unit == "words":
            return len(attempt.completion.split())
        if attempt.token_count is None:
            raise GraderError(
                "tokens cannot be counted without a model; give the row `completion_tokens`, "
                'or set `unit = "words"`'
            )
        return attempt.token_count
