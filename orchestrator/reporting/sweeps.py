"""A sweep's `summary.json`, `best.toml` and page, from nothing but its folder."""

from collections import defaultdict
from typing import Any, Literal

import tomli_w

from orchestrator.config.sweep import Objective
from orchestrator.reporting.comparison import UNCLEAR, Contender, Setting, compare
from orchestrator.reporting.over_seeds import shared_tasks
from orchestrator.reporting.pages.comparison import render_sweep_page
from orchestrator.reporting.run_comparison import described
from orchestrator.reporting.summary import summarize
from orchestrator.store import files
from orchestrator.store.sweep_folder import SweepFolder

SOUND = ("succeeded", "stopped early")


def conclude_sweep(folder: SweepFolder, end: Literal["finished", "interrupted"]) -> dict[str, Any]:
    statuses = {_status(folder, trial) for trial in folder.record()["trials"]}
    is_sound = "succeeded" in statuses and statuses <= {*SOUND, "refused"}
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


def summarize_sweep(folder: SweepFolder) -> dict[str, Any]:
    return _summarize(folder)[0]


def _summarize(folder: SweepFolder) -> tuple[dict[str, Any], list[Setting]]:
    record = folder.record()
    objective, trials = Objective(**record["objective"]), []
    members: dict[str, list[Contender]] = defaultdict(list)
    for trial in record["trials"]:
        run = Contender(trial["name"], folder.trial(trial["name"]), objective)
        members[trial["setting"]].append(run)
        trials.append(_trial(trial, run, _status(folder, trial)))
    settings = _ranked(members, objective)
    ranking = compare(settings, settings[0], objective.sign) if settings else []
    overrides = {trial["setting"]: trial["overrides"] for trial in trials}
    for rank, row in enumerate(ranking, start=1):
        row |= {
            "rank": rank,
            "overrides": {k: v for k, v in overrides[row["name"]].items() if k != "seed"},
        }
    summary = {
        "name": record["name"],
        "status": folder.status(),
        "objective": described(objective, settings[0].runs[0].last.set if settings else None),
        "best": _best(folder, settings[0], ranking, len(members)) if settings else None,
        "ranking": ranking,
        "trials": trials,
    }
    return summary, settings


def _trial(trial: dict[str, Any], run: Contender, status: str) -> dict[str, Any]:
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


def _ranked(members: dict[str, list[Contender]], objective: Objective) -> list[Setting]:
    """A setting that lost a seed comes after those that didn't: its survivors flatter it."""
    settings = []
    for name, runs in members.items():
        if done := [
            run for run in runs if run.folder.exists() and run.is_finished and run.readings
        ]:
            settings.append(Setting(name, done, is_complete=len(done) == len(runs)))
    return sorted(settings, key=lambda s: (not s.is_complete, -objective.sign * s.estimate[0]))


def _best(
    folder: SweepFolder, winner: Setting, ranking: list[dict[str, Any]], candidates: int
) -> dict[str, Any]:
    confirmation = _confirmation(folder, winner, ranking)
    gates = (summarize(run.folder)["gate"] for run in winner.runs)
    return {key: ranking[0][key] for key in ("name", "overrides", "trials", "mean", "ci95")} | {
        "tied_with": [
            row["name"] for row in ranking[1:] if row["difference"]["verdict"] == UNCLEAR
        ],
        "confirmation": confirmation,
        "optimistic": candidates > 1 and confirmation is None,
        "gate_passed": all(gate["passed"] for gate in gates if gate),
    }


def _confirmation(
    folder: SweepFolder, winner: Setting, ranking: list[dict[str, Any]]
) -> dict[str, Any] | None:
    objective = winner.runs[0].objective.model_copy(update={"set": winner.runs[0].last.set})
    runs = [Contender(run.name, folder.confirmation(run.name), objective) for run in winner.runs]
    if not all(run.folder.exists() and run.is_finished and run.readings for run in runs):
        return None
    mean, ci95 = Setting(winner.name, runs).estimate
    return {"mean": mean, "ci95": ci95, "tasks": len(shared_tasks([r.last for r in runs])) or None}
