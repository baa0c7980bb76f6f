"""Notices a harness that plays several seats without having declared them.

A dict of rewards names the parts of one reward, which are added up. Were its keys players, a win
and a loss would come to 0, and both sides' calls would be trained on as one rollout."""

import re
from collections.abc import Sequence
from itertools import groupby

from orchestrator.errors import RunError
from orchestrator.records import Grade, Message, Turn, rounded_sum
from orchestrator.wording import clipped

SEAT_NAME = re.compile(
    r"[a-z]|p?\d+|(player|agent|seat)[ _-]?([a-z]|\d+|one|two)|first|second|white|black", re.I
)


def reject_undeclared_seats(grade: Grade, messages: list[Message], turns: Sequence[Turn]) -> None:
    """An agent that calls helpers also holds several conversations, so that alone is no sign."""
    parts = grade.components
    if len(parts) < 2 or len(turns) < 2:
        return
    openings = [messages[turn.context_start]["content"] for turn in turns]
    stretches = [opening for opening, _ in groupby(openings)]
    alternating = sum(stretches.count(opening) > 1 for opening in set(stretches))
    cancels = any(parts.values()) and not rounded_sum(list(parts.values()))
    if all(map(SEAT_NAME.fullmatch, parts)):
        sign = "its keys look like players"
    elif cancels and len(stretches) > 1:
        sign = "its values cancel, after separate conversations"
    elif alternating == len(set(stretches)) == len(parts):
        sign = "as many conversations took turns as it has keys"
    else:
        return
    names = ", ".join(f'"{clipped(name, 60)}"' for name in parts)
    raise RunError(
        f"the reward {clipped(str(parts), 200)} seems to be by seat, since {sign}. The calls all "
        f"came to one URL, so they cannot be told apart. Set seats = [{names}] in [environment], "
        "and call each seat's own URL. If these are parts of one reward, return their sum"
    )
