"""Lays out saved rollouts for the macros of `transcripts.html.j2`."""

import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple

from orchestrator.images.messages import pieces_of
from orchestrator.records import Image, Message, grader_of
from orchestrator.redaction import redact
from orchestrator.reporting.html.pictures import Picture, Pictures
from orchestrator.reporting.rollouts import credit_of_turn, is_cut
from orchestrator.reporting.transcripts import info_and_tracebacks, shared_prompt, turns_by_position
from orchestrator.store.results import Line
from orchestrator.thinking import assistant_parts
from orchestrator.ui.rollout_search import SavedGroup, has_different_rewards, rewards_by_seat
from orchestrator.wording import clipped, counted

PAGE_CHARACTERS = 600_000
"""The rollouts of a list share this much text. A rollout's own page leaves nothing out."""
FEWEST_CHARACTERS, EXCERPT_CHARACTERS, MOST_MESSAGES = 300, 160, 40


class Part(NamedTuple):
    kind: str
    """`text`, `images`, `thinking`, `call` or `note`, which is what the model neither saw nor
    wrote."""
    text: str
    label: str = ""
    pictures: tuple[Picture, ...] = ()
    """Images that follow each other."""


@dataclass
class MessageView:
    role: str
    parts: list[Part]
    name: str = ""
    """The tool that gave this result."""
    is_reset: bool = False
    """Whether the model saw nothing before it."""
    facts: list[str] = field(default_factory=list)


class Score(NamedTuple):
    name: str
    value: float | None
    has_failed: bool
    reason: str


class RolloutView:
    def __init__(
        self, rollout: Line, pictures: Pictures, start: int = 0, most: int | None = None
    ) -> None:
        """`start` is the number of messages that its group shows, and `most` that of the characters
        that it may have."""
        self.saved, self.grade = rollout, rollout["grade"]
        self.tokens = sum(turn["token_count"] for turn in rollout["turns"])
        self.calls = sum(len(turn.get("tool_calls", ())) for turn in rollout["turns"])
        status, stop_reason = self.grade["status"], rollout["stop_reason"]
        flags = {
            status: status != "ok",
            "truncated": is_cut(rollout),
            stop_reason.replace("_", " "): stop_reason in ("max_turns", "timeout"),
            "not graded": self.grade.get("is_skipped"),
            "unreadable": self.grade.get("unreadable_components") and not is_cut(rollout),
        }
        self.flags = [flag for flag, applies in flags.items() if applies]
        self.scores, remark = _scores(self.grade)
        self.messages, self.notes = _messages(rollout, start, pictures), _notes(rollout, remark)
        said = (p for m in reversed(self.messages) if m.role == "assistant" for p in m.parts[::-1])
        last = next((part for part in said if part.kind != "note"), Part("text", ""))
        self.excerpt = redact(f"{last.label} {last.text}".strip())[:EXCERPT_CHARACTERS]
        if most is not None:
            self._shorten(most)

    def _shorten(self, most: int) -> None:
        if (extra := len(self.messages) - MOST_MESSAGES) > 0:
            half = MOST_MESSAGES // 2
            self.messages[half:-half] = [MessageView(f"[{counted(extra, 'message')} left out]", [])]
        lists = [self.notes, *(message.parts for message in self.messages)]
        room = _room_for_each([len(part.text) for parts in lists for part in parts], most)
        for parts in lists:
            parts[:] = [part._replace(text=clipped(part.text, room)) for part in parts]
        self.scores = [each._replace(reason=clipped(each.reason, most)) for each in self.scores]


class SeatView(NamedTuple):
    name: str | None
    mean: float | None
    prompt: list[MessageView]
    rollouts: list[tuple[int, RolloutView]]
    """Each has its position in the group."""


class GroupView:
    def __init__(self, group: SavedGroup, pictures: Pictures, most: int) -> None:
        self.file, self.place, self.damaged = group.file, group.place, group.damaged
        first = group.rollouts[0] if group.rollouts else {}
        self.environment, self.gold = first.get("environment"), first.get("gold") or {}
        rewards = rewards_by_seat(group.rollouts)
        is_compared = any(len(own) > 1 for own in rewards.values())
        self.has_equal_rewards = is_compared and not has_different_rewards(group.rollouts)
        by_seat = defaultdict(list)
        for position, rollout in enumerate(group.rollouts):
            by_seat[rollout.get("seat")].append((position, rollout))
        self.seats = []
        for seat, own in by_seat.items():
            shared = shared_prompt([rollout for _, rollout in own])
            prompt = [_message(each, pictures) for each in shared]
            for each in prompt:
                each.parts = [p._replace(text=clipped(p.text, 4 * most)) for p in each.parts]
            views = [(n, RolloutView(rollout, pictures, len(shared), most)) for n, rollout in own]
            mean = fmean(rewards[seat]) if seat in rewards else None
            self.seats.append(SeatView(seat, mean, prompt, views))


