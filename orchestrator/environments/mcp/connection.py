"""One session with an MCP server. It runs on the background loop, with its time limits."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import AbstractAsyncContextManager
from typing import Any

from anyio import BrokenResourceError, ClosedResourceError
from mcp import ClientSession
from mcp.types import PaginatedRequestParams

from orchestrator.config.tools import McpCommand, McpServer
from orchestrator.environments.mcp.content import Json
from orchestrator.environments.mcp.transports import StderrTail, over_http, over_stdio
from orchestrator.errors import describe_error
from orchestrator.graders.failures import is_network_error
from orchestrator.heartbeat import expected_wait
from orchestrator.runtime.background_loop import background_loop, in_background
from orchestrator.runtime.child_processes import LAST_LINES, quote_last_lines
from orchestrator.runtime.concurrency import race
from orchestrator.runtime.user_calls import CallTimeoutError

# The package would print a traceback for each stray line on a server's stdout.
for _name in ("mcp.client", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())

MAX_PAGES = 1000
CLOSE_S = 8.0
"""The package gives a process 2 s to end after its stdin is closed, and then 2 s after SIGTERM."""
CONNECTION_CLOSED = -32000
NO_HANDSHAKE = (-32022, -32601)
"""The errors with which a server of the protocol's stateless versions refuses `initialize`."""
KEY_STATUSES, BUSY_STATUSES = (401, 403), (408, 429, 502, 503, 504)


class ServerLostError(Exception):
    """The server has gone, or cannot be reached. The call that was under way may be the cause."""

    def __init__(self, message: str, may_pass: bool = False) -> None:
        super().__init__(message)
        self.may_pass = may_pass
        """Whether it is worth trying to connect again."""


class ServerHungError(ServerLostError):
    """A call has timed out, and the server answers nothing else either."""


