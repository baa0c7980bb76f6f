"""The one number that runs are compared by, at each step of a run."""

import math
from collections.abc import Mapping

from orchestrator.config.sweep import Objective
from orchestrator.reporting.readings import History, Reading, grader_names, last_readings
from orchestrator.reporting.scores import by_set, read_evaluations
from orchestrator.reporting.stages import stage_histories
from orchestrator.store.run_folder import RunFolder


def readings(folder: RunFolder, objective: Objective) -> dict[int, Reading]:
    """By step, over all stages."""
    if objective.metric == "validation_loss":
        stages = stage_histories(folder).values()
        losses = ((s.first_step, s.validation_losses) for s in stages)
        return {first + n: Reading(loss, {}) for first, own in losses for n, loss in own.items()}
    history = objective_history(by_set(read_evaluations(folder)), objective)
    if not history or objective.grader not in (None, *grader_names(history)):
        return {}
    found = objective_readings([(history[0], each) for each in history], objective)
    pairs = zip(history, found, strict=True)
    return {each["step"]: reading for each, reading in pairs if not math.isnan(reading.value)}


def objective_curve(folder: RunFolder, objective: Objective) -> dict[int, float]:
    """In the worst case for what went unscored, since trials are stopped and proposed by it."""
    found = readings(folder, objective).items()
    return {step: reading.at_bound(-objective.sign).value for step, reading in found}


def objective_history(histories: Mapping[str, History], objective: Objective) -> History:
    return histories.get(objective.set or next(iter(histories), ""), [])


def objective_readings(histories: list[History], objective: Objective) -> list[Reading]:
    metric = "mean_reward" if objective.grader else objective.metric
    return last_readings(histories, metric, objective.grader)
