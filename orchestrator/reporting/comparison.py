"""Compares runs or settings, with one seed or several, and says which can be told apart."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from orchestrator.config.evaluation import MAX_ERROR_RATE
from orchestrator.config.graders import has_names_by_kind
from orchestrator.config.keys import join_key, leaves
from orchestrator.config.run import Config
from orchestrator.config.sweep import METRICS, Objective
from orchestrator.errors import InputError, did_you_mean
from orchestrator.planning.eval_sets import OTHER_TASKS, comparison_basis, first_difference
from orchestrator.redaction import redact_settings
from orchestrator.reporting.evaluations import (
    Evaluation,
    History,
    TaskScores,
    by_set,
    difference_over_seeds,
    grader_names,
    grader_sign,
    mean_over_seeds,
    read_evaluations,
    shared_tasks,
)
from orchestrator.reporting.grader_names import FunctionNames
from orchestrator.reporting.history import (
    StageHistory,
    objective_history,
    objective_task_scores,
    run_task_scores,
    stage_histories,
)
from orchestrator.reporting.slices import slice_scores
from orchestrator.reporting.verdict import (
    Change,
    changes_on,
    decide_verdict,
    self_play_caveat,
    slices_of,
    trained_against,
)
from orchestrator.store.outputs import output_hashes
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.sweep_folder import SweepFolder

LABELS = ("name", "seed", "tags", "tracking")
"""Runs that differ only in these config keys count as the same setting."""
OTHER_IMAGES = "on other images"
ONE_SEED = "one seed each, so luck in training is not allowed for"


@dataclass(frozen=True)
class ComparedRun:
    """One run, with its scores on the metric that is being compared."""

    name: str
    folder: RunFolder
    objective: Objective
    names: FunctionNames | None = None
    """Set for an older run that is compared with newer ones."""

    @cached_property
    def scores_by_step(self) -> dict[int, TaskScores]:
        return run_task_scores(self.folder, self.objective, self.histories)

    @cached_property
    def histories(self) -> dict[str, list[Evaluation]]:
        evaluations = read_evaluations(self.folder)
        return by_set(map(self.names.in_evaluation, evaluations) if self.names else evaluations)

    @cached_property
    def stages(self) -> dict[str, StageHistory]:
        return stage_histories(self.folder)

    @cached_property
    def history(self) -> History:
        """Lists the evaluations of the objective's set, up to the last one with a score."""
        if self.objective.stage or self.objective.metric == "validation_loss":
            return []
        history, end = objective_history(self.histories, self.objective), max(self.scores_by_step)
        return [each for each in history if each["step"] <= end]

    @cached_property
    def is_finished(self) -> bool:
        return self.folder.has_succeeded()

    @cached_property
    def has_trained(self) -> bool:
        return bool(self.folder.results.metrics())

    @property
    def last(self) -> TaskScores:
        return self.scores_by_step[max(self.scores_by_step)]

    @property
    def set_name(self) -> str | None:
        if self.objective.stage:
            return self.objective.set
        return str(self.history[-1]["set"]) if self.history else None

    @cached_property
    def tasks(self) -> frozenset[str]:
        if self.objective.stage:
            measured = self.stages[self.objective.stage].held_out.by_step
            return frozenset(measured[max(measured)]["prompts"])
        return frozenset(self.history[-1]["rewards"] if self.history else ())

    @cached_property
    def document(self) -> dict[str, Any]:
        return self.names.document if self.names else self.folder.settings()

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Flattens the config. A file is named with its hash, since it may have been edited."""
        hashes, found = self.folder.input_hashes(), {}
        for parts, value in leaves(redact_settings(self.document, self.document)):
            file = isinstance(value, str) and (
                hashes.get(value) or hashes.get(value.rpartition(":")[0])
            )
            name = f"{value.rpartition('/')[2]} (SHA-256 {file[:8]})" if file else value
            if parts[0] not in LABELS:
                found[join_key(parts)] = name
        return found

    @cached_property
    def basis(self) -> dict[str, object]:
        """Returns what another run must share for the objective to mean the same in both."""
        objective = self.objective.model_copy(update={"set": self.set_name})
        return comparison_basis(self._config, objective, self._hashes)

    def mismatch(self, other: "ComparedRun", change: Change | None = None) -> str | None:
        """Says how `other` measured the objective, or the score of `change`, differently."""
        if change:
            objectives = [Objective(set=change.set, metric=change.grader or "mean_reward")] * 2
        else:
            objectives = [r.objective.model_copy(update={"set": r.set_name}) for r in (self, other)]
        pairs = list(zip((self, other), objectives, strict=True))
        own, others = (r.histories.get(o.set or "", [{}])[-1] for r, o in pairs)
        # Rows that are alike in two folders may name different images.
        images, other_images = (each.get("image_hashes", {}) for each in (own, others))
        if any(other_images.get(task, checksum) != checksum for task, checksum in images.items()):
            return OTHER_IMAGES
        same = bool(own.get("rows_hash")) and own["rows_hash"] == others.get("rows_hash")
        return first_difference(
            *(comparison_basis(r._config, o, r._hashes, same) for r, o in pairs)
        )

    @cached_property
    def _config(self) -> Config:
        return Config.model_validate(self.document)

    @cached_property
    def _hashes(self) -> dict[str, str]:
        return self.folder.input_hashes() | output_hashes(self.folder)


@dataclass(frozen=True)
class Setting:
    """The runs of one config, which differ only in their seed."""

    name: str
    runs: list[ComparedRun]
    """Only runs that have a score are included."""
    lost_seeds: int = 0
    task_scores: Sequence[TaskScores] = ()
    """The scores of each run, which `on_shared_tasks` fills in."""
    mismatch: str | None = None
    """How this was measured differently from the first setting, which rules out comparing them."""

    @cached_property
    def flaws(self) -> list[str]:
        """Lists the reasons why the score cannot be taken at face value."""
        errors = max((each["error_rate"] for each in self.evaluations), default=0)
        changes = (resume["changes"] for run in self.runs for resume in run.folder.run()["resumes"])
        is_trial = "sweep" in self.runs[0].folder.run()
        flaws = {
            f"lost {self.lost_seeds} of {self.lost_seeds + len(self.runs)} seeds": self.lost_seeds,
            "not finished": not all(run.is_finished for run in self.runs),
            f"{errors:.0%} of its rollouts got no reward": errors > MAX_ERROR_RATE,
            "changed by a resume, so not what its name says": is_trial and any(changes),
        }
        return [flaw for flaw, applies in flaws.items() if applies]

    @property
    def evaluations(self) -> list[Evaluation]:
        """Lists the last evaluation of each run."""
        return [run.history[-1] for run in self.runs if run.history]

    @property
    def worst_case_score(self) -> float:
        """Returns the score in the worst case for unscored rollouts, signed so higher is better."""
        sign = self.runs[0].objective.sign
        return sign * fmean(scores.at_bound(-sign).value for scores in self.task_scores)


def on_shared_tasks(settings: Sequence[Setting]) -> list[Setting]:
    """Scores every setting that is comparable with the first on the tasks that they share."""
    if not settings:
        return []
    baseline, checked = settings[0].runs[0], []
    tasks = baseline.tasks
    for setting in settings:
        own = [run.tasks for run in setting.runs]
        shared = tasks.intersection(*own)
        # A metric that is not kept for each task can't be narrowed to the shared ones.
        can_share = bool(shared) if baseline.last.by_task else set(own) == {tasks}
        differences = (one.mismatch(other) for one, other in _counterparts(settings[0], setting))
        mismatch = next(filter(None, differences), None if can_share else OTHER_TASKS)
        tasks = tasks if mismatch else shared
        checked.append(replace(setting, mismatch=mismatch))
    runs = [run for each in checked if not each.mismatch for run in each.runs]
    joint = {run.name: run.last for each in settings for run in each.runs}
    if runs and baseline.history:
        found = objective_task_scores([run.history for run in runs], baseline.objective)
        joint |= {run.name: scores for run, scores in zip(runs, found, strict=True)}
    elif runs and baseline.objective.stage and (prompts := shared_tasks([r.last for r in runs])):
        joint |= {run.name: run.last.on(prompts) for run in runs}
    return [replace(each, task_scores=[joint[run.name] for run in each.runs]) for each in checked]


def _counterparts(baseline: Setting, other: Setting) -> Iterator[tuple[ComparedRun, ComparedRun]]:
    """The runs that must have been measured alike. Each seed may train its own reward model, so
    settings with the same seeds are compared seed by seed."""
    by_seed = {run.document["seed"]: run for run in baseline.runs}
    has_same_seeds = sorted(run.document["seed"] for run in other.runs) == sorted(by_seed)
    for run in other.runs:
        yield by_seed[run.document["seed"]] if has_same_seeds else baseline.runs[0], run


def compare_settings(
    settings: Sequence[Setting], is_ranking: bool = False, counts_any_set: bool = False
) -> list[dict[str, Any]]:
    """Compares each setting with the first.

    In a ranking the first was picked for its score, so the correction allows for every pair. With
    `counts_any_set`, a gain on any set can make a setting better.
    """
    count = len(settings)
    pairs = math.comb(count, 2) if is_ranking else count - 1
    rows = [setting_row(setting) for setting in settings]
    for row, other in zip(rows[1:], settings[1:], strict=True):
        baseline = settings[0]
        row["difference"] = {"against": baseline.name, "paired": False, "slices": []}
        if mismatch := other.mismatch or baseline.mismatch:
            row["difference"] |= {
                "delta": None,
                "ci95": None,
                "caveats": [mismatch],
            } | decide_verdict([])
            row["difference"]["verdict_details"]["reasons"] = [f"It was measured {mismatch}"]
            continue
        among = count if is_ranking else 2
        delta, ci95 = difference_over_seeds(baseline.task_scores, other.task_scores, among)
        changes = changes_between(baseline, other, counts_any_set)
        verdict = decide_verdict(changes, pairs)
        row["difference"] |= {
            "delta": None if math.isnan(delta) else delta,
            "ci95": ci95,
            "paired": bool(other.task_scores[0].by_task),
            "caveats": [ONE_SEED] * (len(baseline.runs) + len(other.runs) == 2),
            "slices": list(slice_scores(changes, verdict["verdict_details"])),
            **verdict,
        }
    return rows


def changes_between(
    baseline: Setting, other: Setting, counts_any_set: bool = False
) -> list[Change]:
    """Lists the change in the objective, and in every other score that both measured alike."""
    run, objective = baseline.runs[0], baseline.runs[0].objective
    scores = baseline.task_scores, other.task_scores
    is_score = objective.grader or objective.metric in ("mean_reward", "improvement")
    metric = None if is_score else objective.metric
    graded = [*baseline.evaluations, *other.evaluations]
    against = trained_against(graded if is_score or metric == "pass_at_k" else (), objective.grader)
    self_play = self_play_caveat(graded)
    change = Change(run.set_name, objective.grader, *scores, objective.sign, not self_play, metric)
    slices = slices_of(graded) if is_score and not objective.grader else ()
    primary = replace(change, trained_against=against, caveat=self_play, slices=slices)
    usual = objective.model_copy(update={"direction": None})
    if objective.sign != usual.sign * grader_sign(baseline.evaluations, objective.grader):
        return [primary]  # where a low reward is wanted, nothing says which way the rest should go
    return [
        primary,
        *(
            change
            for change in _other_changes(baseline, other, counts_any_set)
            if change.measure != primary.measure and not run.mismatch(other.runs[0], change)
        ),
    ]


def _other_changes(baseline: Setting, other: Setting, are_goals: bool) -> Iterator[Change]:
    runs = [*baseline.runs, *other.runs]
    metric = "improvement" if runs[0].objective.metric == "improvement" else "mean_reward"
    for name in runs[0].histories:
        histories = [run.histories.get(name, []) for run in runs]
        tasks = (set(history[-1]["rewards"] if history else ()) for history in histories)
        if set.intersection(*tasks):
            split = len(baseline.runs)
            yield from changes_on(name, histories[:split], histories[split:], are_goals, metric)


def setting_row(setting: Setting) -> dict[str, Any]:
    mean, ci95 = mean_over_seeds(setting.task_scores)
    first, evaluations = setting.task_scores[0], setting.evaluations
    worst = max(evaluations, key=lambda each: each["failures"], default={})
    evaluated = max(len(run.tasks) for run in setting.runs)
    return {
        "name": setting.name,
        "trials": [run.name for run in setting.runs],
        "seeds": [run.document["seed"] for run in setting.runs],
        "values": [scores.value for scores in setting.task_scores],
        "mean": mean,
        "ci95": ci95,
        "tasks": first.tasks or None,
        "tasks_left_out": evaluated - first.tasks,
        "overlap": first.overlap,
        "errors": sum(scores.unscored for scores in setting.task_scores),
        "failures": sum(each["failures"] for each in evaluations),
        "failure_cause": worst.get("failure_cause"),
        "dropped_settings": {
            key: value
            for each in evaluations
            for key, value in each.get("dropped_settings", {}).items()
        },
        "step": min(max(run.scores_by_step) for run in setting.runs),
        "flaws": setting.flaws,
        "is_control": any(stage.is_control for stage in setting.runs[0].stages.values()),
        "difference": None,
    }


def differing_settings(runs: Sequence[ComparedRun]) -> list[dict[str, Any]]:
    """Returns each run's values of the keys on which the runs differ."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    differing = [k for k in keys if any(r.settings.get(k) != runs[0].settings.get(k) for r in runs)]
    return [{key: run.settings.get(key) for key in differing} for run in runs]


