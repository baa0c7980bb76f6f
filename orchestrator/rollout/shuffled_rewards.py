"""Shuffles the rewards within each group, for a control.

A method is given copies of the rollouts that carry each other's rewards, so nothing that it does
can depend on the true ones. The training loop puts those back before it saves the step.
"""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from orchestrator.records import Group, Rollout, Turn
from orchestrator.seeding import derive_seed


@dataclass(slots=True, kw_only=True)
class _Shuffled(Rollout):
    original: Rollout = field(repr=False)
    donor: Rollout = field(repr=False)
    """The rollout whose rewards it has."""

    @property
    def forfeits_gains(self) -> bool:
        return self.donor.forfeits_gains


def shuffle_rewards(group: Group, has_critic: bool) -> Group:
    """Returns a copy in which each seat's rollouts have exchanged their rewards. The order follows
    from a rollout's seed, and so from the run's seed and the group's name.

    Against its group's mean, a rollout must draw its own reward as often as any other. If it never
    did, the update would work against the reward. A critic takes no such mean, so there a rollout
    must never draw its own, or the update would still follow the reward."""
    copies: dict[int, Rollout] = {}
    for seat in group.by_seat():
        if not (rollouts := seat.trainable):
            continue
        first = seat.rollouts[0]
        generator = random.Random(derive_seed(first.seed, first.seat or "", "shuffled rewards"))
        donors = generator.sample(rollouts, len(rollouts))
        receivers = [*donors[1:], donors[0]] if has_critic else rollouts
        for receiver, donor in zip(receivers, donors, strict=True):
            copy = copies[id(receiver)] = _with_rewards_of(donor, receiver)
            if has_critic and donor is receiver:  # the rest of its group has no reward
                copy.grade = replace(copy.grade, is_skipped=True)
    return replace(group, rollouts=[copies.get(id(each), each) for each in group.rollouts])


def with_true_rewards(groups: Iterable[Group]) -> list[Group]:
    """Undoes `shuffle_rewards`, but keeps the advantages that the rollouts were trained with."""
    return [replace(group, rollouts=list(map(_restored, group.rollouts))) for group in groups]


def _with_rewards_of(donor: Rollout, receiver: Rollout) -> Rollout:
    own = {each.name: getattr(receiver, each.name) for each in fields(Rollout)}
    rewards: dict[str, Any] = {
        "grade": donor.grade,
        "own_grade": donor.own_grade,
        "seat_rewards": donor.seat_rewards,
        "turns": _with_turn_rewards(donor.turns, receiver.turns),
    }
    return _Shuffled(**own | rewards, original=receiver, donor=donor)


def _with_turn_rewards(given: Sequence[Turn], turns: Sequence[Turn]) -> list[Turn]:
    """Each reward keeps its turn and its place within it."""
    copies, totals = [], _fitted([turn.reward for turn in given], len(turns))
    for number, (turn, total) in enumerate(zip(turns, totals, strict=True)):
        by_token = None
        if number < len(given) and (own := given[number].token_rewards):
            later = given[number + 1 :] if number == len(turns) - 1 else ()
            by_token = _fitted(own, turn.token_count)
            if by_token:
                by_token[-1] += math.fsum(each.reward for each in later)
        copies.append(replace(turn, reward=total, token_rewards=by_token or None))
    return copies


def _fitted(rewards: Sequence[float], places: int) -> list[float]:
    """Pads with 0, or adds up in the last place the rewards that have none."""
    padded = [*rewards, *[0.0] * (places - len(rewards))]
    return [*padded[: places - 1], math.fsum(padded[places - 1 :])] if places else []


def _restored(rollout: Rollout) -> Rollout:
    if not isinstance(rollout, _Shuffled):
        return rollout
    pairs = zip(rollout.original.turns, rollout.turns, strict=True)
    turns = [replace(own, advantage=trained.advantage) for own, trained in pairs]
    return replace(rollout.original, advantage=rollout.advantage, turns=turns)
