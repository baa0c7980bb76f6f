"""Stops a run that can't recover."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from orchestrator.config.rollout import RolloutConfig
from orchestrator.errors import RunError
from orchestrator.records import Group
from orchestrator.reporting.metrics import commonest_error, commonest_failure
from orchestrator.wording import counted

PATIENCE_STEPS = 3
GROSS_MEAN_GAP = 0.2
"""At temperature 1. Rounding to bfloat16 gives a few hundredths."""

Metrics = dict[str, Any]


def is_wasted(metrics: Metrics) -> bool:
    return metrics["error_rate"] == 1 or metrics["grad_norm"] is None


def _fresh_gap(metrics: Metrics) -> float:
    """Stale rollouts differ from the trainer by their age alone, so they prove nothing."""
    return metrics.get("fresh_logprob_gap" if metrics["staleness_max"] else "logprob_gap_mean") or 0


class Health:
    def __init__(self, rollout: RolloutConfig, steps: int, history: Iterable[Metrics]) -> None:
        self._max_error_rate = rollout.max_error_rate
        self._max_gap = GROSS_MEAN_GAP / min(rollout.temperature, 1)  # it magnifies rounding
        self._patience = min(PATIENCE_STEPS, steps)
        self._streaks: Counter[str] = Counter()
        self._has_scored = False
        for metrics in history:
            self._persisting(metrics)

    def check(self, metrics: Metrics, groups: Sequence[Group] = ()) -> None:
        step, error_rate, symptoms = (
            metrics["step"],
            metrics["error_rate"],
            self._persisting(metrics),
        )
        if "errors" in symptoms:
            raise RunError(
                f"errors persist: {error_rate:.0%} of step {step}'s rollouts got no reward, and "
                f"{self._patience} steps in a row were past rollout.max_error_rate. "
                f"The commonest cause: {commonest_error(groups)}"
            )
        if "failures" in symptoms:
            raise RunError(
                f"every reply of the first {counted(step, 'step')} has failed, so there is nothing "
                f"to learn from. The commonest cause: {commonest_failure(groups)}"
            )
        if "not finite" in symptoms:
            raise RunError(f"the gradient was not finite for {self._patience} steps in a row")
        if "apart" in symptoms:
            raise RunError(
                "the sampler does not compute the trainer's model: their logprobs of fresh "
                f"rollouts were over {self._max_gap:g} a token apart for {self._patience} steps "
                f"in a row ({_fresh_gap(metrics):.2f} in step {step}). The sampler may "
                "have taken only part of an update, or be quantized. Try topology.engine = "
                '"builtin", or model.dtype = "float32" to rule out rounding'
            )

    def _persisting(self, metrics: Metrics) -> set[str]:
        """The symptoms that have now lasted another `patience` steps."""
        error_rate = metrics["error_rate"] or 0
        failures = metrics.get("failures", 0)
        self._has_scored |= failures + metrics.get("errors", 0) < metrics.get("rollouts", 0)
        present = {
            "failures": failures and not self._has_scored,
            "errors": error_rate > self._max_error_rate or error_rate == 1,
            "not finite": metrics["grad_norm"] is None,
            "apart": _fresh_gap(metrics) > self._max_gap,
        }
        self._streaks = Counter(
            {name: self._streaks[name] + 1 for name in present if present[name]}
        )
        return {name for name, steps in self._streaks.items() if steps % self._patience == 0}
