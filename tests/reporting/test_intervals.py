"""The intervals against simulations with a known truth."""

import pytest

from orchestrator.reporting.statistics import mean_interval, paired_interval
from tests.benchmarks.interval_coverage import REWARDS, mean_coverage, paired_coverage


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("reward", REWARDS)
def test_a_mean_is_covered_93_to_97_times_in_100(reward, rate):
    assert 93 <= mean_coverage(reward, 128, rate, trials=2000) <= 97


@pytest.mark.parametrize("reward", REWARDS)
def test_a_paired_difference_is_covered_93_to_97_times_in_100(reward):
    assert 93 <= paired_coverage(reward, 128, (0.1, 0.15), trials=2000) <= 97


@pytest.mark.parametrize("rate", [0.02, 0.98])
def test_several_samples_of_tasks_that_nearly_all_go_one_way_are_covered(rate):
    assert 93 <= mean_coverage("0 or 1, 16 samples", 128, rate, trials=2000) <= 97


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
    assert paired_interval(scores, scores) == pytest.approx((-0.116, 0.116), abs=1e-3)


@pytest.mark.parametrize("gain", [1, 0.05])
def test_it_takes_six_tasks_that_all_gain_alike_as_in_a_sign_test(gain):
    assert paired_interval([0] * 5, [gain] * 5)[0] < 0 < paired_interval([0] * 6, [gain] * 6)[0]


def test_a_pass_rate_stays_between_0_and_1():
    assert mean_interval([0] * 30 + [0.25, 0.5])[0] == 0
    assert mean_interval([1] * 30 + [0.25, 0.5])[1] == 1
