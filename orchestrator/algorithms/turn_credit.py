"""Turn-level credit: a token answers only for the rewards that come after it."""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat

from orchestrator.algorithms.advantage_source import (
    Advantages,
    AdvantageSource,
    KlPenalty,
    StepBatch,
)
from orchestrator.algorithms.advantages import (
    advantage_estimator,
    comparable_groups,
    with_failures_lowest,
)
from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.records import Group, Rollout, rewards_differ, rounded_sum
from orchestrator.training.datum import FieldValue

Returns = list[list[float]]
"""For each turn of an episode, the reward-to-go of each of its tokens. If that is the same for the
whole turn, it is given once."""


class TurnCredit(AdvantageSource):
    """Compares the reward-to-go at each place of an episode with that at the same place in the
    group's other episodes.

    An episode that has already ended takes part with its last value. A baseline of 0 would favour
    or punish mere length, and leaving it out would give the end of the longest episode nothing to
    be compared with. So if all reward comes at the end, undiscounted, this is episode credit."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self._estimate, self._discount = advantage_estimator(config.advantage), config.discount

    async def estimate(self, batch: StepBatch) -> Advantages:
        groups = comparable_groups(batch.groups)
        penalties = iter(await batch.kl_penalties(groups) or repeat(None))
        by_rollout: list[tuple[Rollout, FieldValue]] = []
        for group in groups:
            returns = [rewards_to_go(each, self._discount, next(penalties)) for each in group]
            by_turn = [
                list(zip(*map(self._estimate, places), strict=True))
                for places in _compared(group, returns)
            ]
            for row, rollout in enumerate(group):
                by_rollout.append((rollout, _by_token(rollout, [turn[row] for turn in by_turn])))
        return Advantages(by_rollout)

    def has_signal(self, group: Group) -> bool:
        """Episodes with equal totals have signal if they earned them at different times."""
        rollouts = group.trainable
        returns = [rewards_to_go(rollout, self._discount) for rollout in rollouts]
        return any(map(rewards_differ, chain.from_iterable(_compared(rollouts, returns))))


def rewards_to_go(rollout: Rollout, discount: float, kl: KlPenalty | None = None) -> Returns:
    """The discount applies between turns, and not within one. A turn's KL penalty counts as part
    of its last token's reward."""
    rewards, returns, later = rollout.token_rewards, Returns(), 0.0
    if rollout.grade.status == "failed":  # or an episode could shrink its score by failing late
        discount = 1.0
    for turn, span in reversed(list(zip(rollout.turns, rollout.turn_spans, strict=True))):
        own = rewards[span.start : span.stop]
        later = discount * later - (sum(kl.by_token[span.start : span.stop]) if kl else 0.0)
        backwards = []
        for reward in reversed(own if turn.token_rewards and own else [sum(own)]):
            later = rounded_sum([reward, later])
            backwards.append(later)
        returns.append(backwards[::-1])
    return returns[::-1]


def _compared(group: Sequence[Rollout], returns: list[Returns]) -> Iterator[list[list[float]]]:
    """Yields, for each turn and each place in it, the value of every rollout."""
    for number in range(max(map(len, returns), default=0)):
        turns = [own[number] if number < len(own) else own[-1][-1:] for own in returns]
        yield [
            with_failures_lowest(group, [_at(turn, place) for turn in turns])
            for place in range(max(map(len, turns)))
        ]


def _by_token(rollout: Rollout, by_turn: list[tuple[float, ...]]) -> FieldValue:
    advantages = [
        _at(own, place)
        for turn, own in zip(rollout.turns, by_turn, strict=False)
        for place in range(turn.token_count)
    ]
    return advantages[0] if len(set(advantages)) == 1 else advantages


def _at(values: Sequence[float], place: int) -> float:
    return values[min(place, len(values) - 1)]
