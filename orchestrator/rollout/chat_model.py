"""A model as episodes and the HTTP API use it: messages go in, and a reply comes out."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self

from orchestrator.inference.engine import SamplingParams
from orchestrator.records import Message, Segment, ToolCall, Turn

OnText = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class ChatRequest:
    messages: list[Message]
    """Each `content` is text, and the `arguments` of each call are a dict."""
    sampling: SamplingParams
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None
    """With `required`: the one to call, if not any."""


@dataclass(frozen=True, slots=True)
class Reply:
    turn: Turn
    content: str
    """The text without the calls that could be read."""
    prompt_tokens: int

    @property
    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if calls := [_call_as_dict(call) for call in self.turn.tool_calls if not call.fault]:
            message["tool_calls"] = calls
        return message


class ReplyError(Exception):
    """This conversation gets no reply, though others may."""

    def __init__(self, message: str, is_transient: bool = False) -> None:
        super().__init__(message)
        self.is_transient = is_transient
        """Whether the same request might get one later."""


class ContextLimitError(ReplyError):
    """The conversation has reached its limit."""

    @classmethod
    def within(cls, max_tokens: int, prompt_tokens: int) -> Self:
        return cls(
            f"the prompt has {prompt_tokens:,} tokens, which leaves no room for a reply within "
            f"{max_tokens:,}"
        )


class Conversation(Protocol):
    @property
    def segments(self) -> list[Segment]:
        """The tokens of its replies so far, where the engine gives any."""

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        """One at a time. Any exception but `ReplyError` means that the engine has failed.

        `on_text` may be given the start of the reply's `content`, piece by piece."""

    def observed(self, message: Message, max_tokens: int | None) -> Message:
        """What an environment says, as the model may see it."""


class ChatModel(Protocol):
    @property
    def name(self) -> str: ...

    def converse(
        self, max_tokens: int, affinity: str = "", has_turns: bool = False
    ) -> Conversation:
        """`max_tokens` bounds a prompt together with its reply."""


def _call_as_dict(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


CLOSING_TAG = re.compile(r"([<\[])/([\w:.-]+)")
"""The start of `</answer>` or `[/ANSWER]`."""


def closing_stops(stop: Iterable[str]) -> tuple[str, ...]:
    """The stop strings that hold a closing tag."""
    return tuple(string for string in stop if CLOSING_TAG.search(string))


def cut_at_stop(text: str, stop: Iterable[str], kept: Collection[str] = (), start: str = "") -> str:
    """The text before the stop string that sampling meets first. One of `kept` stays if it closes
    an open tag. `start` is the part of the reply that was written for the model, not sampled."""
    found = [(text.find(string) + len(string), string) for string in stop if string in text]
    if not found:
        return start + text
    end, string = min(found, key=lambda each: (each[0], each[1] not in kept, -len(each[1])))
    before = start + text[: end - len(string)]
    return before + string if string in kept and _closes_a_tag(string, before) else before


def _closes_a_tag(string: str, before: str) -> bool:
    for bracket, name in CLOSING_TAG.findall(string):
        tags = re.findall(rf"{re.escape(bracket)}(/?){re.escape(name)}[\s>\]]", before)
        if tags.count("") > tags.count("/") or tags[-1:] == [""]:
            return True
    return False


@dataclass(frozen=True)
class ReplayChatModel:
    original: ChatModel
    replies: Sequence[Reply]

    @property
    def name(self) -> str:
        return self.original.name

    def converse(
        self, max_tokens: int, affinity: str = "", has_turns: bool = False
    ) -> "ReplayConversation":
        return ReplayConversation(self.original.converse(max_tokens), self.replies)


class ReplayConversation:
    def __init__(self, original: Conversation, replies: Sequence[Reply]) -> None:
        self._original, self._replies = original, iter(replies)

    @property
    def segments(self) -> list[Segment]:
        return []

    def observed(self, message: Message, max_tokens: int | None) -> Message:
        return self._original.observed(message, max_tokens)

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        if (reply := next(self._replies, None)) is None:
            raise ContextLimitError("the recorded replies are used up")
        return replace(reply, turn=replace(reply.turn, reward=0.0, info={}, snapshot=None))
