"""Turns the rewards of a group of rollouts into advantages."""

import logging
import math
import statistics
from collections.abc import Callable, Sequence
from itertools import repeat

from orchestrator.algorithms.advantage_source import Advantages, AdvantageSource, StepBatch
from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.errors import RunError
from orchestrator.plugins import load_function
from orchestrator.records import Group, Rollout, rewards_differ

log = logging.getLogger(__name__)

AdvantageEstimator = Callable[[list[float]], list[float]]
STD_EPSILON = 1e-4


def centered(rewards: list[float]) -> list[float]:
    """Subtracts the group's mean, as in Dr. GRPO."""
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def standardized(rewards: list[float]) -> list[float]:
    """Subtracts the mean and divides by the standard deviation, as in GRPO."""
    scale = statistics.stdev(rewards) + STD_EPSILON
    return [advantage / scale for advantage in centered(rewards)]


def leave_one_out(rewards: list[float]) -> list[float]:
    """Subtracts the mean of the other rewards, as in RLOO."""
    scale = len(rewards) / (len(rewards) - 1)
    return [advantage * scale for advantage in centered(rewards)]


ESTIMATORS = {"centered": centered, "standardized": standardized, "leave_one_out": leave_one_out}


def advantage_estimator(name: str) -> AdvantageEstimator:
    """Loads the estimator that `algorithm.advantage` names. A group whose rewards are all equal
    gets zeros without the estimator being called."""
    estimator = ESTIMATORS.get(name) or load_function(name)

    def estimate(rewards: list[float]) -> list[float]:
        if not rewards_differ(rewards):
            return [0.0] * len(rewards)
        advantages = [float(advantage) for advantage in estimator(rewards)]
        if len(advantages) != len(rewards) or not all(map(math.isfinite, advantages)):
            raise RunError(f"{name} must return one finite number per reward, not {advantages}")
        return advantages

    return estimate


def comparable_groups(groups: Sequence[Group]) -> list[list[Rollout]]:
    """A group needs at least two rewards for a baseline."""
    return [group.trainable for group in groups if len(group.trainable) > 1]


def with_failures_lowest(group: Sequence[Rollout], rewards: list[float]) -> list[float]:
    """A failed reply has the lowest reward, and nothing that adjusts rewards, such as a KL penalty,
    may lift it above the others."""
    lowest = min(rewards)
    return [
        lowest if rollout.grade.status == "failed" else reward
        for rollout, reward in zip(group, rewards, strict=True)
    ]


class GroupBaseline(AdvantageSource):
    """Gives all tokens of a rollout one advantage, from the rewards of its group."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self._estimate = advantage_estimator(config.advantage)
        self._has_warned = False

    async def estimate(self, batch: StepBatch) -> Advantages:
        groups = comparable_groups(batch.groups)
        kls = await batch.kl_penalties(groups)
        penalties = (each.total for each in kls) if kls else repeat(0.0)
        by_rollout: list[tuple[Rollout, float]] = []
        for group in groups:
            rewards = [reward - next(penalties) for reward in Group(group).rewards]
            advantages = self._estimate(with_failures_lowest(group, rewards))
            by_rollout += zip(group, advantages, strict=True)
        if not self._has_warned and any(t.token_rewards for r, _ in by_rollout for t in r.turns):
            self._has_warned = True
            log.warning(
                "the environment rewards single tokens, but only their sum is learned from; to "
                'credit each token, set algorithm.credit = "turn"'
            )
        return Advantages(by_rollout)

    def has_signal(self, group: Group) -> bool:
        return group.has_signal
