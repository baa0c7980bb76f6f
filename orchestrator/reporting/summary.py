"""`summary.json`, from nothing but the run folder."""

import tomllib
from collections import defaultdict
from typing import Any

from orchestrator.config.evaluation import Gate
from orchestrator.reporting.gate import judge_gate
from orchestrator.reporting.scores import improvement, score
from orchestrator.store.run_folder import RunFolder


def summarize(folder: RunFolder) -> dict[str, Any]:
    run, evaluations = folder.run(), folder.evaluations()
    histories = defaultdict(list)
    for evaluation in evaluations:
        histories[evaluation["set"]].append(evaluation)
    improvements = [improvement(history[0], history[-1]) for history in histories.values()]

    settings = tomllib.loads(folder.config.read_text(encoding="utf-8"))
    verdict = None
    if "gate" in settings["evaluation"] and run["status"] == "succeeded":
        gate = Gate(**settings["evaluation"]["gate"])
        history = histories[gate.set or evaluations[0]["set"]]
        verdict = judge_gate(gate, history)

    return {
        "name": run["name"],
        "status": run["status"],
        "error": run.get("error"),
        "steps": len(folder.metrics()),
        "evaluations": [score(evaluation) for evaluation in evaluations],
        "improvement": improvements[0] if improvements else None,
        "improvements": [each for each in improvements if each],
        "gate": verdict,
        "tags": settings["tags"],
    }
