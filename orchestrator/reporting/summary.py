"""Builds `summary.json` and the output of `rlrun status` from the run folder alone."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, describe_error
from orchestrator.reporting.best_checkpoint import collapse_finding, with_recovery
from orchestrator.reporting.evaluations import (
    Evaluation,
    by_set,
    evaluation_score,
    read_evaluations,
)
from orchestrator.reporting.findings import evaluation_findings, stage_findings
from orchestrator.reporting.gain_summary import gain_summary
from orchestrator.reporting.gates import check_gates
from orchestrator.reporting.history import StageHistory, final_stage, stage_histories
from orchestrator.reporting.metrics import reward_key
from orchestrator.reporting.slices import run_slices
from orchestrator.reporting.text import collapses
from orchestrator.reporting.verdict import has_measure, improvement, training_verdict
from orchestrator.store.layout import GENERATION_FILE, RUN_FILE
from orchestrator.store.run_folder import UNFINISHED, RunFolder

MAX_DEPTH = 3


def summarize(folder: RunFolder) -> dict[str, Any]:
    """Builds the contents of `summary.json`."""
    run, evaluations = folder.run(), read_evaluations(folder)
    settings, stages = folder.settings(), stage_histories(folder)
    histories = by_set(evaluations)
    gates = check_gates(settings, evaluations, stages) if run["status"] == "succeeded" else []
    findings = [each for stage in stages.values() for each in stage_findings(stage, folder.results)]
    findings += evaluation_findings(histories.values(), folder.results)
    outcome = _outcome(folder, histories, stages, gates)
    findings[:0] = map(collapse_finding, collapses(outcome))
    return {
        "name": run["name"],
        "status": folder.status(),
        "error": run.get("error"),
        "steps": len(folder.results.metrics()),
        **outcome,
        **gain_summary(folder, histories, outcome["improvement"]),
        "slices": run_slices(histories, outcome["verdict_details"]),
        "evaluations": [evaluation_score(evaluation) for evaluation in evaluations],
        "stages": [stage.summary() for stage in stages.values()],
        "generation": _generations(folder),
        "findings": [asdict(finding) for finding in findings],
        "changes": [line for resume in run["resumes"] for line in resume["changes"]],
        "tags": settings["tags"],
    }


def _generations(folder: RunFolder) -> list[dict[str, Any]]:
    """The record of each stage that has generated rows, in the stages' order."""
    files = (folder.stages / each["name"] / GENERATION_FILE for each in folder.planned()["stages"])
    return [json.loads(file.read_bytes()) for file in files if file.is_file()]


def run_status(folder: RunFolder) -> dict[str, Any]:
    """Builds what `rlrun status --json` prints for one run."""
    status, run, metrics = folder.status(), folder.run(), folder.results.metrics()
    jobs = folder.planned()["jobs"]
    planned = [job["steps"] for job in jobs]
    evaluations = read_evaluations(folder)
    histories = by_set(evaluations)
    history = next(iter(histories.values()), None)
    stages, gates = stage_histories(folder), []
    if status == "succeeded":
        gates = check_gates(folder.settings(), evaluations, stages)
    owner = folder.lock.owner() if status == "running" else None
    job_state = folder.job_state() if run["status"] in UNFINISHED else None
    is_unexplained = job_state and not job_state.is_live and run["status"] == "running"
    saved = [folder.checkpoints(job["name"]) for job in jobs]
    checkpoints = [each.path(step) for each in saved for step in each.steps()]
    has_refusal = os.access(folder.refusal, os.R_OK)
    return {
        "name": run["name"],
        "path": str(folder.path),
        "status": status,
        "job": None if status == "succeeded" else run["job"],
        "step": len(metrics),
        "steps": sum(planned) if jobs and None not in planned else None,
        "reward_mean": metrics[-1][reward_key(metrics[-1])] if metrics else None,
        "evaluation": history and evaluation_score(history[-1]),
        **_outcome(folder, histories, stages, gates),
        "checkpoint": str(checkpoints[-1]) if checkpoints else None,
        "error": job_state.description if job_state and is_unexplained else run.get("error"),
        "refusal": folder.refusal.read_text("utf-8").strip() if has_refusal else None,
        "slurm_job": job_state and job_state.job,
        "slurm": job_state.description if job_state and not is_unexplained else None,
        "started_at": run["started_at"],
        "finished_at": run.get("finished_at"),
        "pid": owner and owner.pid,
        "host": owner and owner.host,
    }


def _outcome(
    folder: RunFolder,
    histories: dict[str, list[Evaluation]],
    stages: dict[str, StageHistory],
    gates: list[dict[str, Any]],
) -> dict[str, Any]:
    """The verdict, the changes behind it and the gates, which summary and status both give."""
    improvements = [improvement(e[0], e[-1]) for e in histories.values() if has_measure(e)]
    outcome = training_verdict([histories]) | {
        "improvement": improvements[0] if improvements else None,
        "improvements": [each for each in improvements if each],
    }
    if not outcome["verdict"] and (stage := final_stage(stages.values())):
        outcome = stage.rows_outcome()
    for each in collapses(outcome):
        each |= with_recovery(each, histories[each["set"]], folder, stages)
    outcome["collapse"] = max(collapses(outcome), key=lambda each: each["step"], default=None)
    first_failed = min(gates, key=lambda gate: gate["passed"], default=None)
    control = [stage.name for stage in stages.values() if stage.is_control]
    return outcome | {"control": control, "gate": first_failed, "gates": gates}


def statuses_under(parent: Path) -> list[dict[str, Any]]:
    """Lists the runs in a folder, oldest first. An unreadable run is listed with the reason."""
    found = []
    for path in _run_folders(parent, MAX_DEPTH):
        try:
            found.append(run_status(RunFolder.open(path)))
        except (InputError, OSError, ValueError, KeyError) as error:
            row = {"name": path.name, "path": str(path.absolute()), "status": "unreadable"}
            found.append(row | {"error": describe_error(error)})
    return sorted(found, key=lambda row: row.get("started_at", ""))


def _run_folders(parent: Path, depth: int) -> Iterator[Path]:
    for path in sorted(parent.glob("[!.]*/")) if depth else ():
        if os.path.exists(path / RUN_FILE):  # noqa: PTH110 (never raises)
            yield path
        else:
            yield from _run_folders(path, depth - 1)
