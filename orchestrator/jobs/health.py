"""Says what is going wrong in training, and stops a run that can't recover."""

import logging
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
        self._failing_steps = 0
        self._silent_steps = 0

    def check(self, metrics: dict[str, Any], groups: Sequence[Group]) -> None:
        step, error_rate = metrics["step"], metrics["error_rate"]
        is_failing = error_rate > self._max_error_rate or error_rate == 1
        self._failing_steps = self._failing_steps + 1 if is_failing else 0
        if self._failing_steps >= self._patience:
            raise RunError(
                f"errors persist: {error_rate:.0%} of step {step}'s rollouts got no reward, and "
                f"{self._patience} steps in a row were past rollout.max_error_rate. "
                f"The commonest cause: {commonest_error(groups)}"
            )
        if error_rate:
            cause = commonest_error(groups)
            log.warning("step %d: %d rollouts got no reward: %s", step, metrics["errors"], cause)

        self._silent_steps = self._silent_steps + 1 if metrics["no_signal_rate"] == 1 else 0
        if self._silent_steps and self._silent_steps % self._patience == 0:
            log.warning(
                "no signal for %d steps: within each group all rewards were equal, so they teach "
                "nothing. The tasks may be too hard or too easy, or the replies cut short.",
                self._silent_steps,
            )
        if (gap := metrics["logprob_gap_max"] or 0) > ALARMING_LOGPROB_GAP:
            log.warning("step %d: sampler and trainer disagree on a logprob by %.2f", step, gap)
