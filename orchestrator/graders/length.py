"""The `length` grader: rewards replies whose length is within a range."""

from orchestrator.config.graders import LengthGraderConfig
from orchestrator.errors import GraderError
from orchestrator.graders.base import Grader
from orchestrator.records import Attempt, Grade, Task


class LengthGrader(Grader):
    """1 within the range; outside it the ratio to the nearer end, so that closer is better."""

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
                "tokens can't be counted without a model; give the row `completion_tokens`, "
                'or set `unit = "words"`'
            )
        return attempt.token_count
