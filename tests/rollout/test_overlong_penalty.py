"""The penalty for replies that come close to the token limit."""

import pytest

from orchestrator.config.algorithm import OverlongPenalty
from orchestrator.rollout.overlong_penalty import penalize_overlong
from tests import tiny


@pytest.mark.parametrize(("length", "reward"), [(80, 1.0), (90, 0.5), (100, 0.0)])
def test_the_overlong_penalty(length, reward):
    rollout = tiny.rollout([0], [7] * length, reward=1.0)
    penalize_overlong(rollout, OverlongPenalty(buffer_tokens=20), max_new_tokens=100)
    assert rollout.grade.reward == reward
