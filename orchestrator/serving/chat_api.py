"""OpenAI's chat completions API: requests, replies and streaming."""

import asyncio
import json
import math
import secrets
import sys
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, PositiveInt, ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from orchestrator.inference.engine import SamplingParams
from orchestrator.plain_data import MAX_DEPTH, to_plain_data
from orchestrator.rollout.chat_model import ChatRequest, Reply
from orchestrator.rollout.openai_types import WireMessage, WireModel, to_wire_message
from orchestrator.serving.errors import (
    ApiError,
    as_api_error,
    invalid_value,
    unknown_url,
    unsupported_parameter,
)

MAX_CHOICES = 128
MAX_MESSAGES = 2**15
"""Or as many as the context has tokens, where that is known to be more."""
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
MIN_SAMPLING_VALUE = 1e-6
"""A lower temperature or top-p would overflow, or leave no token, and fail the whole batch."""

UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "frequency_penalty": (0,),
    "function_call": ("none",),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "prediction": (),
    "presence_penalty": (0,),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "store": (False,),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
"""Standard parameters, each with the values that ask for nothing."""

Shape = TypeVar("Shape", bound=WireModel)
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]


class SamplingFields(WireModel):
    """What a request for a chat and one for tokens have in common."""

    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    stop: Annotated[
        list[_Stop], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)
    ] = Field(default_factory=list, max_length=MAX_STOPS)
    seed: int | None = None

    def sampling(self, max_tokens: int) -> SamplingParams:
        temperature = self.temperature if self.temperature >= MIN_SAMPLING_VALUE else 0.0
        return SamplingParams(
            max_tokens, temperature, max(self.top_p, MIN_SAMPLING_VALUE), tuple(self.stop)
        )


class _StreamOptions(WireModel):
    include_usage: bool = False


class _ChatBody(SamplingFields):
    messages: list[WireMessage] = Field(min_length=1)
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_tokens: PositiveInt = sys.maxsize
    max_completion_tokens: PositiveInt = sys.maxsize
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


@dataclass(frozen=True, slots=True)
class ChatCompletionRequest:
    chat: ChatRequest
    seed: int | None
    choices: int
    allows_several_calls: bool
    streams: bool
    streams_usage: bool
    unsupported: list[str]
    """The parameters that ask for what no policy can do."""
    response_format: Any = None


def read_chat_request(content: bytes, context_length: int = 0) -> ChatCompletionRequest:
    """Raises `ApiError`."""
    fields = parse_json_body(content, partial(_limit_messages, max(MAX_MESSAGES, context_length)))
    body = validate_body(_ChatBody, fields)
    sampling = body.sampling(min(body.max_tokens, body.max_completion_tokens))
    return ChatCompletionRequest(
        _chat_request(body, sampling),
        body.seed,
        body.n,
        body.parallel_tool_calls,
        body.stream,
        body.stream_options.include_usage,
        _unsupported(fields, body),
        fields.get("response_format"),
    )


def validate_body(shape: type[Shape], fields: Any) -> Shape:
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"])) or "body"
        raise invalid_value(param, first["msg"].removeprefix("Value error, ")) from None


def parse_json_body(content: bytes, check_size: Callable[[Any], None] = lambda _: None) -> Any:
    """`check_size` may refuse the value before the slow work on each of its parts."""
    try:
        value = json.loads(content, parse_float=_finite, parse_constant=_finite)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}", "invalid_json") from None
    except RecursionError:
        raise _too_deep() from None
    check_size(value)
    try:
        return to_plain_data(value)
    except ValueError:
        raise _too_deep() from None


def _limit_messages(most: int, fields: Any) -> None:
    match fields:
        case {"messages": list(messages)} if len(messages) > most:
            message = f"there are more than {most:,}"
            raise ApiError(400, message, "context_length_exceeded", "messages")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return number


def _too_deep() -> ApiError:
    return ApiError(400, f"the body is nested more than {MAX_DEPTH} deep", "invalid_json")


