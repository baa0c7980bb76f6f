"""Adds each seat's results to the record of an evaluation."""

from collections.abc import Sequence
from typing import Any

from orchestrator.config.seats import SeatsConfig
from orchestrator.records import Group, Rollout, rewards_differ
from orchestrator.reporting.evaluations import rewards_record


def seats_record(groups: Sequence[Group], seating: SeatsConfig) -> dict[str, Any]:
    """A task's score is the mean over all its episodes and seats, and the task is the unit of every
    interval. The seats of one episode therefore never count as separate samples."""
    rollouts = [rollout for group in groups for rollout in group.scored]
    outcomes = [reward for each in rollouts for reward in each.seat_rewards.values()]
    record: dict[str, Any] = {"reward_range": [min([0.0, *outcomes]), max([0.0, *outcomes])]}
    if len(seats := seating.trained_seats) < 2:
        return record
    opponent = seating.evaluation_opponent
    record["opponent"] = opponent.description if opponent else None
    record["seats"] = {}
    for seat in seats:
        own = [Group([r for r in group.rollouts if r.seat == seat]) for group in groups]
        record["seats"][seat] = {"samples": len(own[0].rollouts), **rewards_record(own)}
        if opponent:
            wins = {g.rollouts[0].task_id: [_win(r, seats) for r in g.scored] for g in own}
            record["seats"][seat]["wins"] = wins
    if not opponent:
        by_episode = ([r.seat_rewards[s] for s in seats] for r in rollouts if r.seat_rewards)
        record["seats_compete"] = any(map(rewards_differ, by_episode))
    return record


def _win(rollout: Rollout, seats: list[str]) -> float:
    """A seat wins with a higher reward than each of the opponent's seats. A draw is no win."""
    if rollout.grade.status != "ok" or rollout.seat is None:
        return 0.0
    own = rollout.seat_rewards[rollout.seat]
    best = max(rollout.seat_rewards[seat] for seat in seats if seat != rollout.seat)
    return float(own > best and rewards_differ([own, best]))
