"""The verdict on simulated runs with a known truth."""

import pytest

from tests.benchmarks.verdict_rates import slice_rates, verdict_rates


@pytest.mark.parametrize(("sets", "graders", "trials"), [(1, 10, 150), (10, 1, 150), (5, 2, 100)])
def test_a_run_in_which_nothing_got_worse_is_seldom_called_mixed(sets, graders, trials):
    rates = verdict_rates(sets, graders, 40, trials, gain=0.4)
    assert rates["mixed"] + rates["worse"] <= 0.05


def test_one_of_many_unchanged_slices_is_seldom_called_worse():
    assert slice_rates(8, 128, 150, gain=0.4) <= 0.05


def test_a_real_fall_is_found_among_slices():
    assert slice_rates(4, 256, 20, gain=0.4, fall=0.4) >= 0.9


def test_a_run_in_which_nothing_changed_is_seldom_called_better():
    assert verdict_rates(10, 1, 40, 200)["better"] <= 0.05


@pytest.mark.parametrize(("sets", "graders"), [(1, 10), (10, 1)])
def test_a_real_fall_is_found_among_many_scores(sets, graders):
    assert verdict_rates(sets, graders, 128, 20, gain=0.4, fall=0.3)["mixed"] >= 0.9
