"""Confidence intervals for a mean score and for a paired difference.

The task is the unit, because the samples of one task are not independent. Tasks that are not
independent either, such as the questions about one image, can be given as clusters.

Every interval is a score interval, like Wilson's for a proportion: a mean is ruled out by the
variance that the scores would have if it were the true one. See `_margin`.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache
from statistics import fmean

Interval = tuple[float, float]
Clusters = Sequence[Hashable]
"""The cluster of each task. If it is empty, every task is its own."""
CONFIDENCE = 0.95
ROUNDING = 1e-12
# These two were chosen by simulation, with tests/benchmarks/interval_coverage.py.
UNSEEN_TASKS = 0.1
"""The weight, in tasks, of a value at the end of the range that the sample may have missed."""
UNSEEN_REACH = 4
"""Where the range is unknown, it ends this many times as far from the mean as the sample does."""


def mean_interval(
    scores: Sequence[float], confidence: float = CONFIDENCE, clusters: Clusters = ()
) -> Interval | None:
    """Returns the interval of the mean score, or None for a single score that is not 0 or 1."""
    if len(scores) < 2 and set(scores) not in ({0}, {1}):
        return None
    mean, least, most = fmean(scores), min(scores), max(scores)
    below, above = [mean - score for score in scores], [score - mean for score in scores]
    bounds = _bounds(scores)
    if bounds or math.isclose(least, most, rel_tol=ROUNDING):
        lowest, highest = min(0, least), max(1, most)
    else:
        lowest = max(mean - UNSEEN_REACH * max(below), 0 if least >= 0 else -math.inf)
        highest = max(mean + UNSEEN_REACH * max(above), 1)
    low = mean - _margin(below, mean - lowest, confidence, clusters)
    high = mean + _margin(above, highest - mean, confidence, clusters)
    return max(low, 0.0 if least >= 0 else low), min(high, bounds[1] if bounds else high)


def paired_interval(
    before: Sequence[float],
    after: Sequence[float],
    confidence: float = CONFIDENCE,
    clusters: Clusters = (),
) -> Interval | None:
    """Returns the interval of the mean of after minus before, or None for a single task."""
    changes = [
        0.0 if math.isclose(early, late, rel_tol=ROUNDING, abs_tol=ROUNDING) else late - early
        for early, late in zip(before, after, strict=True)
    ]
    if len(changes) < 2:
        return None
    scores = [*before, *after]
    span = max(1.0, max(scores) - min(scores))
    limit = span if _bounds(scores) else math.inf
    fall = _highest_change([-change for change in changes], span, limit, confidence, clusters)
    return -fall, _highest_change(changes, span, limit, confidence, clusters)


def pass_at(k: int, samples: int, passes: int) -> float:
    """Returns the chance that k of these samples, drawn without replacement, include a pass."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


def _bounds(scores: Sequence[float]) -> Interval | None:
    """Returns the scores' range if it is known: they lie within 0 and 1, or are all either 0 or one
    higher value.
    """
    most = max(scores)
    is_bounded = min(scores) >= 0 and (most <= 1 or set(scores) == {0, most})
    return (0.0, max(1.0, most)) if is_bounded else None


def _highest_change(
    changes: list[float], span: float, limit: float, confidence: float, clusters: Clusters
) -> float:
    """The upper end of the interval of a mean change, which can't exceed `limit`.

    The end that faces zero decides whether anything changed. If nothing did, each change could as
    well have had the other sign, so that end allows for the changes seen, turned around. It does
    not allow for the whole `span` of the scores, or a small and steady change could never show.
    """
    mean = fmean(changes)
    deviations = [change - mean for change in changes]
    if mean >= 0:
        # At the least slope, the mean square of the changes stays as it is.
        reach = min(limit - mean, max(span - mean, UNSEEN_REACH * max(deviations)))
        margin = _margin(deviations, reach, confidence, clusters, least_slope=-2 * mean)
        return min(limit, mean + margin)
    # Half a task is Agresti and Min's choice. The variance must not shrink on the way to zero, or
    # a single task that changed would prove a change.
    reach = max(map(abs, changes)) - mean
    margin = _margin(deviations, reach, confidence, clusters, weight=0.5, least_slope=0)
    return min(limit, mean + margin)


def _margin(
    deviations: list[float],
    reach: float,
    confidence: float,
    clusters: Clusters,
    weight: float = UNSEEN_TASKS,
    least_slope: float = -math.inf,
) -> float:
    """How far above the sample's mean the true one may be, if values can lie `reach` above it.

    A higher mean comes with another variance, which Student's interval overlooks. The sample's
    skew gives the slope of the variance against the mean. But a sample with little spread may have
    missed a long tail, and then the slope is that of moving some tasks to the end of the range.
    The two slopes are averaged by what the sample, and `weight` tasks at that end, add to the sum
    of squares. For scores of 0 and 1 both are 1 - 2p, as in Wilson's interval.

    The margin m solves n * m**2 = t**2 * (variance + slope * m - unseen_share * m**2).
    With clusters, n is the effective sample size, and t goes by their number.
    """
    n = len(deviations)
    squares = math.fsum(deviation**2 for deviation in deviations)
    unseen = weight * reach**2
    if not (total := squares + unseen):
        return 0.0
    seen_slope = math.fsum(deviation**3 for deviation in deviations) / squares if squares else 0.0
    unseen_slope = reach - squares / n / reach if reach > 0 else 0.0
    unseen_share = unseen / total
    slope = (1 - unseen_share) * max(seen_slope, least_slope) + unseen_share * unseen_slope
    size = n / _design_effect(deviations, clusters, unseen_share) if clusters else n
    t_squared = student_quantile(len(set(clusters)) or n, confidence) ** 2
    a, b, c = size / t_squared + unseen_share, slope, squares / max(1, n - 1)
    return (b + math.sqrt(b**2 + 4 * a * c)) / (2 * a)


def _design_effect(deviations: list[float], clusters: Clusters, unseen_share: float) -> float:
    """The variance of the mean, as a multiple of what it would be with independent tasks. What the
    sample has not shown is taken to strike whole clusters."""
    members = defaultdict(list)
    for cluster, deviation in zip(clusters, deviations, strict=True):
        members[cluster].append(deviation)
    n, count = len(deviations), len(members)
    worst = sum(len(own) ** 2 for own in members.values()) / n
    if count == 1 or not (squares := math.fsum(each**2 for each in deviations)):
        return worst
    between = math.fsum(math.fsum(own) ** 2 for own in members.values()) * count / (count - 1)
    seen = max(1.0, between / (squares * n / (n - 1)))
    return (1 - unseen_share) * seen + unseen_share * worst


@cache
def student_quantile(freedom: int, confidence: float = CONFIDENCE) -> float:
    """Finds Student's t quantile by bisection, since SciPy is too heavy for one number."""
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
