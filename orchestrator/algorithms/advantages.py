"""Turns the rewards of a group of rollouts into advantages."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import repeat

from orchestrator.algorithms.advantage_source import Advantages, AdvantageSource, StepBatch
from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.errors import RunError
from orchestrator.plugins import load_function
from orchestrator.records import Group, Rollout, rewards_differ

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


def assign_advantages(
    groups: Sequence[list[Rollout]],
    estimate: AdvantageEstimator,
    kl_penalties: Sequence[float] | None = None,
) -> None:
    """Sets the advantage of each rollout, all of which must have a reward. `kl_penalties` has one
    value for each rollout of all groups, which is subtracted from its reward."""
    penalties = repeat(0.0) if kl_penalties is None else iter(kl_penalties)
    for group in groups:
        rewards = [reward - next(penalties) for reward in Group(group).rewards]
        # A small KL penalty must not lift a reply that failed above the others.
        lowest = min(rewards)
        rewards = [
            lowest if rollout.grade.status == "failed" else reward
            for rollout, reward in zip(group, rewards, strict=True)
        ]
        for rollout, advantage in zip(group, estimate(rewards), strict=True):
            rollout.advantage = advantage


class GroupBaseline(AdvantageSource):
    """Gives all tokens of a rollout one advantage, from the rewards of its group."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self._estimate = advantage_estimator(config.advantage)

    async def estimate(self, batch: StepBatch) -> Advantages:
        # A group needs at least two rewards for a baseline.
        groups = [group.trainable for group in batch.groups if len(group.trainable) > 1]
        penalties = await batch.kl_penalties(groups)
        totals = [each.total for each in penalties] if penalties else None
        assign_advantages(groups, self._estimate, totals)
        return Advantages([(r, r.advantage or 0.0) for group in groups for r in group])

    def has_signal(self, group: Group) -> bool:
        return group.has_signal
