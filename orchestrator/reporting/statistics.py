"""Estimates with 95% intervals. The task is the unit: samples of one are not independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

Interval = tuple[float, float]
CONFIDENCE = 0.95
Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
# Fewer tasks than this all move the same way by chance more than 5 times in 100.
FEWEST_UNANIMOUS = 6


def mean_interval(scores: Sequence[float]) -> Interval | None:
    """Wilson's interval for all-or-nothing scores, and otherwise Student's."""
    if not (full := _full_score(scores)):
        return _student(scores)
    n, rate = len(scores), scores.count(full) / len(scores)
    center = (rate + Z**2 / (2 * n)) / (1 + Z**2 / n)
    margin = Z * math.sqrt(rate * (1 - rate) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return full * max(0, min(rate, center - margin)), full * min(1, max(rate, center + margin))


def paired_interval(before: Sequence[float], after: Sequence[float]) -> Interval | None:
    """For the mean of after minus before. All-or-nothing scores get Bonett and Price's interval,
    which unlike Student's doesn't claim certainty when a few tasks all move the same way."""
    differences = [late - early for early, late in zip(before, after, strict=True)]
    if not (full := _full_score([*before, *after])):
        is_uniform = math.isclose(min(differences), max(differences))
        return None if is_uniform and len(differences) < FEWEST_UNANIMOUS else _student(differences)
    n = len(differences) + 2
    gained, lost = (differences.count(full) + 1) / n, (differences.count(-full) + 1) / n
    margin = Z * math.sqrt((gained + lost - (gained - lost) ** 2) / n)
    return full * max(-1, gained - lost - margin), full * min(1, gained - lost + margin)


def pass_at(k: int, samples: int, passes: int) -> float:
    """The chance that k of these samples, drawn without replacement, hold a pass."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


def _full_score(scores: Sequence[float]) -> float | None:
    """The one positive value, such as a grader's weight, where every other score is 0."""
    values = set(scores)
    if values in ({0}, {1}):
        return 1.0
    return max(values) if len(values) == 2 and min(values) == 0 else None


def _student(values: Sequence[float]) -> Interval | None:
    if len(values) < 2:
        return None
    margin = student_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - margin, fmean(values) + margin


def student_quantile(freedom: int) -> float:
    """By bisection, since SciPy is too heavy a dependency for one number."""
    low, high = 0.0, math.pi / 2
    for _ in range(45):
        angle = (low + high) / 2
        low, high = (angle, high) if _central_mass(angle, freedom) < CONFIDENCE else (low, angle)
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
