"""OpenAI's Responses API."""

import json
import secrets
import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field

from orchestrator.data.messages import Tool, as_object, read_content, read_pieces
from orchestrator.images.values import is_image_part
from orchestrator.openai_api.types import WireModel
from orchestrator.records import Image, ToolCall
from orchestrator.rollout.chat_model import ChatRequest
from orchestrator.serving.dialects.base import (
    NO_LIMIT,
    Choice,
    ClientRequest,
    Draft,
    Drafts,
    Exchange,
    GrowingReply,
    Kind,
    Piece,
    SamplingFields,
    Served,
    TokenLimit,
    asked_for,
    function_tool,
    hosted_tool,
    with_tool_choice,
)
from orchestrator.serving.http_server import (
    ApiError,
    Json,
    invalid_value,
    unsupported_parameter,
    validate_body,
)
from orchestrator.serving.jobs import COMMENT, event
from orchestrator.serving.logprobs import MAX_ALTERNATIVES, SpeltToken, chat_logprobs
from orchestrator.serving.response_format import JsonFormat
from orchestrator.serving.response_store import ResponseStore, limit_recalled

HOSTED: dict[str, tuple[object, ...]] = {"background": (False,), "conversation": (), "prompt": ()}
"""Parameters for what only OpenAI's service keeps, each with the values that are harmless."""
UNSUPPORTED: dict[str, tuple[object, ...]] = {"frequency_penalty": (0,), "presence_penalty": (0,)}
IGNORED: dict[str, tuple[object, ...]] = {
    "context_management": ([],),
    "reasoning.effort": (),
    "text.verbosity": ("medium",),
    "truncation": ("disabled",),
}
ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
    "truncation": "disabled",
}
"""The parameters that a response repeats, with their defaults."""
TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
"""A custom tool takes free text, so the model sees it as a function with these parameters."""
NOT_KEPT = "is not kept here: it was made with `store` false, or has made room for newer ones"


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class _Text(WireModel):
    format: Any = None


class _Body(SamplingFields):
    input: Annotated[list[Json], BeforeValidator(_as_items)] = Field(default_factory=list)
    instructions: str = ""
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: TokenLimit = NO_LIMIT
    tools: list[Json] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    include: list[str] = Field(default_factory=list)
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)


class _ClientTool(NamedTuple):
    """A tool as the model is shown it, and as the client knows it."""

    shown: Tool
    name: str
    namespace: str | None
    takes_text: bool


