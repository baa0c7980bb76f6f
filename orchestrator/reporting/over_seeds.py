"""Intervals that allow for the choice of tasks and, given several runs, for the luck of a seed.

Where rollouts went unscored, an interval reaches from the case that they all had the lowest score
to the case that they all had the highest.
"""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist, fmean, variance

from orchestrator.reporting.readings import Reading
from orchestrator.reporting.statistics import (
    CONFIDENCE,
    Interval,
    mean_interval,
    paired_interval,
    student_quantile,
)

Estimate = tuple[float, Interval | None]


def mean_over_seeds(runs: Sequence[Reading]) -> Estimate:
    return _in_worst_case(_mean_over_seeds, runs)


def mean_of_models(runs: Sequence[Reading]) -> Estimate:
    """Of these very models, and so with no allowance for seeds."""
    return _in_worst_case(_mean_of_models, runs)


def difference_over_seeds(
    first: Sequence[Reading], second: Sequence[Reading], among: int = 2, comparisons: int = 1
) -> Estimate:
    """The second minus the first, paired by task. If the two were picked `among` more settings,
    or this is one of several `comparisons`, the interval holds for all at once (Bonferroni)."""
    confidence = 1 - (1 - CONFIDENCE) / (math.comb(among, 2) * comparisons)
    delta, interval = _difference(first, second, confidence)
    if not any(run.bounds for run in (*first, *second)):
        return delta, interval
    extremes = (
        _difference([r.at_bound(-s) for r in first], [r.at_bound(s) for r in second], confidence)
        for s in (-1, 1)
    )
    return delta, _spanning(interval, [each for _, each in extremes])


def _in_worst_case(
    estimate: Callable[[Sequence[Reading]], Estimate], runs: Sequence[Reading]
) -> Estimate:
    mean, interval = estimate(runs)
    if not any(run.bounds for run in runs):
        return mean, interval
    extremes = [estimate([run.at_bound(sign) for run in runs])[1] for sign in (-1, 1)]
    return mean, _spanning(interval, extremes)


def _spanning(scored: Interval | None, extremes: list[Interval | None]) -> Interval | None:
    ends = [end for interval in (scored, *extremes) for end in interval or ()]
    return (min(ends), max(ends)) if all(extremes) else None


def _mean_over_seeds(runs: Sequence[Reading]) -> Estimate:
    mean, tasks = fmean(run.value for run in runs), shared_tasks(runs)
    margin = _seed_margin([runs], tasks)
    if not tasks:
        return mean, (mean - margin, mean + margin) if margin else None
    scores = _task_means(runs, tasks)
    if runs[0].is_change:
        return mean, _widen(fmean(scores), paired_interval([0.0] * len(scores), scores), margin)
    interval = _widen(fmean(scores), mean_interval(scores), margin)
    if interval and min(scores) >= 0 and max(scores) <= 1:
        return mean, (max(0, interval[0]), min(1, interval[1]))
    return mean, interval


def _mean_of_models(runs: Sequence[Reading]) -> Estimate:
    mean, tasks = fmean(run.value for run in runs), shared_tasks(runs)
    return mean, mean_interval(_task_means(runs, tasks)) if tasks else None


def _difference(first: Sequence[Reading], second: Sequence[Reading], confidence: float) -> Estimate:
    if tasks := shared_tasks([*first, *second]):
        before, after = _task_means(first, tasks), _task_means(second, tasks)
        delta, interval = fmean(after) - fmean(before), paired_interval(before, after, confidence)
        return delta, _widen(delta, interval, _seed_margin([first, second], tasks, confidence))
    if any(run.by_task or math.isnan(run.value) for run in (*first, *second)):
        return math.nan, None  # no task was scored on both sides
    (a, around_a), (b, around_b) = _mean_over_seeds(first), _mean_over_seeds(second)
    if not around_a or not around_b:
        return b - a, None
    stretch = _normal_quantile(confidence) / _normal_quantile(CONFIDENCE)
    margin = stretch * math.hypot(around_a[1] - a, around_b[1] - b)
    return b - a, (b - a - margin, b - a + margin)


def shared_tasks(runs: Sequence[Reading]) -> list[str]:
    return [task for task in runs[0].by_task if all(task in run.by_task for run in runs)]


def _task_means(runs: Sequence[Reading], tasks: list[str]) -> list[float]:
    return [math.fsum(run.by_task[task] for run in runs) / len(runs) for task in tasks]


def _seed_margin(
    groups: Sequence[Sequence[Reading]], tasks: list[str], confidence: float = CONFIDENCE
) -> float:
    """From the spread of the runs' scores, pooled over the groups, less the part of that spread
    which the tasks' interval already holds."""
    freedom = sum(len(runs) - 1 for runs in groups)
    if not freedom or any(math.isnan(run.value) for runs in groups for run in runs):
        return 0.0
    spread = noise = 0.0
    for runs in (runs for runs in groups if len(runs) > 1):
        weight = (len(runs) - 1) / freedom
        means = [fmean(run.by_task[t] for t in tasks) if tasks else run.value for run in runs]
        spread += weight * variance(means)
        if len(tasks) > 1:
            usual, overall = _task_means(runs, tasks), fmean(means)
            residuals = (
                run.by_task[task] - mean - usual[index] + overall
                for run, mean in zip(runs, means, strict=True)
                for index, task in enumerate(tasks)
            )
            noise += sum(r * r for r in residuals) / (len(tasks) - 1) / len(tasks) / freedom
    share = sum(1 / len(runs) for runs in groups)
    t, z = student_quantile(freedom, confidence), _normal_quantile(confidence)
    return math.sqrt(max(0.0, t**2 * spread - z**2 * noise) * share)


def _normal_quantile(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)


def _widen(center: float, interval: Interval | None, margin: float) -> Interval | None:
    if interval is None or not margin:
        return interval
    low, high = interval
    return center - math.hypot(center - low, margin), center + math.hypot(high - center, margin)
