"""The routes beneath one base URL."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from orchestrator.rollout.endpoint.errors import ApiError, as_api_error, unknown_url
from orchestrator.rollout.endpoint.replies import Completion, Json, model_list
from orchestrator.rollout.endpoint.requests import Asked, read_request
from orchestrator.rollout.policy import Reply

MAX_BODY_BYTES = 8 * 2**20
BODY_DEADLINE_S = 120.0
LARGE_BODY_BYTES = 2**18

Parsed = TypeVar("Parsed")
OnChoiceText = Callable[[int, str], None]
Complete = Callable[[Asked, OnChoiceText | None], Coroutine[Any, Any, list[Reply]]]
"""Gives a reply for each choice."""

_METHODS = {"/chat/completions": "POST", "/models": "GET", "/health": "GET"}
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class ChatApi:
    def __init__(self, model: str, complete: Complete, context_length: int = 0) -> None:
        self._read = partial(read_request, context_length=context_length)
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

    async def _chat(self, asked: Asked, request: Request, send: Send) -> Response | None:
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
        completion, events = Completion(self._model), _Events(send)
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


class _Events:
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
