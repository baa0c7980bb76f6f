"""OpenAI's chat completions API."""

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic import Field

from orchestrator.data.messages import MessageError, read_messages, read_pieces, read_tools
from orchestrator.images.messages import with_pieces
from orchestrator.images.values import is_image_part
from orchestrator.openai_api.types import Usage, WireModel, to_wire_message
from orchestrator.records import Message
from orchestrator.rollout.chat_model import ChatRequest, Reply
from orchestrator.serving.dialects.base import (
    NO_LIMIT,
    Choice,
    ClientRequest,
    Exchange,
    GrowingReply,
    Kind,
    Piece,
    SamplingFields,
    Served,
    Stops,
    TokenLimit,
    asked_for,
    with_tool_choice,
)
from orchestrator.serving.http_server import (
    Json,
    invalid_value,
    unsupported_parameter,
    validate_body,
)
from orchestrator.serving.jobs import DONE, event
from orchestrator.serving.logprobs import MAX_ALTERNATIVES, SpeltToken, chat_logprobs
from orchestrator.serving.response_format import JsonFormat

MAX_CHOICES = 128

UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "frequency_penalty": (0,),
    "function_call": ("none",),
    "functions": ([],),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "prediction": (),
    "presence_penalty": (0,),
    "web_search_options": (),
}
"""Standard parameters that are not supported, each with the values that are harmless."""
IGNORED: dict[str, tuple[object, ...]] = {"reasoning_effort": (), "verbosity": ("medium",)}

_DELTA_KEYS: dict[Kind, str] = {"thinking": "reasoning_content", "text": "content"}


class _StreamOptions(WireModel):
    include_usage: bool = False


class OpenAISamplingFields(SamplingFields):
    """The fields that completions and chat completions have in common."""

    stop: Stops = Field(default_factory=list)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: _StreamOptions = _StreamOptions()


