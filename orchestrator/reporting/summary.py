"""`summary.json`, from nothing but the run folder."""

from dataclasses import asdict
from typing import Any

from orchestrator.reporting.findings import evaluation_findings, stage_findings
from orchestrator.reporting.gate import judge_gates
from orchestrator.reporting.scores import by_set, read_evaluations, score
from orchestrator.reporting.stages import stage_histories
from orchestrator.reporting.verdict import improvement, judge_training
from orchestrator.store.run_folder import RunFolder


def summarize(folder: RunFolder) -> dict[str, Any]:
    run, evaluations = folder.run(), read_evaluations(folder)
    settings, stages = folder.settings(), stage_histories(folder)
    histories = by_set(evaluations)
    improvements = [improvement(each[0], each[-1]) for each in histories.values()]
    gates = judge_gates(settings, evaluations, stages) if run["status"] == "succeeded" else []
    findings = [each for stage in stages.values() for each in stage_findings(stage, folder.results)]
    findings += evaluation_findings(histories.values())
    return {
        "name": run["name"],
        "status": folder.status(),
        "error": run.get("error"),
        "steps": len(folder.results.metrics()),
        **judge_training([histories]),
        "evaluations": [score(evaluation) for evaluation in evaluations],
        "improvement": improvements[0] if improvements else None,
        "improvements": [each for each in improvements if each],
        "stages": [stage.summary() for stage in stages.values()],
        "findings": [asdict(finding) for finding in findings],
        "gate": min(gates, key=lambda gate: gate["passed"], default=None),
        "gates": gates,
        "changes": [line for resume in run["resumes"] for line in resume["changes"]],
        "tags": settings["tags"],
    }