class McpConnection:
    """Its public methods are for the run's loop. It must be closed, even if it did not open."""

    def __init__(self, server: McpServer) -> None:
        self._server = server
        self.stderr = StderrTail()
        self.tools: list[Json] = []
        self._holder: asyncio.Task[None] | None = None
        self._session: asyncio.Future[ClientSession] = background_loop().create_future()
        self._ended: asyncio.Future[tuple[str, bool]] = background_loop().create_future()

    async def open(self, timeout_s: float) -> None:
        """Raises `ServerLostError`."""
        with expected_wait(timeout_s):
            await in_background(self._open(timeout_s))

    async def call(self, tool: str, arguments: Json, timeout_s: float | None) -> Json:
        """Returns the result, which may be an error. Raises `ServerLostError`, or
        `CallTimeoutError` if only this call gets no answer."""
        with expected_wait(timeout_s or 0):
            return await in_background(self._call(tool, arguments, timeout_s))

    async def close(self) -> None:
        await in_background(self._close())

    async def _open(self, timeout_s: float) -> None:
        self._holder = asyncio.create_task(self._hold())
        try:
            async with asyncio.timeout(timeout_s):
                await self._while_connected(self._begin())
        except TimeoutError:
            limit = f"`start_timeout_s` ({self._server.start_timeout_s:g})"
            raise ServerLostError(self._describe(f"gave no answer within {limit}")) from None
        except ServerLostError:
            raise
        except Exception as error:
            reason = f"did not list its tools: {describe_error(error):.500}"
            raise ServerLostError(self._describe(reason)) from None

    async def _hold(self) -> None:
        """The package's task groups must be left in the task that entered them, and they cancel
        that task when they fail. So it does nothing else."""
        try:
            async with self._transport() as streams, ClientSession(*streams) as session:
                self._session.set_result(session)
                await asyncio.wait([self._ended])
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            # An HTTP library's message may quote a header.
            if is_network_error(error):
                self._end(f"cannot be reached ({type(error).__name__})", may_pass=True)
            self._end(f"failed: {describe_error(error):.500}")
        finally:
            self._end("has closed the connection")

    def _transport(self) -> AbstractAsyncContextManager[Any]:
        if isinstance(self._server, McpCommand):
            return over_stdio(self._server, self.stderr)
        return over_http(self._server, self._end_with_status)

    async def _begin(self) -> None:
        # The handshake comes first, since an older server may crash on a method that it does not
        # know, and since only the handshake gives an episode a session of its own.
        session = await asyncio.shield(self._session)
        try:
            await session.initialize()
        except Exception as error:
            if _protocol_error(error)[0] not in NO_HANDSHAKE or not hasattr(session, "discover"):
                raise
            await session.discover()
        params = None
        for _ in range(MAX_PAGES):
            page = _as_json(await session.list_tools(params=params))
            self.tools += page["tools"]
            if not page.get("nextCursor"):
                return
            params = PaginatedRequestParams(cursor=page["nextCursor"])
        raise ValueError(f"the list has over {MAX_PAGES:,} pages")

    async def _call(self, tool: str, arguments: Json, timeout_s: float | None) -> Json:
        session, half = self._session.result(), timeout_s and timeout_s / 2
        call = asyncio.create_task(self._while_connected(session.call_tool(tool, arguments)))
        probe: asyncio.Task[bool] | None = None
        try:
            await asyncio.wait([call], timeout=half)
            if not call.done():
                # A server that takes one request at a time cannot answer this before the call.
                probe = asyncio.create_task(self._is_answering(session))
                await asyncio.wait([call], timeout=half)
            if call.done():
                return _result_of(call)
            if probe and probe.done() and probe.result():
                raise CallTimeoutError
            raise ServerHungError(self._describe("has stopped answering"))
        finally:
            self.stderr.read()
            for task in filter(None, (call, probe)):
                task.cancel()

    async def _is_answering(self, session: ClientSession) -> bool:
        try:
            await self._while_connected(session.list_tools())
        except Exception:
            return False
        return True

    async def _while_connected(self, request: Awaitable[Any]) -> Any:
        try:
            return await race(request, self._ended, ConnectionError)
        except Exception as error:
            if _means_closed(error):
                is_process = isinstance(self._server, McpCommand)
                self._end("has exited" if is_process else "broke off", may_pass=not is_process)
            if not self._ended.done():
                raise
        reason, may_pass = self._ended.result()
        raise ServerLostError(self._describe(reason), may_pass)

    async def _close(self) -> None:
        self._end("has been closed")
        if self._holder:
            await asyncio.wait([self._holder], timeout=CLOSE_S if self._session.done() else 1)
            self._holder.cancel()
            await asyncio.wait([self._holder], timeout=CLOSE_S)

    def _end_with_status(self, status: int) -> None:
        hint = ""
        if status in KEY_STATUSES:
            hint = "; check the key that `api_key_env` or `header_env` names"
        elif status in (404, 405) and not self.tools:
            hint = "; check the URL, whose path is often /mcp"
        self._end(f"answers {status}{hint}", may_pass=status in BUSY_STATUSES)

    def _end(self, reason: str, may_pass: bool = False) -> None:
        if not self._ended.done():
            self._ended.set_result((reason, may_pass))

    def _describe(self, event: str) -> str:
        if not isinstance(self._server, McpCommand):
            return f"{self._server.label} {event}"
        self.stderr.read()
        lines = "\n".join(self.stderr.text.splitlines()[-LAST_LINES:])
        return f"{self._server.label} {event}. {quote_last_lines(lines)}"


def _result_of(call: asyncio.Task[Any]) -> Json:
    """Servers differ in whether they refuse a call by a result or by an error of the protocol."""
    try:
        return _as_json(call.result())
    except Exception as error:
        code, message = _protocol_error(error)
        if code is None:
            raise
        return {"isError": True, "content": [{"type": "text", "text": message}]}


def _as_json(result: Any) -> Json:
    """With the protocol's own names for the fields, which the package's releases spell apart."""
    return dict(result.model_dump(mode="json", by_alias=True, exclude_none=True))


def _protocol_error(error: Exception) -> tuple[int | None, str]:
    details = getattr(error, "error", None)
    return getattr(details, "code", None), getattr(details, "message", "")


def _means_closed(error: Exception) -> bool:
    """Servers use the same code for errors of their own, so the package's words must match too."""
    code, message = _protocol_error(error)
    is_own = message.startswith(("Connection closed", "SSE stream"))
    is_stream = isinstance(error, BrokenResourceError | ClosedResourceError)
    return is_stream or (code == CONNECTION_CLOSED and is_own)
