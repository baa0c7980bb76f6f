"""A sweep's `summary.json`, `best.toml` and page, from nothing but its folder."""

from collections import defaultdict
from typing import Any, Literal

import tomli_w

from orchestrator.config.sweep import Objective
from orchestrator.reporting.comparison import UNCLEAR, Contender, Setting, compare
from orchestrator.reporting.objective import Reading
from orchestrator.reporting.over_seeds import mean_of_models
from orchestrator.reporting.pages.comparison import render_sweep_page
from orchestrator.reporting.run_comparison import described
from orchestrator.reporting.summary import summarize
from orchestrator.store import files
from orchestrator.store.inputs import model_hash
from orchestrator.store.sweep_folder import SweepFolder

SOUND = ("succeeded", "stopped early")


def conclude_sweep(folder: SweepFolder, end: Literal["finished", "interrupted"]) -> dict[str, Any]:
    statuses = {_status(folder, trial) for trial in folder.record()["trials"]}
    # A search is bound to propose some settings that can't be run.
    expected = {*SOUND, "refused"} if folder.record()["proposals"] else set(SOUND)
    is_sound = "succeeded" in statuses and statuses <= expected
    folder.update(status=end if end == "interrupted" else "succeeded" if is_sound else "failed")
    return write_sweep_reports(folder)


def write_sweep_reports(folder: SweepFolder) -> dict[str, Any]:
    summary, settings = _summarize(folder)
    files.write_text(folder.summary, files.json_text(summary), is_shared=True)
    if summary["best"]:
        best = settings[0].runs[0].document | {"name": f"{summary['name'][:190]}-best"}
        files.write_text(folder.best, tomli_w.dumps(best), is_shared=True)
    else:
        files.remove(folder.best)
    files.write_text(folder.page, render_sweep_page(summary, settings), is_shared=True)
    return summary


def ranked_settings(folder: SweepFolder) -> list[Setting]:
    """One with a flaw comes after those without: what is left of it may flatter it."""
    record, settings = folder.record(), []
    objective = Objective(**record["objective"])
    members: dict[str, list[Contender]] = defaultdict(list)
    for trial in record["trials"]:
        name = trial["name"]
        members[trial["setting"]].append(Contender(name, folder.trial(name), objective))
    for name, runs in members.items():
        if done := [run for run in runs if run.is_finished and run.readings]:
            settings.append(Setting(name, done, lost_seeds=len(runs) - len(done)))
    return sorted(settings, key=lambda each: (bool(each.flaws), -objective.sign * each.estimate[0]))


def confirming(folder: SweepFolder, run: Contender) -> Reading | None:
    """The score of the run's present model on tasks that it was not ranked by."""
    objective = run.objective.model_copy(update={"set": run.last.set})
    again = Contender(run.name, folder.confirmation(run.name), objective)
    if not objective.can_confirm or not again.is_finished or not again.readings:
        return None
    is_same_model = again.folder.run()["model_hash"] == model_hash(str(run.folder.model))
    is_fresh = set(again.last.attempted).isdisjoint(run.last.attempted)
    return again.last if is_same_model and is_fresh else None


def _summarize(folder: SweepFolder) -> tuple[dict[str, Any], list[Setting]]:
    record, settings = folder.record(), ranked_settings(folder)
    objective = Objective(**record["objective"])
    trials = [_trial(folder, trial, objective) for trial in record["trials"]]
    overrides = {trial["setting"]: trial["overrides"] for trial in trials}
    ranking = compare(settings, objective.sign, is_ranking=True)
    for rank, row in enumerate(ranking, start=1):
        own = {key: value for key, value in overrides[row["name"]].items() if key != "seed"}
        row |= {"rank": rank, "overrides": own}
    summary = {
        "name": record["name"],
        "status": folder.status(),
        "objective": described(objective, settings[0].runs[0].last.set if settings else None),
        "best": _best(folder, settings[0], ranking, len(overrides)) if settings else None,
        "ranking": ranking,
        "trials": trials,
    }
    return summary, settings


def _trial(folder: SweepFolder, trial: dict[str, Any], objective: Objective) -> dict[str, Any]:
    run = Contender(trial["name"], folder.trial(trial["name"]), objective)
    status = _status(folder, trial)
    summary = summarize(run.folder) if run.folder.exists() else {}
    return {key: trial[key] for key in ("name", "setting", "overrides")} | {
        "status": status,
        "value": run.last.value if summary and run.readings else None,
        "error": trial["refusal"] or (summary["error"] if status == "failed" else None),
        "findings": sorted({finding["kind"] for finding in summary.get("findings", ())}),
        "has_report": run.folder.page.exists(),
    }


def _status(folder: SweepFolder, trial: dict[str, Any]) -> str:
    run = folder.trial(trial["name"])
    if not run.exists():
        return "refused" if trial["refusal"] else "pending"
    status = run.status()
    return "stopped early" if trial["stopped_at"] and status != "succeeded" else status


def _best(
    folder: SweepFolder, winner: Setting, ranking: list[dict[str, Any]], candidates: int
) -> dict[str, Any]:
    confirmation = _confirmation(folder, winner)
    gates = (summarize(run.folder)["gate"] for run in winner.runs)
    return {key: ranking[0][key] for key in ("name", "overrides", "trials", "mean", "ci95")} | {
        "tied_with": [
            row["name"] for row in ranking[1:] if row["difference"]["verdict"] == UNCLEAR
        ],
        "confirmation": confirmation,
        "optimistic": candidates > 1 and confirmation is None,
        "gate_passed": all(gate["passed"] for gate in gates if gate),
    }


def _confirmation(folder: SweepFolder, winner: Setting) -> dict[str, Any] | None:
    found = [reading for run in winner.runs if (reading := confirming(folder, run))]
    if len(found) < len(winner.runs):
        return None
    mean, ci95 = mean_of_models(found)
    return {"mean": mean, "ci95": ci95, "tasks": len(found[0].attempted)}
