"""Coverage of the intervals that compare settings, on simulated runs with a known truth."""

import random
from statistics import fmean

import pytest

from orchestrator.reporting.evaluations import TaskScores, difference_over_seeds, mean_over_seeds

TASKS, ROUNDS = 100, 1000


def runs(rng, difficulties, mean, seeds, seed_spread):
    """Each seed shifts the chance of solving every task."""
    for _ in range(seeds):
        luck = rng.gauss(0, seed_spread)
        scores = {
            n: float(rng.random() < mean + luck + each) for n, each in enumerate(difficulties)
        }
        yield TaskScores(fmean(scores.values()), scores)


def coverage(seeds, seed_spread, rounds=ROUNDS):
    rng, means, differences = random.Random(0), [], []
    for _ in range(rounds):
        difficulties = [rng.uniform(-0.2, 0.2) for _ in range(TASKS)]
        a, b = (list(runs(rng, difficulties, mean, seeds, seed_spread)) for mean in (0.45, 0.55))
        (_, around_mean), (_, around_difference) = mean_over_seeds(a), difference_over_seeds(a, b)
        means.append(around_mean[0] <= 0.45 <= around_mean[1])
        differences.append(around_difference[0] <= 0.1 <= around_difference[1])
    return fmean(means), fmean(differences)


@pytest.mark.parametrize(("seeds", "seed_spread"), [(1, 0), (2, 0), (2, 0.1), (3, 0.05), (5, 0.1)])
def test_the_intervals_cover_the_truth_also_where_seeds_differ(seeds, seed_spread):
    most = 0.97 if seeds == 1 or seed_spread == 0.1 else 0.995
    assert all(0.93 <= share <= most for share in coverage(seeds, seed_spread))


def test_a_metric_without_tasks_needs_several_seeds():
    one, two = [TaskScores(3.0, {})], [TaskScores(1.0, {}), TaskScores(2.0, {})]
    assert mean_over_seeds(one) == (3.0, None)
    assert mean_over_seeds(two)[1] == pytest.approx((1.5 - 6.353, 1.5 + 6.353), abs=1e-3)
    assert difference_over_seeds(one, two) == (-1.5, None)


def test_a_gain_has_the_paired_interval_and_equal_values_claim_no_certainty():
    changes = dict.fromkeys(range(100), 0.0) | {0: 1.0, 1: 1.0}
    assert mean_over_seeds([TaskScores(0.02, changes, is_change=True)])[1][0] < 0
    assert mean_over_seeds([TaskScores(4.0, {})] * 2) == (4.0, None)


def test_among_many_equal_settings_one_is_seldom_called_worse_than_the_best():
    rng, false_alarms = random.Random(0), 0
    for _ in range(100):
        difficulties = [rng.uniform(-0.2, 0.2) for _ in range(TASKS)]
        settings = [list(runs(rng, difficulties, 0.5, 3, 0.05)) for _ in range(8)]
        best = max(settings, key=lambda each: fmean(run.value for run in each))
        intervals = (difference_over_seeds(best, each, among=8)[1] for each in settings)
        false_alarms += any(high < 0 for _, high in intervals)
    assert false_alarms <= 5
