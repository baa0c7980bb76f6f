"""Which of a step's rollouts each update learns from."""

from collections.abc import Sequence
from itertools import pairwise

from orchestrator.config.run import Config
from orchestrator.records import Group, Rollout


def comparable(groups: Sequence[Group]) -> list[list[Rollout]]:
    """The scored rollouts of each group that has enough for a baseline."""
    return [group.scored for group in groups if len(group.scored) > 1]


def minibatches(groups: list[list[Rollout]], config: Config) -> list[list[Rollout]]:
    """Even parts, in order, so that a group's prompt is computed in as few as possible."""
    masks, parts = config.algorithm.mask_truncated, config.training.updates_per_step
    rollouts = [each for group in groups for each in group if not (masks and each.truncated)]
    edges = [len(rollouts) * part // parts for part in range(parts + 1)]
    return [rollouts[start:end] for start, end in pairwise(edges)]
