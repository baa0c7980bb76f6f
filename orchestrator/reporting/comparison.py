"""Compares settings, each run with one seed or several, and says which can be told apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from orchestrator.config.evaluation import MAX_ERROR_RATE
from orchestrator.config.keys import join_key, leaves
from orchestrator.config.run import Config
from orchestrator.config.sweep import Objective
from orchestrator.planning.yardsticks import tasks_and_graders
from orchestrator.reporting.objective import Reading, readings
from orchestrator.reporting.over_seeds import (
    difference_over_seeds,
    mean_over_seeds,
    shared_tasks,
)
from orchestrator.store.run_folder import RunFolder

UNCLEAR = "not distinguishable"
LABELS = ("name", "seed", "tags", "tracking")
"""The parts of a config that make no other setting."""


@dataclass(frozen=True)
class Contender:
    """One run."""

    name: str
    folder: RunFolder
    objective: Objective

    @cached_property
    def readings(self) -> dict[int, Reading]:
        return readings(self.folder, self.objective)

    @cached_property
    def is_finished(self) -> bool:
        return self.folder.has_succeeded()

    @property
    def last(self) -> Reading:
        return self.readings[max(self.readings)]

    @cached_property
    def document(self) -> dict[str, Any]:
        return self.folder.settings()

    @cached_property
    def settings(self) -> dict[str, Any]:
        """A file goes by its path, and also by its hash, since it may have been edited."""
        hashes, found = self.folder.run()["data_hashes"], {}
        for parts, value in leaves(self.document):
            file = isinstance(value, str) and (
                hashes.get(value) or hashes.get(value.rpartition(":")[0])
            )
            name = f"{value.rpartition('/')[2]} (SHA-256 {file[:8]})" if file else value
            if parts[0] not in LABELS:
                found[join_key(parts)] = name
        return found

    @cached_property
    def yardstick(self) -> tuple[object, object]:
        """What decides the tasks of the set, and what decides their rewards."""
        config = Config.model_validate(self.document)
        return tasks_and_graders(config, self.last.set, self.folder.run()["data_hashes"])


@dataclass(frozen=True)
class Setting:
    name: str
    runs: list[Contender]
    """Each has a reading."""
    lost_seeds: int = 0

    @cached_property
    def flaws(self) -> list[str]:
        """Why its score can't be taken at face value."""
        errors = max(run.last.error_rate for run in self.runs)
        changes = (resume["changes"] for run in self.runs for resume in run.folder.run()["resumes"])
        is_trial = "sweep" in self.runs[0].folder.run()
        flaws = {
            f"lost {self.lost_seeds} of {self.lost_seeds + len(self.runs)} seeds": self.lost_seeds,
            "not finished": not all(run.is_finished for run in self.runs),
            f"{errors:.0%} of its rollouts got no reward": errors > MAX_ERROR_RATE,
            "changed by a resume, so not what its name says": is_trial and any(changes),
        }
        return [flaw for flaw, applies in flaws.items() if applies]

    @cached_property
    def estimate(self) -> tuple[float, tuple[float, float] | None]:
        return mean_over_seeds([run.last for run in self.runs])


def compare(
    settings: Sequence[Setting], sign: int, is_ranking: bool = False
) -> list[dict[str, Any]]:
    """Each against the first, which in a ranking was picked for its score."""
    rivals = len(settings) if is_ranking else 2
    return [
        {
            "name": setting.name,
            "trials": [run.name for run in setting.runs],
            "seeds": [run.document["seed"] for run in setting.runs],
            "values": [run.last.value for run in setting.runs],
            "mean": setting.estimate[0],
            "ci95": setting.estimate[1],
            "tasks": len(shared_tasks([run.last for run in setting.runs])) or None,
            "step": min(max(run.readings) for run in setting.runs),
            "flaws": setting.flaws,
            "difference": None
            if setting is settings[0]
            else _difference(settings[0], setting, sign, rivals),
        }
        for setting in settings
    ]


def _difference(baseline: Setting, other: Setting, sign: int, rivals: int) -> dict[str, Any]:
    (tasks, graders), (other_tasks, other_graders) = (
        baseline.runs[0].yardstick,
        other.runs[0].yardstick,
    )
    first, second = ([run.last for run in each.runs] for each in (baseline, other))
    is_paired = tasks == other_tasks and bool(shared_tasks([*first, *second]))
    delta, ci95 = difference_over_seeds(first, second, is_paired, rivals)
    low, high = sorted(sign * end for end in ci95 or (0, 0))
    caveats = {
        "on other tasks": tasks != other_tasks,
        "under other graders": graders != other_graders,
        "one seed each, so luck in training is not allowed for": len(first) + len(second) == 2,
    }
    return {
        "against": baseline.name,
        "delta": delta,
        "ci95": ci95,
        "paired": is_paired,
        "verdict": "better" if low > 0 else "worse" if high < 0 else UNCLEAR,
        "caveats": [caveat for caveat, applies in caveats.items() if applies],
    }


def differing_settings(runs: Sequence[Contender]) -> list[dict[str, Any]]:
    """For each run, its value of every key on which they don't all agree."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    differing = [k for k in keys if any(r.settings.get(k) != runs[0].settings.get(k) for r in runs)]
    return [{key: run.settings.get(key) for key in differing} for run in runs]
