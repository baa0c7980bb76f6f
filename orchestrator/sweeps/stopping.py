"""The median rule for stopping a trial that is losing."""

from collections.abc import Iterable
from statistics import median

from orchestrator.config.sweep import EarlyStopping

Curve = dict[int, float]
"""Merit by step; higher is better."""


def losing_step(own: Curve, others: Iterable[Curve], rule: EarlyStopping) -> int | None:
    """Its latest step that enough others have reached, if it was behind them there."""
    others = list(others)
    for step in sorted((s for s in own if s >= max(1, rule.after_steps)), reverse=True):
        rivals = [curve[step] for curve in others if step in curve]
        if len(rivals) >= rule.min_trials:
            return step if own[step] < median(rivals) else None
    return None
