"""Notices an environment that plays several seats without having declared them.

A dict of rewards names the parts of one reward, which are added up. Were its keys players, a win
and a loss would come to 0, and both sides' calls would be trained on as one rollout."""

import logging
import re
from collections import Counter
from functools import cache
from itertools import groupby

from orchestrator.errors import RunError
from orchestrator.records import Grade, Message, rounded_sum
from orchestrator.rollout.seat import Seat
from orchestrator.wording import clipped

log = logging.getLogger(__name__)

PLAYER = re.compile(r"[a-z]|p\d+|(player|agent|seat)[ _-]?([a-z]|\d+|one|two)|white|black", re.I)
ORDINAL = re.compile(r"\d+|first|second", re.I)
"""These may also number questions or attempts."""
ROLE = re.compile(r"[a-z]{3,}[eo]r|user|assistant|critic|judge|student", re.I)


def reject_undeclared_seats(grade: Grade, only: Seat, is_harness: bool) -> None:
    """The calls alone only earn a warning, since a solver and a critic that share a reward of two
    parts look just the same."""
    parts = grade.components
    if len(parts) < 2 or len(only.turns) < 2:
        return
    cancels = any(parts.values()) and not rounded_sum(list(parts.values()))
    if (is_harness and _are_named(parts, PLAYER)) or (
        cancels and _are_named(parts, PLAYER, ORDINAL)
    ):
        sign = "its keys look like players"
    elif not is_harness or not (sign := _sign_in_calls(parts, only, cancels)):
        return
    names = ", ".join(f'"{clipped(name, 60)}"' for name in parts)
    if not _are_named(parts, PLAYER, ORDINAL, ROLE):
        _warn_once(names)
        return
    fix = "call each seat's own URL" if is_harness else "read `turn.seat` in `advance`"
    raise RunError(
        f"the reward {clipped(str(parts), 200)} seems to be by seat, since {sign}, but the seats' "
        f"replies cannot be told apart. Set seats = [{names}] in [environment], and {fix}. If "
        "these are parts of one reward, return their sum"
    )


def _are_named(parts: dict[str, float], *patterns: re.Pattern[str]) -> bool:
    return all(any(each.fullmatch(name) for each in patterns) for name in parts)


@cache
def _warn_once(names: str) -> None:
    log.warning(
        "the rewards %s are added up as the parts of one. If they belong to different players, "
        "list those as `seats` in [environment]",
        names,
    )


def _sign_in_calls(parts: dict[str, float], only: Seat, cancels: bool) -> str:
    """An agent that calls helpers also holds several conversations, so that alone is no sign."""
    prompts = [_opening(only.messages, turn.context_start) for turn in only.turns]
    if cancels and len(set(prompts)) > 1:
        return "its values cancel, after separate conversations"
    for openings in (prompts, [prompt[:1] for prompt in prompts]):  # or by the system message alone
        stretches = Counter(opening for opening, _ in groupby(openings))
        if len(stretches) == len(parts) and min(stretches.values()) > 1:
            return "as many conversations took turns as it has keys"
    return ""


def _opening(messages: list[Message], start: int) -> tuple[str, ...]:
    """The texts that a conversation starts with: its system message, if any, and the next."""
    length = 1 + (messages[start]["role"] == "system")
    return tuple(each["content"] for each in messages[start : start + length])
