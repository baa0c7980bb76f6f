"""GDPO: each grader's scores are standardized apart, so that none drowns out the others."""

import statistics
from collections.abc import Sequence

from orchestrator.algorithms.advantage_source import Advantages, AdvantageSource, StepBatch
from orchestrator.algorithms.advantages import STD_EPSILON, standardized
from orchestrator.config.settings import Settings
from orchestrator.records import OVERLONG_PENALTY, Group, Rollout, rewards_differ, rounded_sum

Scores = dict[int, float]
"""One part of the reward, by position in the group. Higher is better, and some may be missing."""


class Gdpo(AdvantageSource):
    """Adds up the standardized scores by weight, and standardizes the sums over the whole step."""

    def __init__(self, settings: Settings) -> None:
        self._weights = {
            environment.label: {each.name or each.kind: each.weight for each in environment.graders}
            for environment in settings.environment
        }
        self._penalty = settings.algorithm.overlong_penalty

    async def estimate(self, batch: StepBatch) -> Advantages:
        groups = [group.trainable for group in batch.groups]
        rollouts = [rollout for group in groups for rollout in group]
        sums = [each for group in groups for each in self._weighted_sums(group)]
        # The sums of every group have a mean of 0 already.
        scale = (statistics.stdev(sums) if len(sums) > 1 else 0.0) + STD_EPSILON
        return Advantages([(r, each / scale) for r, each in zip(rollouts, sums, strict=True)])

    def has_signal(self, group: Group) -> bool:
        return any(self._weighted_sums(group.trainable))

    def _weighted_sums(self, group: Sequence[Rollout]) -> list[float]:
        terms: list[list[float]] = [[] for _ in group]
        for weight, scores in self._parts(group) if group else ():
            # A failed reply keeps nothing of what its other graders gave it.
            lowest = min([0.0, *scores.values()])
            scores |= {n: lowest for n, each in enumerate(group) if each.grade.status == "failed"}
            if rewards_differ(values := list(scores.values())):
                for position, score in zip(scores, standardized(values), strict=True):
                    terms[position].append(weight * score)
        return list(map(rounded_sum, terms))

    def _parts(self, group: Sequence[Rollout]) -> list[tuple[float, Scores]]:
        """The parts of the reward, with their weights. An environment's own reward is one
        part."""
        weights = self._weights[group[0].environment]
        parts = [(abs(w), _grader_scores(group, name, w)) for name, w in weights.items() if w]
        penalties = [each.grade.components.get(OVERLONG_PENALTY, 0.0) for each in group]
        if not weights:
            pairs = zip(Group(list(group)).rewards, penalties, strict=True)
            parts.append((1.0, dict(enumerate(rounded_sum([r, -p]) for r, p in pairs))))
        own = {n: each.own_grade.reward or 0.0 for n, each in enumerate(group) if each.own_grade}
        parts += [(1.0, own)] * bool(own and weights)
        if self._penalty:  # standardizing would cancel its factor, so that becomes its weight
            parts.append((self._penalty.factor, dict(enumerate(penalties))))
        return parts


def _grader_scores(group: Sequence[Rollout], grader: str, weight: float) -> Scores:
    scores: Scores = {}
    for position, rollout in enumerate(group):
        if (score := rollout.grade.components.get(grader)) is not None:
            score = score if weight > 0 else -score
            scores[position] = min(score, 0.0) if rollout.forfeits_gains else score
    return scores
