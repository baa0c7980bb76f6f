"""The model as episodes and the chat endpoint meet it: messages in, a reply out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

from orchestrator.inference.protocol import SamplingParams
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
        if calls := [_written(call) for call in self.turn.tool_calls if not call.fault]:
            message["tool_calls"] = calls
        return message


class ReplyError(Exception):
    """This conversation gets no reply, though others may."""

    def __init__(self, message: str, is_transient: bool = False) -> None:
        super().__init__(message)
        self.is_transient = is_transient
        """Whether the same request might get one later."""


class NoRoomError(ReplyError):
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


class Policy(Protocol):
    @property
    def name(self) -> str: ...

    def converse(
        self, max_tokens: int, affinity: str = "", has_turns: bool = False
    ) -> Conversation:
        """`max_tokens` bounds a prompt together with its reply."""


def _written(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
