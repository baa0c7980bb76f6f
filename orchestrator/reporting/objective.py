"""The one number that runs are compared by, and the tasks' shares of it."""

from statistics import fmean
from typing import NamedTuple

from orchestrator.config.sweep import Objective
from orchestrator.reporting.scores import Evaluation, by_set, reaches, task_means
from orchestrator.reporting.stages import stage_histories
from orchestrator.store.run_folder import RunFolder


class Reading(NamedTuple):
    value: float
    by_task: dict[str, float]
    """Empty for a metric that is not kept for each task."""
    set: str | None = None
    attempted: tuple[str, ...] = ()
    error_rate: float = 0.0
    is_change: bool = False


def readings(folder: RunFolder, objective: Objective) -> dict[int, Reading]:
    """By step, over all stages."""
    if objective.metric == "validation_loss":
        stages = stage_histories(folder).values()
        losses = ((s.first_step, s.validation_losses) for s in stages)
        return {first + n: Reading(loss, {}) for first, own in losses for n, loss in own.items()}
    histories = by_set(folder.results.evaluations())
    history = histories.get(objective.set or next(iter(histories), ""), [])
    found = {each["step"]: _reading(each, history[0], objective) for each in history}
    return {step: reading for step, reading in found.items() if reading}


def objective_curve(folder: RunFolder, objective: Objective) -> dict[int, float]:
    return {step: reading.value for step, reading in readings(folder, objective).items()}


def _reading(evaluation: Evaluation, first: Evaluation, objective: Objective) -> Reading | None:
    scores = task_means(evaluation)
    if objective.metric == "improvement":
        before = task_means(first)
        scores = {task: score - before[task] for task, score in scores.items() if task in before}
    elif objective.metric == "pass_at_k":
        bar, rewards = evaluation["pass_reward"], evaluation["rewards"]
        scores = {task: float(any(reaches(r, bar) for r in rewards[task])) for task in scores}
    about = evaluation["set"], tuple(evaluation["rewards"]), evaluation["error_rate"]
    if objective.metric in ("mean_tokens", "truncated_rate"):
        return Reading(evaluation[objective.metric], {}, *about)
    is_change = objective.metric == "improvement"
    return Reading(fmean(scores.values()), scores, *about, is_change) if scores else None
