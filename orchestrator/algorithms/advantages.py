"""Turns the rewards of a group of rollouts into advantages."""

import math
import statistics
from collections.abc import Callable

from orchestrator.errors import RunError
from orchestrator.plugins import load_function
from orchestrator.records import rewards_differ

AdvantageEstimator = Callable[[list[float]], list[float]]
STD_EPSILON = 1e-4


def centered(rewards: list[float]) -> list[float]:
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def standardized(rewards: list[float]) -> list[float]:
    scale = statistics.stdev(rewards) + STD_EPSILON
    return [advantage / scale for advantage in centered(rewards)]


def leave_one_out(rewards: list[float]) -> list[float]:
    scale = len(rewards) / (len(rewards) - 1)
    return [advantage * scale for advantage in centered(rewards)]


ESTIMATORS = {"centered": centered, "standardized": standardized, "leave_one_out": leave_one_out}


def advantage_estimator(name: str) -> AdvantageEstimator:
    estimator = ESTIMATORS.get(name) or load_function(name)

    def estimate(rewards: list[float]) -> list[float]:
        if not rewards_differ(rewards):
            return [0.0] * len(rewards)
        advantages = [float(advantage) for advantage in estimator(rewards)]
        if len(advantages) != len(rewards) or not all(map(math.isfinite, advantages)):
            raise RunError(f"{name} must give one finite number per reward, not {advantages}")
        return advantages

    return estimate
