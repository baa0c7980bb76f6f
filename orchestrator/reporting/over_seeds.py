"""Intervals that allow for the choice of tasks and, given several runs, for the luck of a seed."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance

from orchestrator.reporting.objective import Reading
from orchestrator.reporting.statistics import (
    CONFIDENCE,
    Interval,
    Z,
    mean_interval,
    paired_interval,
    student_quantile,
)


def mean_over_seeds(runs: Sequence[Reading]) -> tuple[float, Interval | None]:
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


def mean_of_models(runs: Sequence[Reading]) -> tuple[float, Interval | None]:
    """Of these very models, and so with no allowance for seeds."""
    tasks = shared_tasks(runs)
    return fmean(run.value for run in runs), mean_interval(
        _task_means(runs, tasks)
    ) if tasks else None


def difference_over_seeds(
    first: Sequence[Reading], second: Sequence[Reading], may_pair: bool = True, among: int = 2
) -> tuple[float, Interval | None]:
    """The second minus the first, paired by task where they have tasks in common. If the two were
    picked `among` more settings, the interval holds for every pair at once, after Bonferroni."""
    confidence = 1 - (1 - CONFIDENCE) / math.comb(among, 2)
    tasks = shared_tasks([*first, *second]) if may_pair else []
    if tasks:
        before, after = _task_means(first, tasks), _task_means(second, tasks)
        delta = fmean(after) - fmean(before)
        interval = _stretch(delta, paired_interval(before, after), confidence)
        return delta, _widen(delta, interval, _seed_margin([first, second], tasks, confidence))
    (a, around_a), (b, around_b) = mean_over_seeds(first), mean_over_seeds(second)
    if not around_a or not around_b:
        return b - a, None
    below = math.hypot(b - around_b[0], around_a[1] - a)
    above = math.hypot(around_b[1] - b, a - around_a[0])
    return b - a, _stretch(b - a, (b - a - below, b - a + above), confidence)


def shared_tasks(runs: Sequence[Reading]) -> list[str]:
    return [task for task in runs[0].by_task if all(task in run.by_task for run in runs)]


def _task_means(runs: Sequence[Reading], tasks: list[str]) -> list[float]:
    return [fmean(run.by_task[task] for run in runs) for task in tasks]


def _seed_margin(
    groups: Sequence[Sequence[Reading]], tasks: list[str], confidence: float = CONFIDENCE
) -> float:
    """From the spread of the runs' scores, pooled over the groups, less the part of that spread
    which the tasks' interval already holds."""
    freedom = sum(len(runs) - 1 for runs in groups)
    if not freedom:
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


def _stretch(center: float, interval: Interval | None, confidence: float) -> Interval | None:
    if interval is None:
        return None
    factor = _normal_quantile(confidence) / Z
    return center + factor * (interval[0] - center), center + factor * (interval[1] - center)


def _widen(center: float, interval: Interval | None, margin: float) -> Interval | None:
    if interval is None:
        return None
    low, high = interval
    return center - math.hypot(center - low, margin), center + math.hypot(high - center, margin)
