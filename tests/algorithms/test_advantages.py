"""From rewards to advantages."""

import pytest

from orchestrator.algorithms.advantages import advantage_estimator
from orchestrator.records import Grade
from tests import tiny
from tests.trainers import advantages


@pytest.mark.parametrize(
    ("name", "size"), [("standardized", 0.865875), ("centered", 0.5), ("leave_one_out", 0.666667)]
)
def test_advantages(name, size):
    estimate = advantage_estimator(name)
    assert estimate([1, 0, 0, 1]) == pytest.approx([size, -size, -size, size], abs=1e-6)
    assert estimate([0.1] * 3) == [0, 0, 0]
    assert estimate([0.1 + 0.2, 0.3]) == [0, 0]


def test_a_kl_penalty_cannot_lift_a_failed_reply_above_the_others():
    group = [tiny.rollout([0], [7], reward=reward) for reward in (1.0, 0.0, 0.0)]
    group[2].grade = Grade.failed("crashed")
    found = advantages([group], {"advantage": "centered"}, kl=[[0.1], [0.3], [0.0]])
    assert found == pytest.approx([0.8, -0.4, -0.4])