def compare_runs(
    paths: Sequence[Path], objective: Objective
) -> tuple[dict[str, Any], list[Setting]]:
    """Compares run folders. Runs that differ only in their seed form one setting, unless all do."""
    folders = list({os.path.realpath(each.path): each for each in _folders(paths)}.values())
    if len(folders) < 2:
        raise InputError("there is only one run; name another to compare it with, or a sweep")
    counts_any_set = objective.metric == "mean_reward" and not objective.set
    older = [each for each in folders if has_names_by_kind(each.settings())]
    names = {each.path: FunctionNames(each.settings()) for each in older if older != folders}
    evaluations = read_evaluations(folders[0])
    if own_names := names.get(folders[0].path):
        evaluations = list(map(own_names.in_evaluation, evaluations))
    figures = {n: each.figures for n, each in stage_histories(folders[0]).items() if each.metrics}
    objective = objective.resolved(figures, bool(evaluations), grader_names(evaluations))
    if objective.metric != "validation_loss" and not objective.set and evaluations:
        objective = objective.model_copy(update={"set": evaluations[0]["set"]})
    objective = objective.directed(e["weights"] for e in evaluations if e["set"] == objective.set)
    counts = Counter(folder.path.name for folder in folders)
    runs = [
        ComparedRun(
            f.path.name if counts[f.path.name] == 1 else os.path.relpath(f.path),
            f,
            objective,
            names.get(f.path),
        )
        for f in folders
    ]
    for run in runs:
        _require_score(run)
    lost = _lost_seeds(paths)
    settings = on_shared_tasks(
        [Setting(_name(group), group, lost[group[0].folder.path]) for group in _group(runs)]
    )
    rows = compare_settings(settings, counts_any_set=counts_any_set)
    for row, own in zip(rows, differing_settings([each.runs[0] for each in settings]), strict=True):
        row["overrides"] = own
    return {
        "name": "comparison",
        "objective": describe_objective(objective),
        "settings": rows,
    }, settings


