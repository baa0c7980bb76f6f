"""What the dialects share: the request that each of them reads, and the replies that it writes."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PositiveInt

from orchestrator.data.messages import Tool, link_results_to_calls
from orchestrator.images.messages import with_pieces
from orchestrator.inference.engine import SamplingParams
from orchestrator.openai_api.types import WireModel
from orchestrator.records import Image, Message
from orchestrator.rollout.chat_model import ChatRequest, Reply
from orchestrator.serving.http_server import ApiError, Json, invalid_value, unsupported_parameter
from orchestrator.serving.jobs import Writer
from orchestrator.serving.logprobs import SpeltToken
from orchestrator.serving.response_format import JsonFormat
from orchestrator.serving.response_store import ResponseStore
from orchestrator.thinking import leading_thinking

NO_LIMIT = sys.maxsize
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
MIN_SAMPLING_VALUE = 1e-6
"""A lower temperature or top-p would overflow, or leave no token, and fail the whole batch."""

Kind = Literal["thinking", "text"]
ToolChoice = Literal["auto", "none", "required"]


def _whole(number: Any) -> Any:
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _listed(stop: Any) -> Any:
    return [stop] * bool(stop) if isinstance(stop, str) else stop


TokenLimit = Annotated[PositiveInt, BeforeValidator(_whole)]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[list[_Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed)]


class SamplingFields(WireModel):
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    stream: bool = False

    def sampling(self, max_tokens: int, stop: Sequence[str] = ()) -> SamplingParams:
        temperature = self.temperature if self.temperature >= MIN_SAMPLING_VALUE else 0.0
        top_p = max(self.top_p, MIN_SAMPLING_VALUE)
        return SamplingParams(min(max_tokens, NO_LIMIT), temperature, top_p, tuple(stop))


@dataclass(frozen=True, slots=True)
class ClientRequest:
    """What a client asks for, without the dialect in which it was sent."""

    chat: ChatRequest
    json_format: JsonFormat | None = None
    seed: int | None = None
    choices: int = 1
    top_logprobs: int | None = None
    """The number of alternatives to give with each token's logprob, or None for no logprobs."""
    unsupported: Sequence[str] = ()
    """The parameters that ask for something that is not supported."""
    ignored: Sequence[str] = ()
    """Those that have no effect, and whose client can do without it."""

    @property
    def chat_with_format(self) -> ChatRequest:
        return self.json_format.asked_for_in(self.chat) if self.json_format else self.chat


class Choice(NamedTuple):
    reply: Reply
    logprobs: list[SpeltToken] | None = None


class Piece(NamedTuple):
    """The next part of a choice that is streamed."""

    choice: int
    thinks: bool
    """Whether the model marks thinking itself."""
    text: str
    logprobs: list[SpeltToken] | None = None
    """Those of the tokens since the last piece."""


@dataclass(frozen=True)
class Served:
    """What is served under one base URL."""

    model: str
    count_tokens: Callable[[ChatRequest], int]
    responses: ResponseStore = field(default_factory=ResponseStore)


class Exchange(Writer[Piece, list[Choice]]):
    """One request and its response, in one dialect."""

    request: ClientRequest


Dialect = Callable[[Any, Served], Exchange]
"""Reads the body of a request. Raises `ApiError` or `MessageError`."""


class GrowingReply:
    """Divides a reply into its thinking and its text, and gives each part of those only once."""

    def __init__(self, start: str = "") -> None:
        """`start` is what the client wrote of the reply, and is left out."""
        self._start, self._text = start, ""
        self._given: Counter[Kind] = Counter()

    def add(self, piece: Piece) -> Iterator[tuple[Kind, str]]:
        self._text += piece.text
        parts = leading_thinking(self._text, is_partial=True) if piece.thinks else ("", self._text)
        return self._new(*parts, piece.thinks)

    def end(self, reply: Reply) -> Iterator[tuple[Kind, str]]:
        message = reply.message_for_client
        return self._new(message.get("reasoning_content", ""), message["content"], reply.thinks)

    def _new(self, thinking: str, text: str, thinks: bool) -> Iterator[tuple[Kind, str]]:
        if start := (leading_thinking(self._start)[1] if thinks else self._start).lstrip():
            text = text.lstrip()[len(start) :]
        parts: dict[Kind, str] = {"thinking": thinking, "text": text}
        for kind, part in parts.items():
            if new := part[self._given[kind] :]:
                self._given[kind] += len(new)
                yield kind, new


@dataclass
class Draft:
    """A message that a client has sent in several parts."""

    role: str
    content: list[str | Image] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    answers: str | None = None
    """For a tool's result, the id of the call."""

    def add(self, *content: str | Image) -> None:
        """Adds the content of one of the client's messages."""
        if new := [each for each in content if each != ""]:
            self.content += ["\n\n", *new] if self.content and self.role != "assistant" else new

    def add_call(self, call_id: str, name: str, arguments: Json) -> None:
        function = {"name": name, "arguments": arguments}
        self.calls.append({"id": call_id, "type": "function", "function": function})

    @property
    def message(self) -> Message:
        message = with_pieces({"role": self.role}, self.content)
        if (thinking := "\n".join(self.thoughts)).strip():
            message["reasoning_content"] = thinking
        if self.calls:
            message["tool_calls"] = self.calls
        return message if self.answers is None else message | {"tool_call_id": self.answers}


class Drafts(list[Draft]):
    """A conversation in which a turn may come as several messages, which many templates refuse."""

    def turn(self, role: str) -> Draft:
        """The message that a part in this role belongs to. An instruction after the start is the
        user's, since many templates would drop it, move it or fail on it."""
        if role == "system" and self and self[-1].role != "system":
            role = "user"
        if not self or self[-1].role != role:
            self.append(Draft(role))
        return self[-1]

    def add_result(self, call_id: str, content: list[str | Image]) -> None:
        self.append(Draft("tool", content, answers=call_id))

    @property
    def messages(self) -> list[Message]:
        link_results_to_calls(messages := [each.message for each in self])
        return messages


def function_tool(name: str, description: str | None, parameters: Json | None) -> Tool:
    function = {"name": name, "description": description, "parameters": parameters}
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given}


def hosted_tool(path: str, kind: str) -> ApiError:
    return unsupported_parameter(
        f"{path}.type",
        f"`{kind:.60}` is one of a provider's own tools, which this server lacks; turn it off, "
        "or give the model a function with a schema in its place",
    )


def with_tool_choice(
    chat: ChatRequest, mode: ToolChoice, names: Sequence[str] | None = None
) -> ChatRequest:
    """With `names`, the model may call only those tools."""
    known = {tool["function"]["name"] for tool in chat.tools}
    if not known.issuperset(names or ()) or (mode == "required" and not (known and names != [])):
        raise invalid_value("tool_choice", "it requires a function that is not among `tools`")
    if names is None:
        return replace(chat, tool_choice=mode)
    if mode == "required" and len(names) == 1:
        return replace(chat, tool_choice=mode, required_tool=names[0])
    allowed = set(names)
    tools = [tool for tool in chat.tools if tool["function"]["name"] in allowed]
    return replace(chat, tool_choice=mode, tools=tools)


def asked_for(fields: Json, harmless: Mapping[str, tuple[object, ...]]) -> list[str]:
    """Those of the parameters, such as `reasoning.effort`, whose value is not a harmless one."""

    def value(name: str) -> Any:
        found: Any = fields
        for key in name.split("."):
            found = found.get(key) if isinstance(found, dict) else None
        return found

    return [name for name, values in harmless.items() if value(name) not in (None, *values)]
