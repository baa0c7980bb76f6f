"""The settings that a search proposes."""

import math

import pytest

from orchestrator.config.sweep import Search
from orchestrator.planning.sweep_trials import SweepAxis
from orchestrator.sweeps.preparation import prepare_sweep
from orchestrator.sweeps.search import propose

SEARCH = '[sweep.search.ranges]\n"algorithm.kl_coef" = { low = 0.1, high = 0.9 }'


@pytest.mark.extras
def test_proposals_are_seeded_within_their_ranges_and_tpe_learns():
    ranges = [
        SweepAxis("rate", {"low": 1e-6, "high": 1e-2, "log": True}, ()),
        SweepAxis("steps", {"low": 1, "high": 9}, ()),
        SweepAxis("lora", [False, {"rank": 2}], ()),
    ]

    def distances(method):
        scores = []
        for number in range(40):
            setting = propose(Search(method=method), ranges, number, scores)
            assert 1e-6 <= setting["rate"] <= 1e-2
            assert setting["steps"] in range(1, 10)
            assert setting["lora"] in ranges[2].values
            scores.append((setting, -abs(math.log10(setting["rate"]) + 5)))
        return [-score for _, score in scores]

    learned = distances("tpe")
    assert learned == distances("tpe")
    assert sum(learned[20:]) < sum(distances("random")[20:]) / 2


@pytest.mark.extras
def test_a_search_has_its_own_seed_length_and_random_start(sweep_config):
    def known(*settings):
        prepared = prepare_sweep(
            sweep_config(SEARCH), [f"sweep.search.{each}" for each in settings], "plan"
        )
        return [prepared.plan(trial)[0].algorithm.kl_coef for trial in prepared.known_trials()]

    drawn = known("method=random", "trials=3", "random_trials=1")  # that last one only warns
    assert (len(drawn), known("random_trials=2")) == (3, drawn[:2])
    assert not set(known("seed=1", "random_trials=2")) & set(drawn)
