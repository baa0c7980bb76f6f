"""`rlrun compare`: any runs against the first."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestrator.config.sweep import METRICS, Objective
from orchestrator.errors import InputError, did_you_mean
from orchestrator.reporting.comparison import (
    Contender,
    Setting,
    compare,
    differing_settings,
    measured_together,
)
from orchestrator.reporting.objective import objective_history
from orchestrator.reporting.readings import grader_names
from orchestrator.reporting.scores import read_evaluations
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.sweep_folder import SweepFolder


def compare_runs(
    paths: Sequence[Path], objective: Objective
) -> tuple[dict[str, Any], list[Setting]]:
    """Runs that differ only in their seed count as one setting, unless all do."""
    folders = list({os.path.realpath(each.path): each for each in _folders(paths)}.values())
    if len(folders) < 2:
        raise InputError("there is only one run; name another to compare it with, or a sweep")
    counts_any_set = objective.metric == "mean_reward" and not objective.set
    evaluations = read_evaluations(folders[0])
    if objective.metric != "validation_loss" and not objective.set and evaluations:
        objective = objective.model_copy(update={"set": evaluations[0]["set"]})
    objective = objective.directed(e["weights"] for e in evaluations if e["set"] == objective.set)
    counts = Counter(folder.path.name for folder in folders)
    runs = [
        Contender(
            f.path.name if counts[f.path.name] == 1 else os.path.relpath(f.path), f, objective
        )
        for f in folders
    ]
    for run in runs:
        _require_reading(run)
    lost = _lost_seeds(paths)
    settings = measured_together(
        [Setting(_name(group), group, lost[group[0].folder.path]) for group in _group(runs)]
    )
    rows = compare(settings, counts_any_set=counts_any_set)
    for row, own in zip(rows, differing_settings([each.runs[0] for each in settings]), strict=True):
        row["overrides"] = own
    return {"name": "comparison", "objective": described(objective), "settings": rows}, settings


def described(objective: Objective, set_name: str | None = None) -> dict[str, Any]:
    direction = "maximize" if objective.sign > 0 else "minimize"
    return {"set": objective.set or set_name, "metric": objective.metric, "direction": direction}


def _folders(paths: Sequence[Path]) -> Iterator[RunFolder]:
    for path in paths:
        if sweep := SweepFolder.find(path):
            trials = (sweep.trial(trial["name"]) for trial in sweep.record()["trials"])
            yield from (each for each in trials if each.has_succeeded())
        else:
            yield RunFolder.open(path)


def _lost_seeds(paths: Sequence[Path]) -> Counter[Path]:
    """For each trial of a sweep, how many of its setting's did not finish."""
    lost: Counter[Path] = Counter()
    for sweep in filter(None, map(SweepFolder.find, paths)):
        trials = [(each["setting"], sweep.trial(each["name"])) for each in sweep.record()["trials"]]
        counts = Counter(name for name, folder in trials if not folder.has_succeeded())
        lost.update({folder.path: counts[name] for name, folder in trials})
    return lost


def _require_reading(run: Contender) -> None:
    if not run.readings:
        raise InputError(f"{run.folder.path} {why_no_reading(run)}")


def why_no_reading(run: Contender) -> str:
    name, metric = run.objective.set, run.objective.metric
    if name and name not in run.histories:
        return f"has no {metric} on `{name}`{did_you_mean(name, run.histories)}"
    graders = grader_names(objective_history(run.histories, run.objective))
    if run.objective.grader not in (None, *graders):
        return f"has no metric or grader `{metric}`{did_you_mean(metric, [*METRICS, *graders])}"
    return f"has no {metric}"


def _group(runs: list[Contender]) -> list[list[Contender]]:
    """A seed that comes again is no further evidence, and an unfinished run is of another kind."""
    groups: dict[str, list[Contender]] = {}
    for run in runs:
        key = json.dumps([run.settings, run.basis, sorted(run.tasks)], sort_keys=True, default=repr)
        seeds = [other.document["seed"] for other in groups.get(key, [])]
        is_alone = run.document["seed"] in seeds or not run.is_finished
        groups.setdefault(run.name if is_alone else key, []).append(run)
    return list(groups.values()) if len(groups) > 1 else [[run] for run in runs]


def _name(group: list[Contender]) -> str:
    stems = {run.name.removesuffix(f",seed={run.document['seed']}") for run in group}
    if len(group) == 1:
        return group[0].name
    return stems.pop() if len(stems) == 1 else f"{group[0].name} and {len(group) - 1} more"
