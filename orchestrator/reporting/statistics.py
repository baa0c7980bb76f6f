"""Estimates with 95% intervals. The task is the unit: samples of one are not independent."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist, fmean

Interval = tuple[float, float]
CONFIDENCE = 0.95
Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
ROUNDING = 1e-12
# Among fewer tasks, the added ones would narrow the interval.
FEWEST_PADDED = 10


def mean_interval(scores: Sequence[float], confidence: float = CONFIDENCE) -> Interval | None:
    """Wilson's interval for all-or-nothing scores. For others, Student's falls short where few
    tasks score at all, so tasks are added at both extremes, after Agresti and Coull."""
    if full := _full_score(scores):
        return _wilson(scores.count(full) / len(scores), len(scores), full, confidence)
    if len(scores) < 2:
        return None
    least, most = min(scores), max(scores)
    if math.isclose(least, most, rel_tol=ROUNDING):
        return _unanimous(fmean(scores), len(scores), (min(0, least), max(1, most)), confidence)
    is_few = len(scores) < FEWEST_PADDED
    interval = (
        _student(scores, confidence) if is_few else _padded(scores, (least, most), 1.5, confidence)
    )
    return _within(interval, _limits(least, most))


def paired_interval(
    before: Sequence[float], after: Sequence[float], confidence: float = CONFIDENCE
) -> Interval | None:
    """For the mean of after minus before. Where some tasks are tied, the changes may be too few
    for Student's interval, so Agresti and Min's half a task each way is added."""
    differences = [late - early for early, late in zip(before, after, strict=True)]
    if len(differences) < 2:
        return None
    scores = [*before, *after]
    span = max(0, *scores) - min(0, *scores) or 1.0
    largest, noise = max(map(abs, differences)), ROUNDING * span
    if max(differences) - min(differences) <= noise:
        reach = largest if largest > noise else max(1.0, span)
        return _unanimous(fmean(differences), len(differences), (-reach, reach), confidence)
    if min(map(abs, differences)) > noise and not _full_score(scores):
        return _student(differences, confidence)
    return _within(_padded(differences, (-largest, largest), 0.5, confidence), (-span, span))


def pass_at(k: int, samples: int, passes: int) -> float:
    """The chance that k of these samples, drawn without replacement, hold a pass."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


def _full_score(scores: Sequence[float]) -> float | None:
    """The one positive value, such as a grader's weight, where every other score is 0."""
    values = set(scores)
    if values in ({0}, {1}):
        return 1.0
    return max(values) if len(values) == 2 and min(values) == 0 else None


def _wilson(rate: float, n: int, full: float, confidence: float) -> Interval:
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    center = (rate + z**2 / (2 * n)) / (1 + z**2 / n)
    margin = z * math.sqrt(rate * (1 - rate) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return full * max(0, min(rate, center - margin)), full * min(1, max(rate, center + margin))


def _student(values: Sequence[float], confidence: float) -> Interval:
    mean, freedom = fmean(values), len(values) - 1
    error = math.sqrt(fmean((v - mean) ** 2 for v in values) / freedom)
    margin = student_quantile(freedom, confidence) * error
    return mean - margin, mean + margin


def _padded(values: Sequence[float], ends: Interval, weight: float, confidence: float) -> Interval:
    """As if `weight` more tasks had been seen at each end."""
    padded, weights = [*values, *ends], [1.0] * len(values) + [weight, weight]
    mean = fmean(padded, weights)
    variance = fmean([(value - mean) ** 2 for value in padded], weights)
    margin = student_quantile(len(values) - 1, confidence) * math.sqrt(variance / sum(weights))
    return mean - margin, mean + margin


def _unanimous(value: float, n: int, ends: Interval, confidence: float) -> Interval:
    """No spread was seen, yet n draws can miss a share of tasks that lie at either end."""
    unseen = 1 - math.pow((1 - confidence) / 2, 1 / n)
    return value + unseen * (ends[0] - value), value + unseen * (ends[1] - value)


def _limits(least: float, most: float) -> Interval:
    """Scores that stop at exactly 0 or 1 are taken to go no further."""
    return 0.0 if least == 0 else -math.inf, 1.0 if most == 1 else math.inf


def _within(interval: Interval, limits: Interval) -> Interval:
    return max(interval[0], limits[0]), min(interval[1], limits[1])


@cache
def student_quantile(freedom: int, confidence: float = CONFIDENCE) -> float:
    """By bisection, since SciPy is too heavy a dependency for one number."""
    low, high = 0.0, math.pi / 2
    for _ in range(45):
        angle = (low + high) / 2
        low, high = (angle, high) if _central_mass(angle, freedom) < confidence else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _central_mass(angle: float, freedom: int) -> float:
    """P(|t| < sqrt(freedom) * tan(angle)), a finite series for whole degrees of freedom."""
    odd = freedom % 2
    total, term = 0.0, math.cos(angle) ** odd
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= (power + 1) / (power + 2) * math.cos(angle) ** 2
    series = math.sin(angle) * total
    return (angle + series) * 2 / math.pi if odd else series
