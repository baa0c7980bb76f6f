"""Ranks a sweep's settings, and writes its `summary.json`, `best.toml` and report."""

import math
from collections import defaultdict
from typing import Any, Literal

import tomli_w

from orchestrator.config.sweep import Objective
from orchestrator.reporting.comparison import (
    ComparedRun,
    Setting,
    changes_between,
    compare_settings,
    describe_objective,
    on_shared_tasks,
    why_no_score,
)
from orchestrator.reporting.control import compare_with_control
from orchestrator.reporting.evaluations import TaskScores, mean_of_models
from orchestrator.reporting.figures import figures_verdict
from orchestrator.reporting.history import final_stage
from orchestrator.reporting.html.comparison import render_sweep_page
from orchestrator.reporting.summary import summarize
from orchestrator.reporting.verdict import NO_VERDICT, decide_verdict, training_verdict
from orchestrator.store import files
from orchestrator.store.inputs import model_hash
from orchestrator.store.permissions import write_restricted
from orchestrator.store.sweep_folder import SweepFolder

NORMAL_ENDINGS = ("succeeded", "stopped early")


def conclude_sweep(folder: SweepFolder, end: Literal["finished", "interrupted"]) -> dict[str, Any]:
    statuses = {_status(folder, trial) for trial in folder.record()["trials"]}
    # A search is bound to propose some settings that can't be run.
    expected = {*NORMAL_ENDINGS, "refused"} if folder.record()["proposals"] else set(NORMAL_ENDINGS)
    has_succeeded = "succeeded" in statuses and statuses <= expected
    folder.update(
        status=end if end == "interrupted" else "succeeded" if has_succeeded else "failed"
    )
    return write_sweep_reports(folder)


def write_sweep_reports(folder: SweepFolder) -> dict[str, Any]:
    summary, settings = summarize_sweep(folder)
    page = render_sweep_page(summary, settings)
    files.write_text(folder.summary, files.json_text(summary), is_shared=True)
    if summary["best"]:
        winner = settings[0].runs[0]
        best = winner.document | {"name": f"{summary['name'][:190]}-best"}
        write_restricted(folder.best, tomli_w.dumps(best), [winner.folder.config], is_shared=True)
    else:
        files.remove(folder.best)
    files.write_text(folder.page, page, is_shared=True)
    return summary


def ranked_settings(folder: SweepFolder) -> list[Setting]:
    """Ranks the settings by their score in the worst case for unscored rollouts.

    A setting with a flaw, such as a lost seed, comes last, because its remaining runs may flatter
    it. Settings that were measured differently are not sorted. Controls are left out.
    """
    settings = _finished_settings(folder, are_controls=False)
    settings = on_shared_tasks(sorted(settings, key=lambda each: bool(each.flaws)))
    if not can_rank(settings):
        return settings
    others = [each for each in settings if each.mismatch]
    alike = (each for each in settings if not each.mismatch)
    return [*sorted(alike, key=lambda each: (bool(each.flaws), -each.worst_case_score)), *others]


def _finished_settings(folder: SweepFolder, are_controls: bool) -> list[Setting]:
    record, settings = folder.record(), []
    objective = Objective(**record["objective"])
    members: dict[str, list[ComparedRun]] = defaultdict(list)
    for trial in (t for t in record["trials"] if bool(t.get("control_of")) == are_controls):
        name = trial["name"]
        members[trial["setting"]].append(ComparedRun(name, folder.trial(name), objective))
    for name, runs in members.items():
        if done := [run for run in runs if run.is_finished and run.scores_by_step]:
            settings.append(Setting(name, done, lost_seeds=len(runs) - len(done)))
    return settings


def _controls(folder: SweepFolder) -> dict[str, Setting]:
    """The controls that have a score, by the name of their real setting."""
    trials = folder.record()["trials"]
    settings = {trial["name"]: trial["setting"] for trial in trials}
    real = {t["setting"]: settings[t["control_of"]] for t in trials if t.get("control_of")}
    return {real[each.name]: each for each in _finished_settings(folder, are_controls=True)}


def can_rank(settings: list[Setting]) -> bool:
    """Checks that all the settings that could win were measured alike."""
    flawless = [each for each in settings if not each.flaws] or settings
    return bool(settings) and not any(each.mismatch for each in flawless)


def confirmation_score(folder: SweepFolder, run: ComparedRun) -> TaskScores | None:
    """Returns the score of the run's present model on tasks that were not used to rank it."""
    objective = run.objective.model_copy(update={"set": run.set_name})
    again = ComparedRun(run.name, folder.confirmation(run.name), objective)
    if not objective.can_confirm or not again.is_finished or not again.scores_by_step:
        return None
    own = model_hash(str(run.folder.model)) if run.has_trained else run.folder.run()["model_hash"]
    is_same_model = again.folder.run()["model_hash"] == own
    is_fresh = again.tasks.isdisjoint(run.tasks)
    return again.last if is_same_model and is_fresh and again.last.is_held_out else None


