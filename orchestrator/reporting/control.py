"""Compares a sweep's setting with its control, the same runs with their rewards shuffled."""

import math
from collections.abc import Callable
from typing import Any

from orchestrator.reporting.comparison import (
    ONE_SEED,
    Setting,
    on_shared_tasks,
    setting_row,
)
from orchestrator.reporting.evaluations import difference_over_seeds
from orchestrator.reporting.verdict import Change


def compare_with_control(real: Setting, control: Setting, comparisons: int) -> dict[str, Any]:
    """Returns the control's row, whose `difference` is the setting's score minus the control's.
    The interval allows for `comparisons`, since a winner was picked for its score."""
    control, real = on_shared_tasks([control, real])
    delta, ci95 = math.nan, None
    if not real.mismatch:
        sides = control.task_scores, real.task_scores
        delta, ci95 = difference_over_seeds(*sides, comparisons=comparisons)
    low, high = sorted(real.runs[0].objective.sign * end for end in ci95 or (0, 0))
    is_single = len(real.runs) + len(control.runs) == 2
    difference = {
        "delta": None if math.isnan(delta) else delta,
        "ci95": ci95,
        "verdict": "better" if low > 0 else "worse" if high < 0 else "unclear",
        "caveats": [real.mismatch] if real.mismatch else [ONE_SEED] * is_single,
    }
    stages = control.runs[0].stages.values()
    return setting_row(control) | {
        "difference": difference,
        "gain": _gain(control),
        "real_gain": _gain(real),
        "unshuffled_stages": [each.name for each in stages if each.metrics and not each.is_control],
    }


def _gain(setting: Setting) -> dict[str, Any]:
    """The change in the objective from before training."""

    def scores(pick: Callable[..., int]) -> list[Any]:
        return [run.scores_by_step[pick(run.scores_by_step)] for run in setting.runs]

    change = Change(None, None, scores(min), scores(max), setting.runs[0].objective.sign)
    delta, ci95 = change.estimate
    is_clear = change.is_clear(1) and change.direction() > 0
    return {"delta": None if math.isnan(delta) else delta, "ci95": ci95, "is_clear": is_clear}
