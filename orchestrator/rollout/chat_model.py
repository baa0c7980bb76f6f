"""A model as episodes and the HTTP API use it: messages go in, and a reply comes out."""

import asyncio
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from orchestrator.images.messages import images_in
from orchestrator.inference.engine import ContextLimitError, SamplingParams
from orchestrator.records import Message, Segment, ToolCall, Turn
from orchestrator.thinking import leading_thinking

OnText = Callable[[str], None]
OnPiece = Callable[[bool, str], None]
"""Like `OnText`, but it is first told whether the model `thinks`."""

CHARACTERS_PER_TOKEN = 4
"""An estimate, for where there is no tokenizer."""
PIXELS_PER_TOKEN, MAX_IMAGE_TOKENS = 750, 1600
"""Likewise for an image, which providers scale down if it is large."""

UNANSWERED_CALL_S = 2.0
"""How long a replay holds a harness's call for which it has no reply. One that ended or crashed
while this call was waiting then has the time to do so again."""

CLOSING_TAG = re.compile(r"([<\[])/([\w:.-]+)")
"""Matches the start of a tag such as `</answer>` or `[/ANSWER]`."""


@dataclass(frozen=True, slots=True)
class ChatRequest:
    messages: list[Message]
    """Each `content` is text, and the `arguments` of each call are a dict."""
    sampling: SamplingParams
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None
    """The tool that must be called. With `required` and no name here, any tool will do."""
    continue_final_message: bool = False
    """Whether the last message is the start of the reply. The `Reply` then includes that start."""
    wants_token_texts: bool = False
    is_retry: bool = False
    """Whether the client says that it has sent this request before."""
    parallel_tool_calls: bool = True
    seat: str | None = None
    """The seat that is to reply, in an episode that has several."""

    def allowed_calls(self, calls: list[ToolCall]) -> list[ToolCall]:
        """Without `parallel_tool_calls`, none after the first valid one counts."""
        valid = [number for number, call in enumerate(calls) if not call.fault]
        return calls[: valid[0] + 1] if valid and not self.parallel_tool_calls else calls

    @property
    def key(self) -> int:
        """Is equal, within one process, for requests with the same prompt."""
        return hash(repr((self.seat, self.messages, self.tools)))


@dataclass(frozen=True, slots=True)
class Reply:
    turn: Turn
    content: str
    """The text of the reply, without the tool calls that could be parsed."""
    prompt_tokens: int
    thinks: bool = False
    """Whether the model marks thinking itself. If not, `<think>` is ordinary text."""
    reasoning_content: str | None = None
    """Thinking that an endpoint sent apart from the content. Empty if it hid the thinking."""
    request_key: int | None = None
    """That of the harness's request which it answers."""
    stop_string: str | None = None
    """The one that ended the reply, if that is known."""

    @property
    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning_content is not None:
            message["reasoning_content"] = self.reasoning_content
        if calls := [call_as_dict(call) for call in self.turn.tool_calls if not call.fault]:
            message["tool_calls"] = calls
        return message

    @property
    def message_for_client(self) -> Message:
        """The message as the HTTP APIs give it, with thinking in `reasoning_content`."""
        thinking, content = leading_thinking(self.content) if self.thinks else ("", self.content)
        apart = {"reasoning_content": thinking} if thinking else {}
        return self.message | {"content": content} | apart


class Conversation(Protocol):
    @property
    def segments(self) -> list[Segment]:
        """The tokens of the conversation so far. Empty if the engine gives no tokens."""

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        """Samples the next reply. Calls must not overlap.

        Any exception other than `ReplyError` means that the engine has failed. `on_text` may be
        called with successive pieces of the reply's `content`."""

    def prepare_observation(self, message: Message, max_tokens: int | None) -> Message:
        """Returns an environment's message as the model may see it, with its text cut to
        `max_tokens`. Every image stays."""


