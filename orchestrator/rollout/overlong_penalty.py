"""DAPO's soft penalty for replies that come close to the token limit."""

from orchestrator.config.algorithm import OverlongPenalty
from orchestrator.records import OVERLONG_PENALTY, Rollout


def penalize_overlong(rollout: Rollout, penalty: OverlongPenalty, max_new_tokens: int) -> None:
    """The limit is per turn, so the longest turn counts."""
    longest = max((turn.token_count for turn in rollout.turns), default=0)
    excess = longest - (max_new_tokens - penalty.buffer_tokens)
    if excess > 0 and rollout.grade.status == "ok":  # a failed reply gets the lowest anyway
        amount = -penalty.factor * excess / penalty.buffer_tokens
        rollout.grade = rollout.grade.plus(OVERLONG_PENALTY, amount)
