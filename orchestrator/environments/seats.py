"""Reads what the user's code returns for several seats.

A mistake here ends the run. As an episode's error, it would be blamed on the reply that brought it
out, which may be a winning move."""

from collections.abc import Collection, Mapping
from typing import Any

from orchestrator.environments.base import StepResult
from orchestrator.environments.observations import as_grade, as_messages, as_reward, step_fields
from orchestrator.errors import RunError, did_you_mean
from orchestrator.records import Grade


def as_seat(value: object, seats: Collection[str], source: str) -> str:
    """A number names the seat that is spelled like it."""
    if (name := str(value)) not in seats:
        raise RunError(f"{source} names `{name:.80}`, which is no seat{did_you_mean(name, seats)}")
    return name


def by_seat(value: Any, seats: Collection[str], source: str) -> dict[str, Any] | None:
    """Returns None unless the value is a dict that names a seat. It must then name only seats."""
    if not isinstance(value, Mapping) or not any(str(key) in seats for key in value):
        return None
    return {as_seat(key, seats, source): each for key, each in value.items()}


def as_seat_grades(value: Any, seats: Collection[str]) -> dict[str, Grade]:
    """Reads a final reward: one number that all seats share, or a dict by seat, in which a missing
    seat has 0."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(seats, as_grade(value))
    own = {as_seat(key, seats, "the final reward"): each for key, each in value.items()}
    return {seat: as_grade(own.get(seat, 0)) for seat in seats}


def as_seat_steps(
    value: Any, seats: Collection[str], mover: str, following: str, sees_images: bool
) -> dict[str, StepResult]:
    """Reads what `advance` returned, as a result for each seat. An observation that names no seat
    is for the one that moves next."""
    step = step_fields(value)
    seen = by_seat(step.observation, seats, "an observation")
    seen = {following: step.observation} if seen is None else seen
    rewards = _turn_rewards(step.reward, seats, mover)
    results = {}
    for seat in seats:
        messages = as_messages(seen.get(seat), sees_images)
        resets = step.resets and bool(messages)
        results[seat] = StepResult(messages, rewards.get(seat, 0.0), step.done, resets, step.info)
    return results


def _turn_rewards(value: Any, seats: Collection[str], mover: str) -> dict[str, float | list[float]]:
    if not isinstance(value, Mapping):
        if value is None or not as_reward(value):
            return {}
        raise RunError(
            f"`advance` returned the reward {value!r:.80}, and did not say whose it is; return a "
            "dict by seat, such as `{turn.seat: reward}`"
        )
    rewards = {as_seat(key, seats, "a reward"): as_reward(each) for key, each in value.items()}
    for seat, reward in rewards.items():
        if isinstance(reward, list) and seat != mover:
            raise RunError(
                f"`advance` returned a list of rewards for `{seat}`, but the tokens are those of "
                f"`{mover}`; give the other seats a number"
            )
    return rewards
