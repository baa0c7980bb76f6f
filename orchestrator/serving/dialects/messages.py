"""Anthropic's Messages API."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from orchestrator.data.messages import Tool, read_content, read_pieces
from orchestrator.inference.engine import ReplyError
from orchestrator.openai_api.types import WireModel
from orchestrator.records import Image
from orchestrator.redaction import redact
from orchestrator.rollout.chat_model import ChatRequest, Reply
from orchestrator.serving.dialects.base import (
    NO_LIMIT,
    Choice,
    ClientRequest,
    Drafts,
    Exchange,
    GrowingReply,
    Kind,
    Piece,
    SamplingFields,
    Served,
    Stops,
    TokenLimit,
    asked_for,
    function_tool,
    hosted_tool,
    with_tool_choice,
)
from orchestrator.serving.http_server import (
    ApiError,
    Json,
    as_api_error,
    invalid_value,
    unsupported_parameter,
    validate_body,
)
from orchestrator.serving.jobs import event
from orchestrator.serving.response_format import JsonFormat
from orchestrator.serving.response_store import ResponseStore, limit_recalled

HOSTED: dict[str, tuple[object, ...]] = {"compaction": (), "container": (), "mcp_servers": ([],)}
"""Parameters for what only Anthropic's service does, each with the values that are harmless."""
IGNORED: dict[str, tuple[object, ...]] = {
    "context_management.edits": ([],),
    "output_config.effort": (),
    "thinking.budget_tokens": (),
    "top_k": (0,),
}
"""Parameters that have no effect, each with the values that ask for none."""
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
}
THREAD_NOT_FOUND = "thread_not_found"
"""A client that gets this code sends the whole conversation again."""
SIGNATURE = "unsigned"
"""Clients drop a thinking block that has none."""
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
"""Claude Code starts its system prompt with this. It is no instruction, and it changes with each
request, so no prompt would continue the last."""


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_Blocks = Annotated[list[Json], BeforeValidator(_as_blocks)]


class _Message(WireModel):
    role: Literal["user", "assistant", "system"]
    content: _Blocks = Field(default_factory=list)


class _Tool(WireModel):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None