def _chat_request(body: _ChatBody, sampling: SamplingParams) -> ChatRequest:
    names = [_name_of(tool, f"tools.{number}") for number, tool in enumerate(body.tools)]
    messages = [message.read() for message in body.messages]
    match body.tool_choice:
        case "auto" | "none":
            return ChatRequest(messages, sampling, body.tools, body.tool_choice)
        case "required" if names:
            return ChatRequest(messages, sampling, body.tools, "required")
        case {"function": {"name": str(name)}} if name in names:
            return ChatRequest(messages, sampling, body.tools, "required", name)
        case "required" | {"function": {"name": str()}}:
            raise invalid_value("tool_choice", "it requires a function that is not among `tools`")
    raise invalid_value("tool_choice", "must be `auto`, `none`, `required` or a named function")


def _name_of(tool: dict[str, Any], param: str) -> str:
    match tool:
        case {"type": kind} if kind != "function":
            raise unsupported_parameter(f"{param}.type", "only `function` is supported")
        case {"function": {"name": str(name)}} if name:
            return name
    raise invalid_value(param, 'must be {"type": "function", "function": {"name": "...", ...}}')


def _unsupported(fields: dict[str, Any], body: _ChatBody) -> list[str]:
    names = [name for name, idle in UNSUPPORTED.items() if fields.get(name) not in (None, *idle)]
    is_strict = any(tool["function"].get("strict") for tool in body.tools)
    return names + ["tools.function.strict"] * is_strict


Json = dict[str, Any]


class ChatCompletionWriter:
    def __init__(self, model: str) -> None:
        name = f"chatcmpl-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._sent: dict[int, int] = {}
        """How many characters of each choice."""

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            _choice(index, _finish_reason(reply), message=to_wire_message(reply.message))
            for index, reply in enumerate(replies)
        ]
        return self._head | {"object": "chat.completion", "choices": choices, **_usage(replies)}

    def text_chunks(self, index: int, text: str) -> Iterator[Json]:
        if index not in self._sent:
            self._sent[index] = 0
            yield self._chunk(_choice(index, delta={"role": "assistant", "content": ""}))
        if text:
            self._sent[index] += len(text)
            yield self._chunk(_choice(index, delta={"content": text}))

    def last_chunks(self, replies: Sequence[Reply], with_usage: bool) -> Iterator[Json]:
        for index, reply in enumerate(replies):
            yield from self.text_chunks(index, reply.content[self._sent.get(index, 0) :])
            for number, call in enumerate(to_wire_message(reply.message).get("tool_calls", ())):
                yield self._chunk(_choice(index, delta={"tool_calls": [{"index": number, **call}]}))
            yield self._chunk(_choice(index, _finish_reason(reply), delta={}))
        if with_usage:
            yield self._chunk() | _usage(replies)

    def _chunk(self, *choices: Json) -> Json:
        return self._head | {"object": "chat.completion.chunk", "choices": choices}


def model_list(model: str) -> Json:
    entry = {"id": model, "object": "model", "created": 0, "owned_by": "rlrun"}
    return {"object": "list", "data": [entry]}


def _choice(index: int, finish_reason: str | None = None, **body: Json) -> Json:
    return {"index": index, **body, "logprobs": None, "finish_reason": finish_reason}


def _finish_reason(reply: Reply) -> str:
    return "tool_calls" if "tool_calls" in reply.message else reply.turn.finish_reason


def _usage(replies: Sequence[Reply]) -> Json:
    prompt, sampled = replies[0].prompt_tokens, sum(each.turn.token_count for each in replies)
    counts = {"prompt_tokens": prompt, "completion_tokens": sampled}
    return {"usage": counts | {"total_tokens": prompt + sampled}}


MAX_BODY_BYTES = 8 * 2**20
BODY_DEADLINE_S = 120.0
LARGE_BODY_BYTES = 2**18

Parsed = TypeVar("Parsed")
OnChoiceText = Callable[[int, str], None]
Complete = Callable[[ChatCompletionRequest, OnChoiceText | None], Coroutine[Any, Any, list[Reply]]]
"""Gives a reply for each choice."""

