"""Notices an environment that plays several seats without having declared them.

A dict of rewards names the parts of one reward, which are added up. Were its keys players, a win
and a loss would come to 0, and both sides' calls would be trained on as one rollout."""

import re
from collections import Counter
from itertools import groupby

from orchestrator.errors import RunError
from orchestrator.records import Grade, Message, rounded_sum
from orchestrator.rollout.seat import Seat
from orchestrator.wording import clipped

SEAT_NAME = re.compile(
    r"[a-z]|p?\d+|(player|agent|seat)[ _-]?([a-z]|\d+|one|two)|first|second|white|black", re.I
)


def reject_undeclared_seats(grade: Grade, only: Seat, is_harness: bool) -> None:
    parts = grade.components
    if (
        len(parts) < 2
        or len(only.turns) < 2
        or not (sign := _sign_of_seats(parts, only, is_harness))
    ):
        return
    names = ", ".join(f'"{clipped(name, 60)}"' for name in parts)
    fix = "call each seat's own URL" if is_harness else "read `turn.seat` in `advance`"
    raise RunError(
        f"the reward {clipped(str(parts), 200)} seems to be by seat, since {sign}, but the seats' "
        f"replies cannot be told apart. Set seats = [{names}] in [environment], and {fix}. If "
        "these are parts of one reward, return their sum"
    )


def _sign_of_seats(parts: dict[str, float], only: Seat, is_harness: bool) -> str | None:
    """An agent that calls helpers also holds several conversations, so that alone is no sign."""
    cancels = any(parts.values()) and not rounded_sum(list(parts.values()))
    if all(map(SEAT_NAME.fullmatch, parts)) and (cancels or is_harness):
        return "its keys look like players"
    if not is_harness:
        return None
    prompts = [_opening(only.messages, turn.context_start) for turn in only.turns]
    if cancels and len(set(prompts)) > 1:
        return "its values cancel, after separate conversations"
    for openings in (prompts, [prompt[:1] for prompt in prompts]):  # or by the system message alone
        stretches = Counter(opening for opening, _ in groupby(openings))
        if len(stretches) == len(parts) and min(stretches.values()) > 1:
            return "as many conversations took turns as it has keys"
    return None


def _opening(messages: list[Message], start: int) -> tuple[str, ...]:
    """The texts that a conversation starts with: its system message, if any, and the next."""
    length = 1 + (messages[start]["role"] == "system")
    return tuple(each["content"] for each in messages[start : start + length])
