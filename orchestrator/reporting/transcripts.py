"""Rollouts as lines for a terminal, for `rlrun show` and `rlrun play`.

What a model or an environment wrote is always behind a bar, so that it cannot pass for a header.
"""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, takewhile, zip_longest

from orchestrator.records import Message
from orchestrator.redaction import redact
from orchestrator.reporting.rollouts import credit_of_turn, image_label, text_of
from orchestrator.store.results import Line
from orchestrator.wording import counted

BAR = "  | "
NEW_CONVERSATION = "-- a new conversation"
# Controls, bidi and other invisible formatting, lone surrogates, line and paragraph separators.
UNSAFE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
MIN_COLUMN_WIDTH, COLUMN_GAP = 36, 2


def rollout_lines(rollout: Line, width: int) -> Iterator[str]:
    yield visible(f"== {place(rollout)}")
    yield visible(outcome(rollout))
    yield from _body(rollout, width)


def group_lines(rollouts: Sequence[Line], width: int) -> Iterator[str]:
    """Each seat's rollouts in columns, under the messages that they all start with."""
    by_seat = defaultdict(list)
    for rollout in rollouts:
        by_seat[rollout.get("seat")].append(rollout)
    for own in by_seat.values():
        yield visible(f"== {place(own[0], with_sample=False)}")
        shared = shared_prompt(own)
        yield from message_lines(shared, width)
        count = max(1, min(len(own), (width + COLUMN_GAP) // (MIN_COLUMN_WIDTH + COLUMN_GAP)))
        room = (width + COLUMN_GAP) // count - COLUMN_GAP
        for start in range(0, len(own), count):
            columns = [_column(each, len(shared), room) for each in own[start : start + count]]
            yield ""
            for cells in zip_longest(*columns, fillvalue=""):
                yield "".join(
                    each + " " * (room + COLUMN_GAP - _width(each)) for each in cells
                ).rstrip()
        yield ""


def place(rollout: Line, with_sample: bool = True) -> str:
    source = f"evaluation {rollout['set']}" if rollout["set"] else f"stage {rollout['stage']}"
    parts = [source, f"step {rollout['step']}", f"task {rollout['task_id']}"]
    parts += [f"sample {rollout['sample']}"] * with_sample
    parts += [f"seat {rollout['seat']}"] if rollout.get("seat") else []
    return ", ".join(parts)


def outcome(rollout: Line, with_tokens: bool = True) -> str:
    grade, turns = rollout["grade"], rollout["turns"]
    facts = ["no reward" if grade["reward"] is None else f"reward {grade['reward']:.3f}"]
    if grade["status"] == "failed":
        facts[0] = f"failed, so {facts[0]}"
    if len(grade["components"]) > 1:
        facts[0] += f" ({_listed(grade['components'])})"
    if rollout["advantage"] is not None:
        facts.append(f"advantage {rollout['advantage']:+.3f}")
    if len(turns) > 1:
        facts.append(counted(len(turns), "turn"))
    if with_tokens:
        facts.append(counted(sum(turn["token_count"] for turn in turns), "token"))
    return ", ".join([*facts, f"ended: {rollout['stop_reason']}"])


def message_lines(messages: Iterable[Message], width: int) -> Iterator[str]:
    """Their images must be files."""
    for message in messages:
        yield from labelled(message["role"], text_of(message), width)
        for image in dict.fromkeys(message.get("images", ())):  # on one line, to be copied
            yield visible(redact(f"-- {image_label(image)} is {image.source!s}"))


def turn_lines(number: int, turn: Line, width: int) -> Iterator[str]:
    """A turn's reward, its rewarded tokens, its `info` and what its tools raised."""
    facts, tokens = credit_of_turn(number, turn)
    yield facts
    if tokens:
        yield from quoted(tokens, width)
    info, raised = info_and_tracebacks(turn)
    if info:
        yield from labelled("info", json.dumps(info, ensure_ascii=False), width)
    for traceback in raised:
        yield from labelled("traceback", traceback.rstrip(), width)


def ending_lines(rollout: Line, width: int) -> Iterator[str]:
    """What an agent wrote, and what the environment and the graders said of the episode."""
    grade = rollout["grade"]
    if rollout.get("completion") is not None:
        yield from labelled("the agent's stdout", rollout["completion"], width)
    if rollout.get("stderr"):
        yield from labelled("the agent's stderr", rollout["stderr"], width)
    if rollout.get("seat_rewards"):
        yield visible(f"by seat: {_listed(rollout['seat_rewards'])}")
    if grade["detail"]:  # which may quote the reply
        yield from labelled("grader", grade["detail"], width)
    for name, value in grade.get("extras", {}).items():
        yield from labelled(name, str(value), width)
    if grade.get("traceback"):
        yield from labelled("traceback", grade["traceback"].rstrip(), width)


def _body(rollout: Line, width: int, start: int = 0) -> Iterator[str]:
    messages, turns = rollout["messages"], rollout["turns"]
    resets = {turn.get("context_start") for turn in turns} - {0}
    numbers = turns_by_position(messages, turns)
    for position in range(start, len(messages) + 1):
        if position < len(messages):
            if position in resets:
                yield NEW_CONVERSATION
            yield from message_lines([messages[position]], width)
        for number in numbers[position]:
            turn = turns[number - 1]
            if len(turns) > 1 or any(map(turn.get, ("reward", "token_rewards", "info"))):
                yield from turn_lines(number, turn, width)
    yield from ending_lines(rollout, width)


def turns_by_position(messages: list[Message], turns: list[Line]) -> dict[int, list[int]]:
    """A conversation may start with replies that were given to the model, so its own are counted
    from the end. A turn whose reply is not found comes after all messages."""
    by_start = defaultdict(list)
    found: dict[int, list[int]] = defaultdict(list)
    for number, turn in enumerate(turns, 1):
        by_start[turn.get("context_start", 0)].append(number)
    for start, end in pairwise([*sorted(by_start), len(messages)]):
        replies = [n for n, m in enumerate(messages[start:end], start) if m["role"] == "assistant"]
        for number in reversed(by_start[start]):
            found[replies.pop() if replies else len(messages)].insert(0, number)
    return found


def shared_prompt(rollouts: Sequence[Line]) -> list[Message]:
    together = zip(*(each["messages"] for each in rollouts), strict=False)
    same = takewhile(lambda own: all(each == own[0] for each in own), together)
    replies = (n for r in rollouts for n in turns_by_position(r["messages"], r["turns"]))
    return [own[0] for own in same][: min(replies, default=None)]


def _column(rollout: Line, start: int, width: int) -> list[str]:
    heading = f"-- sample {rollout['sample']} ".ljust(width, "-")
    lines = [heading, visible(outcome(rollout)), *_body(rollout, width, start)]
    return [row for line in lines for row in _fitted(line, width)]


def _fitted(line: str, width: int) -> list[str]:
    """Wraps one of rlrun's own lines. Quoted ones already fit."""
    from rich.cells import chop_cells

    if _width(line) <= width:
        return [line]
    rows = line.replace(", ", ",\n").split("\n")
    return [piece for row in rows for piece in chop_cells(row, width)]


def info_and_tracebacks(turn: Line) -> tuple[Line, list[str]]:
    """Sets apart what rlrun adds for tools. An environment may have reused those keys."""
    info = dict(turn.get("info", {}))
    if info.get("tool_errors") == 0:
        del info["tool_errors"]
    listed = info.get("tool_exceptions")
    if not isinstance(listed, list) or not all(
        isinstance(e, dict) and "traceback" in e for e in listed
    ):
        return info, []
    del info["tool_exceptions"]
    return info, list(dict.fromkeys(str(each["traceback"]) for each in listed if each["traceback"]))


def _listed(scores: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in scores.items())


def labelled(label: str, text: str, width: int) -> Iterator[str]:
    yield visible(f"{label}:")
    yield from quoted(text, width)


def quoted(text: str, width: int) -> Iterator[str]:
    """Puts text behind the bar. Long lines are wrapped here, so that every row has the bar."""
    room = max(2, width - len(BAR))
    for line in redact(text).split("\n"):  # a secret could not be found once it is wrapped
        row, used = "", 0
        for character in visible(line.expandtabs(4)):
            cells = _width(character)
            if used + cells > room:
                yield BAR + row
                row, used = "", 0
            row, used = row + character, used + cells
        yield BAR + row


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    # Terminals disagree on a variation selector, so it counts as the most it can add.
    return sum(max(cell_len(each), each == "\ufe0f") for each in text)


def visible(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(
        ascii(each)[1:-1] if unicodedata.category(each) in UNSAFE_CATEGORIES else each
        for each in text
    )