class _Message(WireModel):
    """The fields that reach the chat template. `read_messages` checks their values."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = ""
    images: Any = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    thinking: Any = None


class _Body(OpenAISamplingFields):
    messages: list[_Message] = Field(min_length=1)
    tools: Any = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_tokens: TokenLimit = NO_LIMIT
    max_completion_tokens: TokenLimit = NO_LIMIT
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    response_format: Any = None


class ChatCompletionExchange(Exchange):
    def __init__(self, fields: Any, served: Served) -> None:
        body = validate_body(_Body, fields)
        if body.top_logprobs and not body.logprobs:
            raise invalid_value("top_logprobs", "needs `logprobs` to be true")
        self.request = ClientRequest(
            _with_choice(_chat(body), body.tool_choice),
            _json_format(body.response_format),
            body.seed,
            body.n,
            body.top_logprobs if body.logprobs else None,
            asked_for(fields, UNSUPPORTED),
            asked_for(fields, IGNORED),
        )
        self.streams, self._streams_usage = body.stream, body.stream_options.include_usage
        name = f"chatcmpl-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": served.model}
        self._replies = defaultdict[int, GrowingReply](GrowingReply)
        self._sent_tokens: Counter[int] = Counter()
        """For each choice whose stream has begun."""

    def whole(self, result: list[Choice]) -> Json:
        entries = [
            _choice(
                index,
                _finish_reason(reply),
                logprobs,
                message=to_wire_message(reply.message_for_client),
            )
            for index, (reply, logprobs) in enumerate(result)
        ]
        return self._head | {"object": "chat.completion", "choices": entries, **_usage(result)}

    def events(self, part: Piece) -> Iterator[str]:
        return self._deltas(part.choice, self._replies[part.choice].add(part), part.logprobs)

    def last_events(self, result: list[Choice]) -> Iterator[str]:
        for index, (reply, logprobs) in enumerate(result):
            unsent = logprobs and logprobs[self._sent_tokens[index] :]
            yield from self._deltas(index, self._replies[index].end(reply), unsent)
            for number, call in enumerate(to_wire_message(reply.message).get("tool_calls", ())):
                yield self._chunk(_choice(index, delta={"tool_calls": [{"index": number, **call}]}))
            yield self._chunk(_choice(index, _finish_reason(reply), delta={}))
        if self._streams_usage:
            yield self._chunk(**_usage(result))
        yield DONE

    def _deltas(
        self, index: int, new: Iterable[tuple[Kind, str]], logprobs: list[SpeltToken] | None
    ) -> Iterator[str]:
        if index not in self._sent_tokens:
            yield self._chunk(_choice(index, delta={"role": "assistant", "content": ""}))
        self._sent_tokens[index] += len(logprobs or ())
        for kind, text in new:
            delta = {_DELTA_KEYS[kind]: text}
            yield self._chunk(_choice(index, None, logprobs or None, delta=delta))
            logprobs = None
        if logprobs:  # these tokens have no text of their own, or belong to a call
            yield self._chunk(_choice(index, None, logprobs, delta={}))

    def _chunk(self, *choices: Json, **others: Json) -> str:
        return event(self._head | {"object": "chat.completion.chunk", "choices": choices, **others})


def model_card(model: str) -> Json:
    return {"id": model, "object": "model", "created": 0, "owned_by": "rlrun"}


def model_list(model: str) -> Json:
    return {"object": "list", "data": [model_card(model)]}


def _chat(body: _Body) -> ChatRequest:
    try:
        tools = read_tools(body.tools)
    except MessageError as error:
        if error.path.endswith(".type"):
            raise unsupported_parameter(error.path, error.reason) from None
        raise
    given = [_fields(each, f"messages.{number}") for number, each in enumerate(body.messages)]
    messages = read_messages(given, tools)
    sampling = body.sampling(min(body.max_tokens, body.max_completion_tokens), body.stop)
    return ChatRequest(messages, sampling, tools, parallel_tool_calls=body.parallel_tool_calls)


def _fields(message: _Message, path: str) -> Message:
    """A tool's result that is not a list of parts is shown as JSON, which an image must not be."""
    fields = {key: value for key, value in message if value is not None}
    parts = message.content if isinstance(message.content, list) else [message.content]
    if message.role == "tool" and any(map(is_image_part, parts)):
        return with_pieces(
            fields, read_pieces([*(message.images or ()), *parts], f"{path}.content")[0]
        )
    return fields


def _with_choice(chat: ChatRequest, tool_choice: Any) -> ChatRequest:
    match tool_choice:
        case "auto" | "none" | "required":
            return with_tool_choice(chat, tool_choice)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return with_tool_choice(chat, mode, list(map(_chosen_name, tools)))
    return with_tool_choice(chat, "required", [_chosen_name(tool_choice)])


def _chosen_name(chosen: Any) -> str:
    match chosen:
        case {"function": {"name": str(name)}}:
            return name
    reason = "must be `auto`, `none`, `required`, a named function, or `allowed_tools` of those"
    raise invalid_value("tool_choice", reason)


def _json_format(response_format: Any) -> JsonFormat | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return JsonFormat("response_format")
        case {"type": "json_schema", "json_schema": dict(named)}:
            if isinstance(schema := named.get("schema"), dict | None):
                return JsonFormat("response_format", schema)
    raise invalid_value(
        "response_format",
        "its `type` must be `text`, `json_object`, or `json_schema` with an object at "
        "`json_schema.schema`",
    )


def _choice(
    index: int,
    finish_reason: str | None = None,
    logprobs: list[SpeltToken] | None = None,
    **body: Json,
) -> Json:
    written = None if logprobs is None else chat_logprobs(logprobs)
    return {"index": index, **body, "logprobs": written, "finish_reason": finish_reason}


def _finish_reason(reply: Reply) -> str:
    return "tool_calls" if "tool_calls" in reply.message else reply.turn.finish_reason


def _usage(choices: list[Choice]) -> Json:
    replies = [each.reply for each in choices]
    prompt, sampled = replies[0].prompt_tokens, sum(each.turn.token_count for each in replies)
    return {"usage": Usage(prompt_tokens=prompt, completion_tokens=sampled).with_total()}
