"""Runs the work of a request on the model's event loop, and writes the response on the server's."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from orchestrator.serving.http_server import ApiError, Json, as_api_error, json_response

Part = TypeVar("Part")
Result = TypeVar("Result")

PING_S = 3.0
"""A stream is never silent for longer than this."""
DONE, COMMENT = "data: [DONE]\n\n", ": ping\n\n"
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def event(data: Json, name: str = "") -> str:
    """A server-sent event."""
    return f"event: {name}\n" * bool(name) + f"data: {json.dumps(data)}\n\n"


class Writer(ABC, Generic[Part, Result]):
    """Writes the body of a response, either whole or as events."""

    streams: bool

    @abstractmethod
    def whole(self, result: Result) -> Json: ...

    @abstractmethod
    def events(self, part: Part) -> Iterable[str]: ...

    @abstractmethod
    def last_events(self, result: Result) -> Iterable[str]: ...

    def error_events(self, error: ApiError) -> Iterable[str]:
        return event(error.body), DONE

    def ping(self) -> Iterable[str]:
        return [COMMENT]


class EventStream:
    """The status goes out with the first event, so that an earlier error can set it."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.has_begun = False

    async def send(self, events: Iterable[str], is_last: bool = False) -> None:
        body = "".join(events).encode()
        if not self.has_begun:
            self.has_begun = True
            start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            await self._send(start)
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})


@dataclass
class _Job(Generic[Part, Result]):
    work: Callable[[Callable[[Part], None]], Awaitable[Result]]
    on_part: Callable[[Part | None], None]
    """Gets None once the task is done."""
    task: asyncio.Task[Result] | None = None


class Jobs:
    """It is made and closed on the model's loop. `run` and `respond` are called on the server's."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._running: set[asyncio.Task[Any]] = set()
        self._closed: ApiError | None = None
        self.was_abandoned = False
        """Whether a request was cancelled before its reply, and no reply has been made since."""

    async def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def respond(
        self,
        request: Request,
        send: Send,
        work: Callable[[Callable[[Part], None]], Awaitable[Result]],
        writer: Writer[Part, Result],
    ) -> Response | None:
        """Returns the response, or None if it has been streamed. Raises `ApiError`. The work is
        cancelled if the client hangs up."""
        here, parts = asyncio.get_running_loop(), asyncio.Queue[Part | None]()
        job = _Job(work, lambda part: _call_on(here, parts.put_nowait, part))
        self._loop.call_soon_threadsafe(self._start, job)
        # Once the body is read, the only event left to receive is a disconnect.
        disconnect = asyncio.ensure_future(request.receive())
        disconnect.add_done_callback(lambda _: _call_on(self._loop, self._abandon, job))
        stream = EventStream(send)
        try:
            await _relay(parts, writer, stream)
            result = self._result(job)
            if not writer.streams:
                return json_response(writer.whole(result))
            await stream.send(writer.last_events(result), is_last=True)
        except ApiError as error:
            if not stream.has_begun:
                raise
            await stream.send(writer.error_events(error), is_last=True)
        finally:
            disconnect.cancel()
        return None

    async def close(self, reason: ApiError) -> None:
        """Cancels the requests in flight. They, and later ones, get this error."""
        self._closed = reason
        for task in self._running:
            self.was_abandoned |= task.cancel()  # its client may have hung up unnoticed so far
        if self._running:
            await asyncio.wait(self._running)

    def _start(self, job: _Job[Part, Result]) -> None:
        async def run() -> Result:
            result = await job.work(job.on_part)
            self.was_abandoned = False
            return result

        if self._closed:
            job.on_part(None)
            return
        job.task = task = asyncio.create_task(run())
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        task.add_done_callback(lambda _: job.on_part(None))

    def _abandon(self, job: _Job[Any, Any]) -> None:
        if job.task:
            self.was_abandoned |= job.task.cancel()

    def _result(self, job: _Job[Any, Result]) -> Result:
        if not job.task or job.task.cancelled():
            raise self._closed or ApiError(503, "the request was cancelled")
        if error := job.task.exception():
            raise as_api_error(error)
        return job.task.result()


async def _relay(
    parts: asyncio.Queue[Part | None], writer: Writer[Part, Any], stream: EventStream
) -> None:
    loop = asyncio.get_running_loop()
    last_sent = loop.time()
    while True:
        try:
            async with asyncio.timeout_at(last_sent + PING_S if writer.streams else None):
                part = await parts.get()
        except TimeoutError:
            events = list(writer.ping())
        else:
            if part is None:
                return
            events = list(writer.events(part))
        if events:  # a part may have nothing to show, as when it is thinking that is left out
            await stream.send(events)
            last_sent = loop.time()


def _call_on(loop: asyncio.AbstractEventLoop, call: Callable[[Any], None], argument: Any) -> None:
    with suppress(RuntimeError):  # that loop has ended, so nothing waits for the call
        loop.call_soon_threadsafe(call, argument)