class _ToolChoice(WireModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(WireModel):
    type: str = "disabled"


class _Format(WireModel):
    type: Literal["json_schema"]
    wanted: Annotated[Json, Field(alias="schema")]


class _OutputConfig(WireModel):
    format: _Format | None = None


class _Thread(WireModel):
    type: Literal["create", "continue"]
    previous_message_id: str = ""


class _Conversation(WireModel):
    """The part of a request that a thread keeps."""

    system: _Blocks = Field(default_factory=list)
    tools: list[_Tool] = Field(default_factory=list)
    messages: list[_Message]


class _Body(_Conversation, SamplingFields):
    thread: _Thread | None = None
    max_tokens: TokenLimit = NO_LIMIT
    stop_sequences: Stops = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None


class MessagesExchange(Exchange):
    def __init__(self, fields: Any, served: Served) -> None:
        body = validate_body(_Body, fields)
        if hosted := asked_for(fields, HOSTED):
            raise unsupported_parameter(hosted[0])
        earlier = _continued(body, served.responses)
        chat, json_format = _chat(body, earlier), _json_format(body)
        self._thread = earlier if body.thread else None
        earlier.messages += body.messages
        if json_format and chat.continue_final_message:
            raise invalid_value(json_format.parameter, "cannot be used with a prefilled reply")
        self.request = ClientRequest(chat, json_format, ignored=asked_for(fields, IGNORED))
        self.streams, self._served = body.stream, served
        # A client that has not asked for thinking may take the first block for the text.
        self._shows_thinking = body.thinking.type != "disabled"
        start = chat.messages[-1]["content"] if chat.continue_final_message else ""
        self._reply = GrowingReply(start)
        self._id, self._has_begun = f"msg_{secrets.token_hex(12)}", False
        self._blocks: list[Json] = []
        self._open: Kind | None = None

    def whole(self, result: list[Choice]) -> Json:
        reply = result[0].reply
        for _ in self._last_blocks(reply):
            pass
        return self._message(_usage(reply.prompt_tokens, reply.turn.token_count)) | _ending(reply)

    def events(self, part: Piece) -> Iterator[str]:
        if not self._has_begun:
            try:
                count = self._served.count_tokens(self.request.chat_with_format)
            except ReplyError as error:
                raise as_api_error(error) from None
            yield self._start(count)
        yield from self._add(self._reply.add(part))

    def last_events(self, result: list[Choice]) -> Iterator[str]:
        reply = result[0].reply
        if not self._has_begun:
            yield self._start(reply.prompt_tokens)
        yield from self._last_blocks(reply)
        usage = _usage(reply.prompt_tokens, reply.turn.token_count)
        yield _event("message_delta", delta=_ending(reply), usage=usage)
        yield _event("message_stop")

    def error_events(self, error: ApiError) -> list[str]:
        return [event(error_body(error), "error")]

    def ping(self) -> list[str]:
        return [_event("ping")]

    def _message(self, usage: Json) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._served.model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _start(self, prompt_tokens: int) -> str:
        self._has_begun = True
        return _event("message_start", message=self._message(_usage(prompt_tokens, 0)))

    def _add(self, new: Iterable[tuple[Kind, str]]) -> Iterator[str]:
        for kind, text in new:
            if kind == "thinking" and not self._shows_thinking:
                continue
            if kind != self._open:
                yield from self._close_block()
                signed = {"signature": ""} if kind == "thinking" else {}
                yield self._open_block({"type": kind, kind: "", **signed})
                self._open = kind
            self._blocks[-1][kind] += text
            yield self._delta({"type": f"{kind}_delta", kind: text})

    def _last_blocks(self, reply: Reply) -> Iterator[str]:
        yield from self._add(self._reply.end(reply))
        calls = [call for call in reply.turn.tool_calls if not call.fault]
        if not (calls or self._blocks):  # clients count on a first block
            yield from self._add([("text", "")])
        yield from self._close_block()
        for call in calls:
            yield self._open_block(
                {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
            )
            self._blocks[-1]["input"] = call.arguments
            text = json.dumps(call.arguments, ensure_ascii=False)
            yield self._delta({"type": "input_json_delta", "partial_json": text})
            yield self._block_event("stop")
        if self._thread:
            kept = self._thread.model_dump(exclude={"messages"})  # which would take images apart
            own = {"role": "assistant", "content": self._blocks}
            kept["messages"] = [*map(dict, self._thread.messages), own]
            self._served.responses.put(f"thread {self._id}", kept)

    def _open_block(self, block: Json) -> str:
        self._blocks.append(block)
        return self._block_event("start", content_block=block)

    def _close_block(self) -> Iterator[str]:
        if self._open == "thinking":
            self._blocks[-1]["signature"] = SIGNATURE
            yield self._delta({"type": "signature_delta", "signature": SIGNATURE})
        if self._open:
            yield self._block_event("stop")
        self._open = None

    def _delta(self, delta: Json) -> str:
        return self._block_event("delta", delta=delta)

    def _block_event(self, name: str, **fields: Json) -> str:
        return _event(f"content_block_{name}", index=len(self._blocks) - 1, **fields)


def token_count(count: int) -> Json:
    return {"input_tokens": count}


def error_body(error: ApiError) -> Json:
    kind = "api_error" if error.status >= 500 else "invalid_request_error"
    # Clients know a full context by these words.
    start = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    fields = {"type": ERROR_TYPES.get(error.status, kind), "message": start + redact(str(error))}
    details = {"details": {"error_code": error.code}} if error.code == THREAD_NOT_FOUND else {}
    return {"type": "error", "error": fields | details}


def model_card(model: str) -> Json:
    named = {"type": "model", "id": model, "display_name": model}
    return named | {"created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}


def model_list(model: str) -> Json:
    return {"data": [model_card(model)], "has_more": False, "first_id": model, "last_id": model}


def _continued(body: _Body, store: ResponseStore) -> _Conversation:
    """What comes before the request's own messages."""
    if not body.thread or body.thread.type == "create":
        return _Conversation(system=body.system, tools=body.tools, messages=[])
    if body.system or body.tools:
        reason = "keeps the `system` and `tools` that it was created with; leave them out"
        raise invalid_value("thread", reason)
    name = body.thread.previous_message_id
    if (kept := store.get(f"thread {name}")) is None:
        reason = f"no thread that is kept here has the message `{name:.100}`"
        raise ApiError(404, reason, THREAD_NOT_FOUND, "thread.previous_message_id")
    limit_recalled(kept.size)
    return _Conversation.model_validate(kept.value)


def _chat(body: _Body, earlier: _Conversation) -> ChatRequest:
    drafts, choice = Drafts(), body.tool_choice
    if system := BILLING_LINE.sub("", read_content(earlier.system, "system")[0]):
        drafts.turn("system").add(system)
    for number, message in enumerate(earlier.messages + body.messages, -len(earlier.messages)):
        read = _read_reply if message.role == "assistant" else _read_input
        read(drafts, message, f"messages.{number}.content")
    if not drafts or drafts[-1].role == "system":
        raise invalid_value("messages", "must have a message of the user's")
    if (is_prefilled := drafts[-1].role == "assistant") and drafts[-1].calls:
        raise invalid_value("messages", "the last has a `tool_use`, so a `tool_result` must follow")
    chat = ChatRequest(
        drafts.messages,
        body.sampling(body.max_tokens, body.stop_sequences),
        [_read_tool(each, f"tools.{number}") for number, each in enumerate(earlier.tools)],
        continue_final_message=is_prefilled,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
    )
    if choice.type == "tool":
        return with_tool_choice(chat, "required", [choice.name])
    return with_tool_choice(chat, "required" if choice.type == "any" else choice.type)


def _read_reply(drafts: Drafts, message: _Message, path: str) -> None:
    reply = drafts.turn("assistant")
    for number, block in enumerate(message.content):
        match block:
            case {"type": "thinking", "thinking": str(thinking)}:
                reply.thoughts.append(thinking)
            case {"type": "redacted_thinking"}:
                pass  # only the provider that wrote it can read it
            case {"type": "tool_use", "id": str(call), "name": str(name), "input": dict(given)}:
                reply.add_call(call, name, given)
            case _:
                reply.add(_text(block, f"{path}.{number}"))


def _read_input(drafts: Drafts, message: _Message, path: str) -> None:
    """Results come first, since templates expect them straight after the calls."""
    parts: list[str | Image] = []
    for number, block in enumerate(message.content):
        match block:
            case {"type": "tool_result", "tool_use_id": str(call)}:
                where = f"{path}.{number}.content"
                drafts.add_result(call, read_pieces(block.get("content") or "", where)[0])
            case {"type": "image", "image": Image() as image}:
                parts.append(image)
            case _:
                parts.append(_text(block, f"{path}.{number}"))
    if parts or (message.role == "user" and not message.content):
        drafts.turn(message.role).add(*read_pieces(parts)[0])


def _text(block: Json, path: str) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "text" | "image" | "thinking" | "tool_use" | "tool_result" as kind}:
            raise invalid_value(path, f"this `{kind}` block lacks a field, or has the wrong role")
    kind = block.get("type")
    reason = f"a block of type `{kind!s:.40}` is not supported; only text and images are"
    raise invalid_value(path, reason)


def _read_tool(tool: _Tool, path: str) -> Tool:
    if tool.type != "custom":
        raise hosted_tool(path, tool.type)
    if not tool.name:
        raise invalid_value(f"{path}.name", "is required, as text")
    return function_tool(tool.name, tool.description, tool.input_schema)


def _json_format(body: _Body) -> JsonFormat | None:
    if given := body.output_config.format:
        return JsonFormat("output_config.format", given.wanted)
    return JsonFormat("output_format", body.output_format.wanted) if body.output_format else None


def _event(name: str, **fields: Any) -> str:
    return event({"type": name, **fields}, name)


def _ending(reply: Reply) -> Json:
    if "tool_calls" in reply.message:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    if reply.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
    reason = "max_tokens" if reply.turn.finish_reason == "length" else "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(prompt_tokens: int, sampled_tokens: int) -> Json:
    cached = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
    return {"input_tokens": prompt_tokens, "output_tokens": sampled_tokens, **cached}