def summarize_sweep(folder: SweepFolder) -> tuple[dict[str, Any], list[Setting]]:
    """Also returns the ranked settings, followed by their controls."""
    record, settings = folder.record(), ranked_settings(folder)
    objective = Objective(**record["objective"])
    trials = [_trial(folder, trial, objective) for trial in record["trials"]]
    overrides = {
        trial["setting"]: trial["overrides"] for trial in trials if not trial["control_of"]
    }
    controls = _controls(folder)
    ranking, is_ranked = compare_settings(settings, is_ranking=True), can_rank(settings)
    for rank, (row, setting) in enumerate(zip(ranking, settings, strict=True), start=1):
        own = {key: value for key, value in overrides[row["name"]].items() if key != "seed"}
        row |= {"rank": rank if is_ranked and not setting.mismatch else None, "overrides": own}
        control = controls.get(setting.name)
        row["control"] = control and compare_with_control(setting, control, len(settings))
    summary = {
        "name": record["name"],
        "status": folder.status(),
        "objective": describe_objective(
            objective, settings[0].runs[0].set_name if settings else None
        ),
        **(_against_start(settings[0]) if is_ranked else NO_VERDICT),
        "best": _best(folder, settings, ranking, len(overrides)) if is_ranked else None,
        "ranking": ranking,
        "trials": trials,
    }
    return summary, [*settings, *(controls[s.name] for s in settings if s.name in controls)]


def _against_start(setting: Setting) -> dict[str, Any]:
    verdict = training_verdict([run.histories for run in setting.runs])
    finals = [final_stage(run.stages.values()) for run in setting.runs]
    if verdict["verdict"] or not all(finals):
        return verdict
    return figures_verdict([stage.held_out for stage in finals if stage])


def _trial(folder: SweepFolder, trial: dict[str, Any], objective: Objective) -> dict[str, Any]:
    run = ComparedRun(trial["name"], folder.trial(trial["name"]), objective)
    status = _status(folder, trial)
    summary = summarize(run.folder) if run.folder.exists() else {}
    last = run.last if summary and run.scores_by_step else None
    error = summary["error"] if status == "failed" else None
    if status == "succeeded" and last is None:
        error = f"it {why_no_score(run)}"
    return {key: trial[key] for key in ("name", "setting", "overrides")} | {
        "control_of": trial.get("control_of"),
        "status": status,
        "value": last and last.value,
        "errors": last and last.unscored,
        **{key: summary.get(key) for key in NO_VERDICT},
        "error": trial["refusal"] or error,
        "findings": sorted({finding["kind"] for finding in summary.get("findings", ())}),
        "has_report": run.folder.page.exists(),
    }


def _status(folder: SweepFolder, trial: dict[str, Any]) -> str:
    run = folder.trial(trial["name"])
    if not run.exists():
        return (
            "refused" if trial["refusal"] else "stopped early" if trial["stopped_at"] else "pending"
        )
    status = run.status()
    return "stopped early" if trial["stopped_at"] and status != "succeeded" else status


def _best(
    folder: SweepFolder, settings: list[Setting], ranking: list[dict[str, Any]], candidates: int
) -> dict[str, Any]:
    winner, pairs = settings[0], math.comb(len(settings), 2)
    rivals = [each for each in settings[1:] if not each.mismatch]
    against = {each.name: changes_between(each, winner) for each in rivals}
    losses = {
        name: decide_verdict(own, pairs)["verdict_details"]["worse"]
        for name, own in against.items()
    }
    confirmation = _confirmation(folder, winner)
    gates = (summarize(run.folder)["gate"] for run in winner.runs)
    return {key: ranking[0][key] for key in ("name", "overrides", "trials", "mean", "ci95")} | {
        "tied_with": [name for name, own in against.items() if not own[0].is_clear(pairs)],
        "worse_than": {name: own for name, own in losses.items() if own},
        "confirmation": confirmation,
        "optimistic": candidates > 1 and confirmation is None,
        "gate_passed": all(gate["passed"] for gate in gates if gate),
    }


def _confirmation(folder: SweepFolder, winner: Setting) -> dict[str, Any] | None:
    found = [scores for run in winner.runs if (scores := confirmation_score(folder, run))]
    if len(found) < len(winner.runs):
        return None
    mean, ci95 = mean_of_models(found)
    errors = sum(scores.unscored for scores in found)
    return {"mean": mean, "ci95": ci95, "tasks": found[0].tasks, "errors": errors}
