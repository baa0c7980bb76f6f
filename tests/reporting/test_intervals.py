"""The intervals against simulations with a known truth."""

from functools import partial

import pytest

from orchestrator.reporting.confidence_intervals import mean_interval, paired_interval
from tests.benchmarks.interval_coverage import (
    REWARDS,
    SHAPES,
    cluster_coverage,
    mean_coverage,
    paired_coverage,
    shape_coverage,
)


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("reward", REWARDS)
def test_a_mean_is_covered_93_to_97_times_in_100(reward, rate):
    assert 93 <= mean_coverage(reward, 128, rate, trials=2000).coverage <= 97


@pytest.mark.parametrize("reward", REWARDS)
def test_a_paired_difference_is_covered_93_to_97_times_in_100(reward):
    assert 93 <= paired_coverage(reward, 128, (0.1, 0.15), trials=2000).coverage <= 97


@pytest.mark.parametrize("rate", [0.02, 0.98])
@pytest.mark.parametrize("reward", REWARDS)
def test_a_mean_near_either_end_is_covered_on_30_tasks(reward, rate):
    assert mean_coverage(reward, 30, rate, trials=2000).coverage >= 93


@pytest.mark.parametrize("tasks", [10, 30])
@pytest.mark.parametrize("shape", SHAPES)
def test_skewed_scores_and_their_changes_are_covered_on_few_tasks(shape, tasks):
    assert min(each.coverage for each in shape_coverage(shape, tasks, trials=2000)) >= 93


def test_all_or_nothing_scores_on_many_tasks_get_wilsons_interval():
    assert mean_interval([1] * 50 + [0] * 450) == pytest.approx((0.0767, 0.1294), abs=3e-4)


def test_a_small_and_steady_change_shows():
    before = [0.4 + task / 100 for task in range(20)]
    after = [score + 0.01 + task % 3 / 200 for task, score in enumerate(before)]
    assert paired_interval(before, after)[0] > 0 > paired_interval(after, before)[1]


@pytest.mark.parametrize("tasks", [30, 500])
def test_among_tasks_that_are_tied_it_takes_five_gains(tasks):
    four, five = ([1] * gains + [0] * (tasks - gains) for gains in (4, 5))
    assert paired_interval([0] * tasks, four)[0] < 0 < paired_interval([0] * tasks, five)[0]


def test_a_higher_confidence_widens_both_ends():
    scores = [0.2, 0.5, 0.9, 0.4] * 10
    for interval in (partial(mean_interval, scores), partial(paired_interval, [0.5] * 40, scores)):
        (low, high), (lower, higher) = interval(), interval(confidence=0.9995)
        assert lower < low < high < higher


@pytest.mark.parametrize("score", [0, 1, 0.1, 0.1 + 0.2, -1, 5])
@pytest.mark.parametrize("n", [2, 100])
def test_scores_without_any_spread_still_leave_doubt(score, n):
    scores = [round(score, 9), *[score] * (n - 1)]  # equal but for rounding
    low, high = mean_interval(scores)
    assert low <= score <= high
    assert high - low > 1 / n
    low, high = paired_interval(scores, scores[::-1])
    assert low < -1 / n < 1 / n < high


def test_identical_scores_before_and_after_leave_doubt():
    scores = [0.13, 0.4, 0.97] * 10
    assert paired_interval(scores, scores) == pytest.approx((-0.122, 0.122), abs=1e-3)


@pytest.mark.parametrize("gain", [1, 0.05])
def test_it_takes_six_tasks_that_all_gain_alike_as_in_a_sign_test(gain):
    assert paired_interval([0] * 5, [gain] * 5)[0] < 0 < paired_interval([0] * 6, [gain] * 6)[0]


def test_a_pass_rate_stays_between_0_and_1():
    assert mean_interval([0, 0, 0.25, 1])[0] == 0
    assert mean_interval([1, 1, 0.75, 0])[1] == 1


def test_questions_about_few_images_are_covered_only_as_clusters():
    told, untold = (cluster_coverage(10, 20, (0.5, 0.5), 300, is_told) for is_told in (True, False))
    assert min(each.coverage for each in told) >= 92
    assert max(each.coverage for each in untold) < 70
