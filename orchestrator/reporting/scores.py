"""Scores from the lines of `evaluations.jsonl`, which hold each task's rewards."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from orchestrator.records import Group
from orchestrator.reporting.metrics import rollout_metrics
from orchestrator.reporting.statistics import mean_interval, paired_interval, pass_at

Evaluation = dict[str, Any]


def evaluation_record(
    set_name: str,
    step: int,
    groups: Sequence[Group],
    pass_reward: float,
    weights: dict[str, float] | None = None,
) -> Evaluation:
    metrics = rollout_metrics(groups)
    return {
        "set": set_name,
        "step": step,
        "samples": len(groups[0].rollouts),
        "pass_reward": pass_reward,
        **{key: metrics[key] for key in ("errors", "error_rate", "truncated_rate", "components")},
        "mean_tokens": metrics["completion_tokens"] / metrics["rollouts"],
        **{key: metrics[key] for key in ("turns_mean", "tool_calls_mean", "stop_reasons")},
        "rewards": {group.rollouts[0].task_id: group.rewards for group in groups},
    }


def score(evaluation: Evaluation) -> dict[str, Any]:
    means = list(task_means(evaluation).values())
    mean = fmean(means) if means else None
    scored = {
        "set": evaluation["set"],
        "step": evaluation["step"],
        "mean_reward": mean,
        "n": len(means),
        "ci95": mean_interval(means),
    }
    if evaluation["samples"] > 1:
        scored |= {"avg_at_k": mean, "pass_at_k": _pass_rates(evaluation)}
    return scored | {key: value for key, value in evaluation.items() if key != "rewards"}


def by_set(evaluations: Iterable[Evaluation]) -> dict[str, list[Evaluation]]:
    histories: dict[str, list[Evaluation]] = {}
    for evaluation in sorted(evaluations, key=lambda each: each["step"]):
        histories.setdefault(evaluation["set"], []).append(evaluation)
    return histories


def improvement(first: Evaluation, last: Evaluation) -> dict[str, Any] | None:
    """Over the tasks that have a score both times."""
    early, late = task_means(first), task_means(last)
    shared = [task for task in early if task in late]
    if first is last or not shared:
        return None
    before, after = [early[task] for task in shared], [late[task] for task in shared]
    return {
        "delta": fmean(after) - fmean(before),
        "ci95": paired_interval(before, after),
        "set": first["set"],
        "n": len(shared),
        "before": fmean(before),
        "after": fmean(after),
        "from_step": first["step"],
        "to_step": last["step"],
    }


def reaches(value: float, threshold: float) -> bool:
    """Allows for rounding: weights of 0.7, 0.2 and 0.1 add up to a hair under 1."""
    return value >= threshold or math.isclose(value, threshold)


def task_means(evaluation: Evaluation) -> dict[str, float]:
    return {task: fmean(rewards) for task, rewards in evaluation["rewards"].items() if rewards}


def _pass_rates(evaluation: Evaluation) -> dict[str, float]:
    """For powers of two and for all samples, over the tasks that have k scored ones."""
    samples, threshold = evaluation["samples"], evaluation["pass_reward"]
    counts = [
        (len(rewards), sum(reaches(reward, threshold) for reward in rewards))
        for rewards in evaluation["rewards"].values()
    ]
    rates = {}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        if chances := [pass_at(k, scored, passes) for scored, passes in counts if scored >= k]:
            rates[str(k)] = fmean(chances)
    return rates
