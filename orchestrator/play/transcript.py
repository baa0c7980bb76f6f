"""Shows a player what the model would see, and what each reply earns, as the episode goes."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from orchestrator.images.nested import convert_images, with_image_paths
from orchestrator.records import Grade, Image, Message, Rollout, Turn
from orchestrator.reporting.transcripts import (
    NEW_CONVERSATION,
    ending_lines,
    labelled,
    message_lines,
    outcome,
    turn_lines,
    visible,
)
from orchestrator.rollout.chat_model import ChatRequest, Reply
from orchestrator.rollout.seat import SeatName
from orchestrator.rollout.sent_replies import message_key
from orchestrator.store.files import fields_of
from orchestrator.store.images import ImageFolder
from orchestrator.store.results import Line


def as_saved(record: Rollout | Turn) -> Line:
    """The record as a run would save it."""
    saved: Line = json.loads(json.dumps(record, default=fields_of))
    return saved


@dataclass
class _Shown:
    """What has been shown of one seat."""

    context: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    is_waiting: bool = False
    """Whether its last request has no reply."""
    reward: tuple[int, float] | None = None
    """A turn's number and reward. Another seat's move may still add to that."""


class Transcript:
    def __init__(self, write: Callable[[Iterable[str]], None], width: int) -> None:
        self._write, self._width = write, width
        self._seats: dict[SeatName, _Shown] = defaultdict(_Shown)
        self._seat: SeatName = None
        self._grades: dict[tuple[int, SeatName], Grade] = {}
        self.has_harness = False
        """Whether a harness drives the episodes. It rewards no turn, and only its requests are
        seen by the model."""

    @property
    def has_replies(self) -> bool:
        """Whether the present episode has had one."""
        return any(seat.turns for seat in self._seats.values())

    def begin_episode(self, heading: str) -> None:
        self._seats.clear()
        self._seat = None
        self._write([visible(f"== {heading}")])

    def show_request(self, request: ChatRequest) -> None:
        self._show_rewards()
        shown = self._turn_to(request.seat)
        if request.tools != shown.tools:
            shown.tools = request.tools
            listed = "\n".join(map(_signature, request.tools)) or "none"
            self._write(labelled("tools", listed, self._width))
        known = shown.context
        if list(map(message_key, request.messages[: len(known)])) != list(map(message_key, known)):
            self._write([NEW_CONVERSATION])
            known = []
        self._write(self._lines(request.messages[len(known) :]))
        shown.context, shown.is_waiting = list(request.messages), True
        if request.continue_final_message:
            self._write(["-- the reply continues that message"])
        if request.tool_choice == "required":
            self._write(
                [visible(f"-- a model would have to call {request.required_tool or 'a tool'}")]
            )

    def show_reply(self, request: ChatRequest, reply: Reply) -> None:
        shown = self._turn_to(request.seat)
        if request.continue_final_message:  # the reply includes its start
            shown.context.pop()
        shown.context.append(reply.message)
        shown.turns.append(reply.turn)
        shown.is_waiting = False
        self._write(message_lines([reply.message], self._width))

    def end_episode(self, rollouts: Sequence[Rollout]) -> None:
        """Shows what the environment said after each seat's last reply."""
        if all(each.failed_operation != "advance" for each in rollouts):
            self._show_rewards(has_ended=True)
        for rollout in rollouts:
            shown = self._seats[rollout.seat]
            start = rollout.turns[-1].context_start if rollout.turns else 0
            unseen = rollout.messages[start + len(shown.context) :]
            if unseen and not (self.has_harness or shown.is_waiting):
                self._turn_to(rollout.seat)
                self._write(self._lines(unseen))

    def show_grades(self, rollouts: Sequence[Rollout], is_group: bool) -> None:
        """Leaves out a grade that has been shown, unless its group has changed it."""
        for rollout in rollouts:
            if self._grades.get(key := (rollout.sample, rollout.seat)) == rollout.grade:
                continue
            self._grades[key], saved = rollout.grade, as_saved(rollout)
            names = [f"episode {rollout.sample + 1}"] * is_group
            names += [f"seat {rollout.seat}"] if rollout.seat else []
            heading = f"== {', '.join(names) or 'result'}: {outcome(saved, with_tokens=False)}"
            self._write([visible(heading), *ending_lines(saved, self._width)])

    def as_printed(self, rollout: Rollout) -> Line:
        """The rollout as `rlrun show --json` would print it."""
        return as_saved(replace(rollout, messages=with_image_paths(rollout.messages, self._file)))

    def _lines(self, messages: Sequence[Message]) -> Iterable[str]:
        with_files = convert_images(list(messages), lambda i: replace(i, source=self._file(i)))
        return message_lines(with_files, self._width)

    def _file(self, image: Image) -> Path:
        """A file that the player can open. It outlives the command, which a script ends at once."""
        if isinstance(image.source, Path):
            return image.source.absolute()
        self._images.add([image])
        return self._images.path(image)

    @cached_property
    def _images(self) -> ImageFolder:
        return ImageFolder(Path(mkdtemp(prefix="rlrun-play-")))

    def _turn_to(self, seat: SeatName) -> _Shown:
        if seat != self._seat:
            self._seat = seat
            self._write([visible(f"-- seat {seat}")])
        return self._seats[seat]

    def _show_rewards(self, has_ended: bool = False) -> None:
        for seat, shown in self._seats.items():
            if not shown.turns or self.has_harness:
                continue
            turn, number = shown.turns[-1], len(shown.turns)
            if has_ended and number == 1 and not (turn.reward or turn.token_rewards or turn.info):
                continue  # its grade says it all
            if shown.reward != (number, turn.reward):
                shown.reward = number, turn.reward
                self._turn_to(seat)
                self._write(turn_lines(number, as_saved(turn), self._width))


def _signature(tool: dict[str, Any]) -> str:
    function = tool.get("function", tool)
    parameters = json.dumps(function.get("parameters") or {}, ensure_ascii=False)
    return "\n  ".join(
        filter(None, [f"/{function['name']}", function.get("description"), parameters])
    )
