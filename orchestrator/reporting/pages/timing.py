"""Where a run's time went."""

from datetime import datetime
from typing import Any

from orchestrator.reporting.stages import StageHistory


def time_spent(run: dict[str, Any], stages: dict[str, StageHistory]) -> dict[str, float]:
    """Seconds by activity, in the order of the jobs. Outside its steps, a job counts only once it
    has finished, and only its last attempt."""
    jobs = _job_seconds(run)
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
    parts: dict[str, float] = {}
    for line in stage.metrics:
        if "sampling_seconds" in line:
            own = {"sampling and grading": "sampling_seconds", "training": "training_seconds"}
        else:
            own = {"training" if stage.kind == "sft" else "sampling and training": "step_seconds"}
        for part, key in own.items():
            parts[part] = parts.get(part, 0) + line[key]
    return parts


def _job_seconds(run: dict[str, Any]) -> dict[str, float]:
    """An older folder has only the time at which each job finished."""
    marks = [run["started_at"], *(resume["at"] for resume in run["resumes"])]
    seconds = {}
    for name, job in run["finished_jobs"].items():
        end = job["finished_at"]
        start = max((mark for mark in marks if mark <= end), default=end)
        between = datetime.fromisoformat(end) - datetime.fromisoformat(start)
        seconds[name] = job.get("job_seconds", between.total_seconds())
        marks.append(end)
    return seconds