_METHODS = {"/chat/completions": "POST", "/models": "GET", "/health": "GET"}
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class ChatApi:
    def __init__(self, model: str, complete: Complete, context_length: int = 0) -> None:
        self._read = partial(read_chat_request, context_length=context_length)
        self._model, self._complete = model, complete
        self._in_flight: set[asyncio.Task[list[Reply]]] = set()
        self._closed: ApiError | None = None
        self.refusal: ApiError | None = None
        """Of the last chat request that could not be read."""
        self.was_abandoned = False
        """Whether a request was cancelled before its reply, and no reply has been made since."""

    async def handle(self, path: str, request: Request, send: Send) -> Response | None:
        """None where the response has been streamed. Raises `ApiError`."""
        route = path.removeprefix("/v1").rstrip("/")
        if not (method := _METHODS.get(route)):
            raise unknown_url()
        if request.method != method:
            raise ApiError(405, f"this URL takes {method}", "method_not_allowed")
        if method == "GET":
            is_list = route == "/models"
            return json_response(model_list(self._model) if is_list else {"status": "ok"})
        try:
            asked = await parse_body(request, self._read)
        except ApiError as error:
            self.refusal = error
            raise
        return await self._chat(asked, request, send)

    async def close(self, reason: ApiError) -> None:
        """Cancels the requests in flight. They, and later ones, get this error."""
        self._closed = reason
        for task in self._in_flight:
            self._abandon(task)  # a client that has given up may not have been heard to yet
        if self._in_flight:
            await asyncio.wait(self._in_flight)

    async def _chat(
        self, asked: ChatCompletionRequest, request: Request, send: Send
    ) -> Response | None:
        if self._closed:
            raise self._closed
        pieces: asyncio.Queue[tuple[int, str] | None] = asyncio.Queue()
        on_text = (lambda *piece: pieces.put_nowait(piece)) if asked.streams else None
        work = asyncio.create_task(self._complete(asked, on_text))
        self._in_flight.add(work)
        work.add_done_callback(self._in_flight.discard)
        work.add_done_callback(lambda _: pieces.put_nowait(None))
        # After the body, all that a client can do is hang up.
        hang_up = asyncio.ensure_future(request.receive())
        hang_up.add_done_callback(lambda _: self._abandon(work))
        completion, events = ChatCompletionWriter(self._model), _EventStream(send)
        try:
            while piece := await pieces.get():
                await events.send(completion.text_chunks(*piece))
            replies = self._replies(work)
            if not asked.streams:
                return json_response(completion.whole(replies))
            await events.send(completion.last_chunks(replies, asked.streams_usage), is_last=True)
        except ApiError as error:
            if not events.has_begun:
                raise
            await events.send([error.body], is_last=True)
        finally:
            hang_up.cancel()
        return None

    def _abandon(self, work: asyncio.Task[list[Reply]]) -> None:
        self.was_abandoned |= work.cancel()

    def _replies(self, work: asyncio.Task[list[Reply]]) -> list[Reply]:
        if work.cancelled():
            raise self._closed or ApiError(503, "the request was cancelled")
        if error := work.exception():
            raise as_api_error(error)
        self.was_abandoned = False
        return work.result()


class _EventStream:
    """The status waits for the first event, so that an error before it gets its own."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.has_begun = False

    async def send(self, events: Iterable[Json], is_last: bool = False) -> None:
        if not self.has_begun:
            self.has_begun = True
            start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            await self._send(start)
        lines = [*map(json.dumps, events), *["[DONE]"] * is_last]
        body = "".join(f"data: {line}\n\n" for line in lines).encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})


def json_response(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


async def parse_body(request: Request, parse: Callable[[bytes], Parsed]) -> Parsed:
    """A large body is parsed in a thread, so that other requests are answered meanwhile."""
    body = await read_body(request)
    return await asyncio.to_thread(parse, body) if len(body) > LARGE_BODY_BYTES else parse(body)


async def read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_DEADLINE_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    message = f"the body is larger than {MAX_BODY_BYTES:,} bytes"
                    raise ApiError(413, message, "request_too_large")
    except TimeoutError:
        raise ApiError(408, f"the body took more than {BODY_DEADLINE_S:g} s to arrive") from None
    return bytes(body)
