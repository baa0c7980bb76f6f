"""Detects that a set's reward has fallen clearly below the best that it had in the run.

The best of several noisy scores is too high, and a run is looked at again after each evaluation.
Any two of its evaluations could thus become the best and the latest, so the interval is corrected
for all those pairs. `tests/benchmarks/collapse_rates.py` measures the false alarms.
"""

import math
from itertools import chain
from typing import Any

from orchestrator.reporting.evaluations import (
    LOOKS,
    Evaluation,
    History,
    aligned_task_scores,
    difference_over_seeds,
)

Collapse = dict[str, Any]


def best_first(history: History) -> list[Evaluation]:
    """Ranks the evaluations that have a score, and of equal ones puts the later first. Unscored
    rollouts count as the lowest score."""
    if any(each["errors"] or each.get("failed") or each.get("overlap") for each in history):
        found = aligned_task_scores(history)
        means = [scores.at_bound(-1).value if scores.by_task else None for scores in found]
    else:  # this gives the same means, fast enough for every step of a long live run
        rewards = (list(chain.from_iterable(each["rewards"].values())) for each in history)
        means = [math.fsum(own) / len(own) if own else None for own in rewards]
    keys = [(mean, number) for number, mean in enumerate(means) if mean is not None]
    return [history[number] for _, number in sorted(keys, reverse=True)]


def find_collapse(history: History) -> Collapse | None:
    """Compares the last of a set's evaluations with the best. If the run has only a first and a
    last, a fall is simply its verdict."""
    if len(history) < 2 or LOOKS not in (last := history[-1]) or last[LOOKS] < 3:
        return None
    if any(each.get("seats_compete") or each.get("only_relative") for each in history):
        return None  # its reward does not say how good the model is
    best = next(iter(best_first(history)), last)
    return None if best is last else clear_fall(best, last)


def clear_fall(best: Evaluation, later: Evaluation) -> Collapse | None:
    """An outage is no fall, since the interval allows for the worst case of what went unscored."""
    early, late = aligned_task_scores([best, later])
    delta, ci95 = difference_over_seeds([early], [late], comparisons=math.comb(later[LOOKS], 2))
    if not (late.is_held_out and ci95 and ci95[1] < 0) or math.isnan(delta):
        return None
    return {
        "set": best["set"],
        "best_step": best["step"],
        "step": later["step"],
        "before": early.value,
        "after": late.value,
        "delta": delta,
        "ci95": ci95,
        "evaluations": later[LOOKS],
    }