class ResponsesExchange(Exchange):
    def __init__(self, fields: Any, served: Served) -> None:
        body = validate_body(_Body, fields)
        if hosted := asked_for(fields, HOSTED):
            raise unsupported_parameter(hosted[0])
        located = list(_all_items(body, served.responses))
        self._input = [item for item, _ in located]
        self._tools = {each.shown["function"]["name"]: each for each in _all_tools(body, located)}
        chat = ChatRequest(
            _read_items(body.instructions, located).messages,
            body.sampling(body.max_output_tokens),
            [each.shown for each in self._tools.values()],
            parallel_tool_calls=body.parallel_tool_calls,
        )
        has_logprobs = "message.output_text.logprobs" in body.include
        self.request = ClientRequest(
            _with_choice(chat, body.tool_choice),
            _json_format(body.text.format),
            top_logprobs=body.top_logprobs if has_logprobs else None,
            unsupported=asked_for(fields, UNSUPPORTED),
            ignored=asked_for(fields, IGNORED),
        )
        self.streams, self._store = body.stream, served.responses if body.store else None
        self._output: list[Json] = []
        self._response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": served.model,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{key: ECHOED[key] if fields.get(key) is None else fields[key] for key in ECHOED},
        }
        self._reply, self._numbers, self._has_begun = GrowingReply(), count(), False
        self._open: Kind | None = None
        self._texts: list[str] = []
        """Those of the open item."""

    def whole(self, result: list[Choice]) -> Json:
        for _ in self._finish(result[0]):
            pass
        return self._response

    def events(self, part: Piece) -> Iterator[str]:
        yield from self._begin()
        yield from self._add(self._reply.add(part))

    def last_events(self, result: list[Choice]) -> Iterator[str]:
        yield from self._begin()
        yield from self._finish(result[0])
        yield self._progress(self._response["status"])

    def error_events(self, error: ApiError) -> Iterator[str]:
        """Some clients read only one of these events, and some only the nested error."""
        fault = error.body["error"]
        fault |= {"code": fault["code"] or "server_error"}
        flat = {key: fault[key] for key in ("code", "message", "param")}
        yield self._event("error", **flat, error=fault)
        self._response |= {"status": "failed", "error": flat}
        yield self._progress("failed")

    def ping(self) -> Iterator[str]:
        """Some clients time out between events, which a comment is not."""
        if self._has_begun:
            yield COMMENT if self._output else self._progress("in_progress")
        yield from self._begin()

    def _begin(self) -> Iterator[str]:
        if not self._has_begun:
            self._has_begun = True
            yield from map(self._progress, ("created", "in_progress"))

    def _add(self, new: Iterable[tuple[Kind, str]]) -> Iterator[str]:
        for kind, text in new:
            if kind != self._open:
                yield from self._close_item()
                yield from self._open_item(kind)
            self._texts.append(text)
            if kind == "thinking":
                yield self._item_event("reasoning_summary_text.delta", summary_index=0, delta=text)
            else:
                yield self._item_event(
                    "output_text.delta", content_index=0, delta=text, logprobs=[]
                )

    def _open_item(self, kind: Kind) -> Iterator[str]:
        self._open, self._texts = kind, []
        if kind == "thinking":
            yield self._added({"id": _new_id("rs"), "type": "reasoning", "summary": []})
            part = {"type": "summary_text", "text": ""}
            yield self._item_event("reasoning_summary_part.added", summary_index=0, part=part)
        else:
            message = {"id": _new_id("msg"), "type": "message", "role": "assistant"}
            yield self._added(message | {"status": "in_progress", "content": []})
            yield self._item_event("content_part.added", content_index=0, part=_text_part(""))

    def _close_item(
        self, status: str = "completed", logprobs: list[SpeltToken] | None = None
    ) -> Iterator[str]:
        text = "".join(self._texts)
        if self._open == "thinking":  # most clients keep only the summary
            part = {"type": "summary_text", "text": text}
            yield self._item_event("reasoning_summary_text.done", summary_index=0, text=text)
            yield self._item_event("reasoning_summary_part.done", summary_index=0, part=part)
            yield self._done(summary=[part], content=[{"type": "reasoning_text", "text": text}])
        elif self._open:
            part = _text_part(text, logprobs)
            said = {"text": text, "logprobs": part["logprobs"]}
            yield self._item_event("output_text.done", content_index=0, **said)
            yield self._item_event("content_part.done", content_index=0, part=part)
            yield self._done(content=[part], status=status)
        self._open = None

    def _call(self, call: ToolCall) -> Iterator[str]:
        tool = self._tools.get(call.name) or _ClientTool({}, call.name, None, False)
        text = json.dumps(call.arguments, ensure_ascii=False)
        kind, key, prefix = "function_call", "arguments", "fc"
        if tool.takes_text:
            kind, key, prefix = "custom_tool_call", "input", "ctc"
            text = given if isinstance(given := call.arguments.get("input"), str) else text
        item = {"id": _new_id(prefix), "type": kind, "call_id": call.id, "name": tool.name}
        item |= {"namespace": tool.namespace} if tool.namespace else {}
        yield self._added(item | {key: "", "status": "in_progress"})
        yield self._item_event(f"{kind}_{key}.delta", delta=text)
        yield self._item_event(f"{kind}_{key}.done", name=tool.name, **{key: text})
        yield self._done(status="completed", **{key: text})

    def _finish(self, choice: Choice) -> Iterator[str]:
        reply = choice.reply
        calls = [call for call in reply.turn.tool_calls if not call.fault]
        is_cut_off = reply.turn.finish_reason == "length" and not calls
        status = "incomplete" if is_cut_off else "completed"
        yield from self._add(self._reply.end(reply))
        if not calls and self._open != "text":  # an agent without a message would ask again
            yield from self._add([("text", "")])
        yield from self._close_item(status, choice.logprobs)
        for call in calls:
            yield from self._call(call)
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "usage": _usage(reply.prompt_tokens, reply.turn.token_count),
        }
        if self._store:
            for item in self._output:
                self._store.put(f"item {item['id']}", item)
            kept = {"response": self._response, "input": self._input}
            self._store.put(f"response {self._response['id']}", kept)

    def _added(self, item: Json) -> str:
        self._output.append(item)
        index = len(self._output) - 1
        return self._event("response.output_item.added", output_index=index, item=item)

    def _done(self, **fields: Any) -> str:
        index, item = len(self._output) - 1, self._output[-1]
        item |= fields
        return self._event("response.output_item.done", output_index=index, item=item)

    def _item_event(self, what: str, /, **fields: Any) -> str:
        index, item = len(self._output) - 1, self._output[-1]
        return self._event(f"response.{what}", item_id=item["id"], output_index=index, **fields)

    def _progress(self, state: str) -> str:
        return self._event(f"response.{state}", response=self._response)

    def _event(self, kind: str, /, **fields: Any) -> str:
        return event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)