class ChatModel(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def thinks(self) -> bool:
        """What `Reply.thinks` will be for a reply that is streamed."""

    @property
    def sees_images(self) -> bool: ...

    def count_tokens(self, request: ChatRequest) -> int:
        """The length of the prompt. Any thread may call this. Raises `ReplyError`."""

    def start_conversation(
        self, max_tokens: int, affinity: str = "", has_turns: bool = False
    ) -> Conversation:
        """`max_tokens` limits a prompt together with its reply. Conversations with the same
        `affinity` are likely to share a prefix, and `has_turns` keeps a KV cache between turns."""


class TextChatModel(ABC):
    """A person, a function or a client in a model's place. It has no tokenizer and keeps no tokens,
    so it is also its own conversation."""

    sees_images = True

    @property
    def segments(self) -> list[Segment]:
        return []

    def count_tokens(self, request: ChatRequest) -> int:
        return estimate_tokens(request)

    def start_conversation(
        self, max_tokens: int, affinity: str = "", has_turns: bool = False
    ) -> Conversation:
        return self

    def prepare_observation(self, message: Message, max_tokens: int | None) -> Message:
        return message

    @abstractmethod
    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply: ...


def call_as_dict(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


@dataclass(frozen=True)
class ReplayChatModel:
    """Repeats the replies of an episode that has already been run."""

    original: ChatModel
    replies: Sequence[Reply]
    asks_again: bool = False
    """Whether the original is also asked, to see that it still works. Its reply is used only once
    the recorded ones have run out."""

    @property
    def name(self) -> str:
        return self.original.name

    @property
    def thinks(self) -> bool:
        return self.original.thinks

    @property
    def sees_images(self) -> bool:
        return self.original.sees_images

    def count_tokens(self, request: ChatRequest) -> int:
        return self.original.count_tokens(request)

    def start_conversation(
        self, max_tokens: int, affinity: str = "", has_turns: bool = False
    ) -> "ReplayConversation":
        original = self.original.start_conversation(max_tokens)
        return ReplayConversation(original, self.replies, self.asks_again)


class ReplayConversation:
    def __init__(self, original: Conversation, replies: Sequence[Reply], asks_again: bool) -> None:
        self._original, self._replies, self._asks_again = original, list(replies), asks_again
        self._holds_a_call = any(each.request_key is not None for each in replies)

    @property
    def segments(self) -> list[Segment]:
        return []

    def prepare_observation(self, message: Message, max_tokens: int | None) -> Message:
        return self._original.prepare_observation(message, max_tokens)

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        fresh = await self._original.reply(request) if self._asks_again else None
        if not self._replies:
            if fresh:
                return fresh
            if self._holds_a_call:
                await asyncio.sleep(UNANSWERED_CALL_S)
                self._holds_a_call = False
            raise ContextLimitError("the recorded replies are used up")
        keys, key = [each.request_key for each in self._replies], request.key
        reply = self._replies.pop(keys.index(key) if key in keys else 0)
        turn = replace(reply.turn, reward=0.0, token_rewards=None, info={}, snapshot=None)
        return replace(reply, turn=turn)


def estimate_tokens(request: ChatRequest) -> int:
    """The length of the prompt, for a model whose tokenizer is not at hand."""
    text = json.dumps([request.tools, request.messages], ensure_ascii=False, default=lambda _: 0)
    areas = (image.width * image.height for image in images_in(request.messages))
    seen = sum(min(-(-area // PIXELS_PER_TOKEN), MAX_IMAGE_TOKENS) for area in areas)
    return len(text) // CHARACTERS_PER_TOKEN + seen


def cannot_see(model: ChatModel) -> str:
    return f"the request has an image, and `{model.name}` cannot read images; it takes only text"


def closing_stops(stop: Iterable[str]) -> tuple[str, ...]:
    """The stop strings that hold a closing tag."""
    return tuple(string for string in stop if CLOSING_TAG.search(string))


def cut_at_stop(text: str, stop: Iterable[str], kept: Collection[str] = (), start: str = "") -> str:
    """Returns the text before the first stop string that sampling would meet.

    A stop string in `kept` stays in the text if it closes an open tag. `start` is the part of the
    reply that was written for the model, and not sampled."""
    if (string := first_stop(text, stop, kept)) is None:
        return start + text
    before = start + text[: text.find(string)]
    return before + string if string in kept and _closes_a_tag(string, before) else before


def first_stop(text: str, stop: Iterable[str], kept: Collection[str] = ()) -> str | None:
    """The stop string that sampling would meet first."""
    return min(
        (string for string in stop if string in text),
        key=lambda string: (text.find(string) + len(string), string not in kept, -len(string)),
        default=None,
    )


def _closes_a_tag(string: str, before: str) -> bool:
    for bracket, name in CLOSING_TAG.findall(string):
        tags = re.findall(rf"{re.escape(bracket)}(/?){re.escape(name)}[\s>\]]", before)
        if tags.count("") > tags.count("/") or tags[-1:] == [""]:
            return True
    return False
