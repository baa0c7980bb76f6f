"""Reads each trial's scores by step, and applies the median stopping rule to them."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from statistics import median

from orchestrator.config.sweep import EarlyStopping, Objective
from orchestrator.reporting.history import objective_curve
from orchestrator.store.run_folder import RunFolder

Curve = dict[int, float]
"""A trial's score at each step. Higher is better."""

Stamp = frozenset[tuple[int, int, int]]


def losing_step(own: Curve, others: Iterable[Curve], rule: EarlyStopping) -> int | None:
    """Returns the latest step that enough other trials have reached, if this one is below their
    median there."""
    others = list(others)
    for step in sorted((s for s in own if s >= max(1, rule.after_steps)), reverse=True):
        others_scores = [curve[step] for curve in others if step in curve]
        if len(others_scores) >= rule.min_trials:
            return step if own[step] < median(others_scores) else None
    return None


class CurveReader:
    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._known: dict[Path, tuple[Stamp, Curve]] = {}

    def read(self, folder: RunFolder) -> Curve:
        objective = self._objective
        return {s: objective.sign * v for s, v in objective_curve(folder, objective).items()}

    def poll(self, folder: RunFolder) -> Curve:
        """Like `read`, but reads the files only if the run has written results since the last
        poll."""
        stamp, known = _stamp(folder), self._known.get(folder.path)
        if known is None or known[0] != stamp:
            known = self._known[folder.path] = stamp, self.read(folder)
        return known[1]


def _stamp(folder: RunFolder) -> Stamp:
    found = []
    for file in folder.path.glob("*.jsonl"):
        with suppress(FileNotFoundError):
            found.append(file.stat())
    return frozenset((each.st_ino, each.st_size, each.st_mtime_ns) for each in found)
