"""Stops a run that can't recover."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from orchestrator.errors import RunError
from orchestrator.records import Group
from orchestrator.reporting.metrics import commonest_error

PATIENCE_STEPS = 3

Metrics = dict[str, Any]


def is_wasted(metrics: Metrics) -> bool:
    return metrics["error_rate"] == 1 or metrics["grad_norm"] is None


class Health:
    def __init__(self, max_error_rate: float, steps: int, history: Iterable[Metrics]) -> None:
        self._max_error_rate = max_error_rate
        self._patience = min(PATIENCE_STEPS, steps)
        self._streaks: Counter[str] = Counter()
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
        if "not finite" in symptoms:
            raise RunError(f"the gradient was not finite for {self._patience} steps in a row")

    def _persisting(self, metrics: Metrics) -> set[str]:
        """The symptoms that have now lasted another `patience` steps."""
        error_rate = metrics["error_rate"] or 0
        present = {
            "errors": error_rate > self._max_error_rate or error_rate == 1,
            "not finite": metrics["grad_norm"] is None,
        }
        self._streaks = Counter(
            {name: self._streaks[name] + 1 for name in present if present[name]}
        )
        return {name for name, steps in self._streaks.items() if steps % self._patience == 0}