def describe_objective(objective: Objective, set_name: str | None = None) -> dict[str, Any]:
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
    """Counts, for each trial of a sweep, the trials of its setting that did not finish."""
    lost: Counter[Path] = Counter()
    for sweep in filter(None, map(SweepFolder.find, paths)):
        trials = [(each["setting"], sweep.trial(each["name"])) for each in sweep.record()["trials"]]
        counts = Counter(name for name, folder in trials if not folder.has_succeeded())
        lost.update({folder.path: counts[name] for name, folder in trials})
    return lost


def _require_score(run: ComparedRun) -> None:
    if not run.scores_by_step:
        raise InputError(f"{run.folder.path} {why_no_score(run)}")


def why_no_score(run: ComparedRun) -> str:
    name, metric = run.objective.set, run.objective.metric
    if stage := run.stages.get(run.objective.stage or ""):
        figures = [figure.key for figure in stage.figures]
        hint = did_you_mean(metric, figures) if figures and metric not in figures else ""
        return f"has no {metric} on `{name}`{hint}"
    if name and name not in run.histories:
        return f"has no {metric} on `{name}`{did_you_mean(name, run.histories)}"
    if not run.histories and metric != "validation_loss":
        return f"has no {metric}, since it has evaluated nothing"
    graders = grader_names(objective_history(run.histories, run.objective))
    if run.objective.grader not in (None, *graders):
        return f"has no metric or grader `{metric}`{did_you_mean(metric, [*METRICS, *graders])}"
    return f"has no {metric}"


def _group(runs: list[ComparedRun]) -> list[list[ComparedRun]]:
    """Groups runs into settings. A repeated seed or an unfinished run stays on its own."""
    groups: dict[str, list[ComparedRun]] = {}
    for run in runs:
        key = json.dumps([run.settings, run.basis, sorted(run.tasks)], sort_keys=True, default=repr)
        seeds = [other.document["seed"] for other in groups.get(key, [])]
        is_alone = run.document["seed"] in seeds or not run.is_finished
        groups.setdefault(run.name if is_alone else key, []).append(run)
    return list(groups.values()) if len(groups) > 1 else [[run] for run in runs]


def _name(group: list[ComparedRun]) -> str:
    stems = {run.name.removesuffix(f",seed={run.document['seed']}") for run in group}
    if len(group) == 1:
        return group[0].name
    return stems.pop() if len(stems) == 1 else f"{group[0].name} and {len(group) - 1} more"