def group_views(groups: list[SavedGroup], pictures: Pictures) -> list[GroupView]:
    most = PAGE_CHARACTERS // max(1, sum(len(group.rollouts) for group in groups))
    return [GroupView(group, pictures, max(most, FEWEST_CHARACTERS)) for group in groups]


def _room_for_each(lengths: list[int], total: int) -> int:
    """The length to which the longest texts must be cut. Short ones leave their room to those."""
    for count, length in enumerate(sorted(lengths)):
        if length > (share := total // (len(lengths) - count)):
            return max(share, FEWEST_CHARACTERS)
        total -= length
    return max(lengths, default=0)


def _messages(rollout: Line, start: int, pictures: Pictures) -> list[MessageView]:
    messages, turns = rollout["messages"], rollout["turns"]
    views = {n: _message(each, pictures) for n, each in enumerate(messages[start:], start)}
    for position in {turn.get("context_start") for turn in turns} & views.keys() - {0}:
        views[position].is_reset = True
    for position, numbers in turns_by_position(messages, turns).items():
        for number in numbers:
            turn = turns[number - 1]
            unsaved = MessageView("assistant", [Part("text", turn["text"])])
            _add_turn(views.setdefault(position, unsaved), number, turn, len(turns) > 1)
    return list(views.values())


def _message(message: Message, pictures: Pictures) -> MessageView:
    content, role = message.get("content") or "", str(message["role"])
    if message.get("images"):
        parts = list(_with_images(message, pictures))
    elif role != "assistant" or not isinstance(content, str):
        parts = [Part("text", _text(content))]
    else:
        thinking, answer, is_unfinished = assistant_parts(message)
        label = "unfinished thinking" if is_unfinished else "thinking"
        parts = [Part("thinking", thinking.strip(), label)] * bool(thinking.strip())
        parts += [Part("text", answer.lstrip("\n") if parts else answer)] * bool(answer)
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        parts.append(Part("call", _arguments(function.get("arguments")), str(function.get("name"))))
    return MessageView(role, parts, str(message.get("name") or ""))


def _with_images(message: Message, pictures: Pictures) -> Iterator[Part]:
    shown = (each for each in pieces_of(message) if isinstance(each, Image) or each.strip())
    for is_text, run in groupby(shown, lambda each: isinstance(each, str)):
        if is_text:
            yield Part("text", "".join(map(str, run)).strip("\n"))
        else:
            own = tuple(pictures.show(each) for each in run if isinstance(each, Image))
            yield Part("images", "", pictures=own)


def _arguments(arguments: Any) -> str:
    """Code reads badly as a JSON string, so an argument of several lines is shown as it is."""
    if not isinstance(arguments, dict):
        return _text(arguments or "")
    return "\n".join(
        f"{name}:\n{textwrap.indent(value, '  ')}"
        if isinstance(value, str) and "\n" in value
        else f"{name}: {_json(value)}"
        for name, value in arguments.items()
    )


def _add_turn(view: MessageView, number: int, turn: Line, is_one_of_several: bool) -> None:
    credit, tokens = credit_of_turn(number, turn)
    if turn.get("reward") or turn.get("advantage") is not None:
        view.facts.append(credit)
    elif is_one_of_several:
        view.facts.append(f"turn {number}")
    view.facts.append(counted(turn["token_count"], "token"))
    view.facts += ["cut off by the token limit"] * (turn["finish_reason"] == "length")
    info, raised = info_and_tracebacks(turn)
    notes = [
        *(("malformed call", call.get("fault")) for call in turn.get("tool_calls", ())),
        ("rewarded tokens", tokens),
        ("info", info),
        *(("traceback", each) for each in raised),
    ]
    view.parts += [Part("note", _text(value), label) for label, value in notes if value]


def _scores(grade: Line) -> tuple[list[Score], str]:
    """Returns each grader's score with its reason, and what else the grade's `detail` says.

    That joins the reasons, each after its grader's name. A reason may quote the reply, so the text
    is left whole if any name comes twice."""
    failed, detail = grade.get("failed_components", ()), grade["detail"]
    values = dict.fromkeys(failed) | grade["components"]
    names = "|".join(re.escape(name) for name in values if grader_of(name) == name)
    remark, *pieces = re.split(f"(?:^|; )({names}): ", detail) if names else [detail]
    reasons = dict(zip(pieces[::2], pieces[1::2], strict=True))
    if 2 * len(reasons) < len(pieces):
        remark, reasons = detail, {}
    return [Score(n, v, n in failed, reasons.get(n, "")) for n, v in values.items()], remark


def _notes(rollout: Line, remark: str) -> list[Part]:
    grade = rollout["grade"]
    by_seat = (f"{seat} {reward:.3f}" for seat, reward in rollout.get("seat_rewards", {}).items())
    notes = [
        ("grading", remark),
        *grade.get("extras", {}).items(),
        ("traceback", grade.get("traceback")),
        ("the environment's reward by seat", ", ".join(by_seat)),
        ("the agent's stdout", rollout.get("completion")),
        ("the agent's stderr", rollout.get("stderr")),
    ]
    return [Part("note", _text(value), label) for label, value in notes if value not in (None, "")]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
