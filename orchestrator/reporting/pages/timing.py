"""Where a run's time went."""

from typing import Any

from orchestrator.reporting.stages import StageHistory

TRAINING_PHASES = {
    "scoring without gradients": "scoring",
    "forward": "forward",
    "backward": "backward",
    "optimiser": "optimizer",
    "publishing": "publishing",
}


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
    def total(phase: str) -> float:
        return sum(line.get(f"{phase}_seconds", 0.0) for line in stage.metrics)

    training = total("step" if stage.kind == "sft" else "training")
    if not all("forward_seconds" in line for line in stage.metrics):  # an older rlrun's steps
        return {"sampling and grading": total("sampling"), "training": training}
    parts = {label: total(phase) for label, phase in TRAINING_PHASES.items()}
    # Sampling that runs ahead generates during training too, which costs no time.
    generating = min(total("generating"), total("sampling"))
    return {
        "generating": generating,
        "environments and graders": total("sampling") - generating,
        **parts,
        "rest of training": training - sum(parts.values()),
    }