def token_count(tokens: int) -> Json:
    return {"object": "response.input_tokens", "input_tokens": tokens}


def stored_response(store: ResponseStore, name: str) -> Json:
    if (kept := store.get(f"response {name}")) is None:
        raise ApiError(404, f"the response `{name:.100}` {NOT_KEPT}", "not_found")
    response: Json = kept.value["response"]
    return response


def delete_response(store: ResponseStore, name: str) -> Json:
    for item in stored_response(store, name)["output"]:
        store.remove(f"item {item['id']}")
    store.remove(f"response {name}")
    return {"id": name, "object": "response", "deleted": True}


def _all_items(body: _Body, store: ResponseStore) -> Iterator[tuple[Json, str]]:
    """Yields each item of the conversation with its path, including those that are referred to."""
    size = 0

    def recall(kind: str, name: str, path: str, code: str) -> Any:
        nonlocal size
        if (kept := store.get(f"{kind} {name}")) is None:
            raise ApiError(400, f"the {kind} `{name:.100}` {NOT_KEPT}", code, path)
        limit_recalled(size := size + kept.size)
        return kept.value

    if name := body.previous_response_id:
        path = "previous_response_id"
        earlier = recall("response", name, path, "previous_response_not_found")
        yield from ((item, path) for item in earlier["input"] + earlier["response"]["output"])
    for number, item in enumerate(body.input):
        path = f"input.{number}"
        if item.get("type") in (None, "item_reference") and "role" not in item and "id" in item:
            yield recall("item", str(item["id"]), path, "item_not_found"), path
        else:
            yield item, path


def _read_items(instructions: str, items: list[tuple[Json, str]]) -> Drafts:
    drafts = Drafts()
    if instructions:
        drafts.turn("system").add(instructions)
    for item, path in items:
        _read_item(drafts, {"type": "message"} | _without_nulls(item), path)
    if not drafts:
        raise invalid_value("input", "must be text, or a list with a message in it")
    return drafts


def _read_item(drafts: Drafts, item: Json, path: str) -> None:
    match item:
        case {"type": "message", "role": "assistant"}:
            _reply_for(drafts, "text").add(*_texts(item, "content", path))
        case {"type": "message", "role": "user" | "system" | "developer" as role}:
            content = _content(item, "content", path)
            drafts.turn("user" if role == "user" else "system").add(*content)
        case {"type": "reasoning"}:
            if thoughts := _texts(item, "content" if item.get("content") else "summary", path):
                _reply_for(drafts, "thinking").thoughts += thoughts
        case {"type": "function_call", "call_id": str(call), "name": str()}:
            arguments = as_object(item.get("arguments") or {}, f"{path}.arguments")
            drafts.turn("assistant").add_call(call, _shown_name(item), arguments)
        case {"type": "custom_tool_call", "call_id": str(call), "name": str(), "input": str(text)}:
            drafts.turn("assistant").add_call(call, _shown_name(item), {"input": text})
        case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(call)}:
            drafts.add_result(call, _content(item, "output", path))
        case {"type": "additional_tools"}:
            pass  # `_all_tools` reads these
        case {"type": "message"}:
            reason = "must be `user`, `assistant`, `system` or `developer`"
            raise invalid_value(f"{path}.role", reason)
        case {"type": "function_call" | "custom_tool_call"}:
            raise invalid_value(path, "needs a `call_id`, a `name`, and `arguments` or `input`")
        case {"type": "function_call_output" | "custom_tool_call_output"}:
            raise invalid_value(f"{path}.call_id", "is required, as text")
        case _:
            reason = f"an item of type `{item['type']!s:.40}` is not supported"
            raise unsupported_parameter(f"{path}.type", reason)


def _reply_for(drafts: Drafts, kind: Kind) -> Draft:
    """The items of a reply are its thinking, one message and its calls. Any more begin another."""
    reply = drafts.turn("assistant")
    if reply.content or (kind == "thinking" and reply.calls):
        drafts.append(Draft("assistant"))
    return drafts[-1]


