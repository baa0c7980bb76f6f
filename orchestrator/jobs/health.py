"""Says what is going wrong in training, and stops a run that can't recover."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from orchestrator.config.run import Config
from orchestrator.errors import RunError
from orchestrator.records import Group
from orchestrator.reporting.metrics import commonest_error

log = logging.getLogger(__name__)

PATIENCE_STEPS = 3
# Well above bfloat16's rounding, which can reach a few tenths on an unlikely token.
ALARMING_LOGPROB_GAP = 1.0


class Health:
    def __init__(self, config: Config) -> None:
        self._max_error_rate = config.rollout.max_error_rate
        self._patience = min(PATIENCE_STEPS, config.training.steps)
        self._streaks: Counter[str] = Counter()

    def check(self, metrics: dict[str, Any], groups: Sequence[Group]) -> None:
        step, error_rate = metrics["step"], metrics["error_rate"]
        if self._persists("errors", error_rate > self._max_error_rate or error_rate == 1):
            raise RunError(
                f"errors persist: {error_rate:.0%} of step {step}'s rollouts got no reward, and "
                f"{self._patience} steps in a row were past rollout.max_error_rate. "
                f"The commonest cause: {commonest_error(groups)}"
            )
        if self._persists("not finite", metrics["grad_norm"] is None):
            raise RunError(f"the gradient was not finite for {self._patience} steps in a row")
        if error_rate:
            cause = commonest_error(groups)
            log.warning("step %d: %d rollouts got no reward: %s", step, metrics["errors"], cause)
        if self._persists("no signal", metrics["no_signal_rate"] == 1):
            log.warning(
                "no signal for %d steps: within each group all rewards were equal, so they teach "
                "nothing. The tasks may be too hard or too easy, or the replies cut short.",
                self._streaks["no signal"],
            )
        if (gap := metrics["logprob_gap_max"] or 0) > ALARMING_LOGPROB_GAP:
            log.warning("step %d: sampler and trainer disagree on a logprob by %.2f", step, gap)

    def _persists(self, symptom: str, is_present: bool) -> bool:
        """True each time that it has lasted another `patience` steps."""
        self._streaks[symptom] = self._streaks[symptom] + 1 if is_present else 0
        return is_present and self._streaks[symptom] % self._patience == 0
