"""Trials' merits by step, as their run folders have them."""

from contextlib import suppress
from pathlib import Path

from orchestrator.config.sweep import Objective
from orchestrator.reporting.objective import objective_curve
from orchestrator.store.run_folder import RunFolder
from orchestrator.sweeps.stopping import Curve

Stamp = frozenset[tuple[int, int, int]]


class CurveReader:
    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._known: dict[Path, tuple[Stamp, Curve]] = {}

    def read(self, folder: RunFolder) -> Curve:
        objective = self._objective
        return {s: objective.sign * v for s, v in objective_curve(folder, objective).items()}

    def poll(self, folder: RunFolder) -> Curve:
        """Reads only if the run has written results since the last poll."""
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