def _content(item: Json, key: str, path: str) -> list[str | Image]:
    given, where = item.get(key, []), f"{path}.{key}"
    if isinstance(given, list):
        given = [
            part if is_image_part(part) else _part_text(part, f"{where}.{number}")
            for number, part in enumerate(given)
        ]
    return read_pieces(given, where)[0]


def _texts(item: Json, key: str, path: str) -> list[str]:
    if not isinstance(parts := item.get(key, []), list):
        return [read_content(parts, f"{path}.{key}")[0]]
    return [_part_text(part, f"{path}.{key}.{number}") for number, part in enumerate(parts)]


def _part_text(part: Any, path: str) -> str:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
        case _ if is_image_part(part):
            raise invalid_value(path, "an image cannot go here, where only text may")
        case {"type": str(kind)} if not kind.endswith("text"):
            reason = f"a part of type `{kind:.40}` is not supported; only text and images are"
            raise invalid_value(path, reason)
    raise invalid_value(path, 'must be {"type": "input_text", "text": "..."}')


def _all_tools(body: _Body, items: list[tuple[Json, str]]) -> Iterator[_ClientTool]:
    yield from _read_tools(body.tools, "tools")
    for item, path in items:
        if item.get("type") == "additional_tools":
            yield from _read_tools(item.get("tools"), f"{path}.tools")


def _read_tools(tools: Any, path: str, namespace: str | None = None) -> Iterator[_ClientTool]:
    if not isinstance(tools, list) or not all(isinstance(each, dict) for each in tools):
        raise invalid_value(path, "must be a list of objects")
    for number, given in enumerate(tools):
        where, kind = f"{path}.{number}", str(given.get("type") or "function")
        if kind not in ("function", "custom", "namespace"):
            raise hosted_tool(where, kind)
        name, description, parameters = map(given.get, ("name", "description", "parameters"))
        if not (name and isinstance(name, str)):
            raise invalid_value(f"{where}.name", "is required, as text")
        if not (isinstance(description, str | None) and isinstance(parameters, dict | None)):
            raise invalid_value(where, "its `description` must be text, and `parameters` an object")
        if kind == "namespace":
            yield from _read_tools(given.get("tools"), f"{where}.tools", name)
            continue
        if kind == "custom":
            description, parameters = _with_grammar(description, given.get("format")), TEXT_INPUT
        shown_name = _shown_name({"name": name, "namespace": namespace})
        shown = function_tool(shown_name, description, parameters)
        yield _ClientTool(shown, name, namespace, takes_text=kind == "custom")


def _with_grammar(description: str | None, text_format: Any) -> str | None:
    match text_format:
        case {"syntax": str(syntax), "definition": str(grammar)}:
            rule = f"The input must fit this {syntax} grammar:\n{grammar}"
            return "\n\n".join(filter(None, [description, rule]))
    return description


def _shown_name(named: Json) -> str:
    namespace = named.get("namespace")
    return f"{namespace}__{named['name']}" if namespace else str(named["name"])


def _with_choice(chat: ChatRequest, tool_choice: Any) -> ChatRequest:
    match tool_choice:
        case "auto" | "none" | "required":
            return with_tool_choice(chat, tool_choice)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return with_tool_choice(chat, mode, list(map(_chosen_name, tools)))
    return with_tool_choice(chat, "required", [_chosen_name(tool_choice)])


def _chosen_name(chosen: Any) -> str:
    match chosen:
        case {"type": "function" | "custom", "name": str()}:
            return _shown_name(chosen)
    reason = "must be `auto`, `none`, `required`, a named function, or `allowed_tools` of those"
    raise invalid_value("tool_choice", reason)


def _json_format(text_format: Any) -> JsonFormat | None:
    match text_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return JsonFormat("text.format")
        case {"type": "json_schema", "schema": dict(schema)}:
            return JsonFormat("text.format", schema)
    reason = "its `type` must be `text`, `json_object`, or `json_schema` with an object at `schema`"
    raise invalid_value("text.format", reason)


def _without_nulls(item: Json) -> Json:
    return {key: value for key, value in item.items() if value is not None}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def _text_part(text: str, logprobs: list[SpeltToken] | None = None) -> Json:
    scored = chat_logprobs(logprobs or ())["content"]
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": scored}


def _usage(prompt_tokens: int, sampled_tokens: int) -> Json:
    return {
        "input_tokens": prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": sampled_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": prompt_tokens + sampled_tokens,
    }
