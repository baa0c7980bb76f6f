"""Where a run's time went."""

from typing import Any

from orchestrator.reporting.stages import StageHistory


def time_spent(run: dict[str, Any], stages: dict[str, StageHistory]) -> dict[str, float]:
    """Seconds by activity, in the order of the jobs. Outside its steps, a job counts only once it
    has finished, and only its last attempt."""
    jobs = {name: job["job_seconds"] for name, job in run["finished_jobs"].items()}
    spent: dict[str, float] = {}
    for name in dict.fromkeys([*jobs, *stages]):
        if name in stages and stages[name].metrics:
            parts = _step_seconds(stages[name])
            parts["loading, saving, evaluating"] = jobs.get(name, 0) - sum(parts.values())
            spent |= {f"{name}: {part}": seconds for part, seconds in parts.items()}
        else:
            spent[name] = jobs.get(name, 0)
    return {activity: seconds for activity, seconds in spent.items() if seconds > 0}


def _step_seconds(stage: StageHistory) -> dict[str, float]:
    keys = {"sampling and grading": "sampling_seconds", "training": "training_seconds"}
    if stage.kind == "sft":
        keys = {"training": "step_seconds"}
    return {part: sum(line[key] for line in stage.metrics) for part, key in keys.items()}
