"""The lives of MCP servers: one that all episodes share, or one for each episode."""

import asyncio
import logging
import time

from orchestrator.config.tools import McpCommand, McpServer
from orchestrator.environments.mcp.connection import McpConnection, ServerHungError, ServerLostError
from orchestrator.environments.mcp.content import Json
from orchestrator.errors import RunError
from orchestrator.heartbeat import expected_wait
from orchestrator.runtime.concurrency import clean_up, timeout_paused
from orchestrator.runtime.user_calls import CallTimeoutError

log = logging.getLogger(__name__)

POLL_S = 0.25
RESTART_TRIES = 3
LOGGED_RESTARTS = 3
MAX_ABANDONED_CALLS = 8
"""A call that has timed out may still hold a thread and a core, which only a restart frees."""


async def connect(server: McpServer) -> McpConnection:
    """Starts a process, or waits for a URL to answer. Raises `ServerLostError`."""
    deadline = time.monotonic() + server.start_timeout_s
    while True:
        connection = McpConnection(server)
        try:
            await connection.open(max(deadline - time.monotonic(), 4 * POLL_S))
            return connection
        except BaseException as error:
            await clean_up(connection.close(), server.label)
            if not (isinstance(error, ServerLostError) and error.may_pass):
                raise
            if time.monotonic() >= deadline:
                limit = f"`start_timeout_s` ({server.start_timeout_s:g})"
                raise ServerLostError(f"{error}, even after a wait of {limit}") from None
        with expected_wait(POLL_S):
            await asyncio.sleep(POLL_S)


class SharedServer:
    """One connection for all of a run's episodes, which is replaced when it is lost.

    A call that kills or blocks the server takes the others under way with it. So each of those is
    repeated with the server to itself, and only one that fails again is reported."""

    def __init__(self, server: McpServer) -> None:
        self._server = server
        self._connection: McpConnection | None = None
        self._entry = asyncio.Lock()
        """Held to begin a call, and for all the time that a call has the server to itself."""
        self._idle = asyncio.Event()
        self._idle.set()
        self._users = self._under_way = self._abandoned = self._restarts = 0
        self._failure = ""

    @staticmethod
    def of(server: McpServer) -> "SharedServer":
        """Stages and evaluation sets get the same one, since a second copy of a server might find
        its port or its database taken. Each must close it."""
        key = asyncio.get_running_loop(), server.model_dump_json(exclude={"tools", "prefix"})
        if key not in _shared:
            _shared[key] = SharedServer(server)
        _shared[key]._users += 1
        return _shared[key]

    @property
    def stderr(self) -> str:
        return self._connection.stderr.text if self._connection else ""

    async def start(self) -> list[Json]:
        """Returns its tools. Raises `ServerLostError`."""
        async with self._entry:
            self._connection = self._connection or await connect(self._server)
            return self._connection.tools

    async def call(self, tool: str, arguments: Json, timeout_s: float | None) -> Json:
        with timeout_paused():
            async with self._entry:
                connection = await self._connected()
                self._under_way += 1
                self._idle.clear()
        try:
            return await connection.call(tool, arguments, timeout_s)
        except CallTimeoutError:
            self._abandoned += isinstance(self._server, McpCommand)
            raise
        except ServerLostError as error:
            loss = error
        finally:
            self._under_way -= 1
            if not self._under_way:
                self._idle.set()
        with timeout_paused():
            async with self._entry:
                await self._drop(connection, loss)
                return await self._call_alone(tool, arguments, timeout_s)

    async def close(self) -> None:
        self._users -= 1
        if not self._users:
            del _shared[next(key for key, each in _shared.items() if each is self)]
            connection, self._connection = self._connection, None
            self._failure = f"{self._server.label} has been closed"
            if connection:
                await connection.close()

    async def _call_alone(self, tool: str, arguments: Json, timeout_s: float | None) -> Json:
        await self._idle.wait()
        connection = await self._connected()
        try:
            return await connection.call(tool, arguments, timeout_s)
        except ServerLostError as error:
            await self._drop(connection, error)
            if isinstance(error, ServerHungError):
                raise CallTimeoutError from None
            raise

    async def _connected(self) -> McpConnection:
        if self._connection and self._abandoned >= MAX_ABANDONED_CALLS:
            await self._idle.wait()
            await self._drop(self._connection, f"{self._server.label} has calls that never ended")
        tries = 0
        while not self._connection:
            if self._failure:
                raise RunError(self._failure)
            try:
                self._connection = await connect(self._server)
            except ServerLostError as error:
                if (tries := tries + 1) == RESTART_TRIES:
                    self._failure = f"a server was lost, and did not come back: {error}"
        return self._connection

    async def _drop(self, connection: McpConnection, cause: object) -> None:
        if connection is not self._connection:
            return
        self._connection, self._abandoned = None, 0
        self._restarts += 1
        if self._restarts <= LOGGED_RESTARTS:
            rest = " (repeats will not be logged)" * (self._restarts == LOGGED_RESTARTS)
            action = "restarting" if isinstance(self._server, McpCommand) else "reconnecting to"
            log.warning("%s a server%s, since %s", action, rest, cause)
        await clean_up(connection.close(), self._server.label)


_shared: dict[tuple[asyncio.AbstractEventLoop, str], SharedServer] = {}


class EpisodeServer:
    """One episode's own connection. It is never replaced, since its state would be lost."""

    def __init__(self, connection: McpConnection) -> None:
        self._connection = connection

    @property
    def stderr(self) -> str:
        return self._connection.stderr.text

    async def call(self, tool: str, arguments: Json, timeout_s: float | None) -> Json:
        return await self._connection.call(tool, arguments, timeout_s)

    async def close(self) -> None:
        await self._connection.close()
