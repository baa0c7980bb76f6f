"""Pools of HTTP connections, which share the sockets that the process may open."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar
from weakref import WeakSet

import httpx

from orchestrator.errors import RunError
from orchestrator.heartbeat import expected_wait
from orchestrator.runtime.concurrency import timeout_paused
from orchestrator.runtime.open_files import (
    describe_out_of_files,
    open_file_limit,
    raise_open_file_limit,
)

log = logging.getLogger(__name__)

Result = TypeVar("Result")

SHARE_OF_FILES = 0.5
"""The rest are left to checkpoints, sandboxes, servers in this process and the user's code."""
GUARANTEED_CONNECTIONS = 4
"""A pool may always open these, since the requests of other pools may be waiting for its own."""
SOCKET_POLL_S = 0.25
SOCKET_WAIT_S = 600.0


class OutOfFilesError(Exception):
    """A request got no socket, and so was not sent."""


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.pools: WeakSet[ConnectionPool] = WeakSet()


_thread = _ThreadState()


class ConnectionPool:
    """The connections to one server, in one event loop. They cannot be used in another.

    httpx's own pool scans every connection for every waiting request, and stalls under load.
    So each connection has a client to itself, and requests queue here.
    """

    def __init__(self, size: int, new_client: Callable[[], httpx.AsyncClient]) -> None:
        raise_open_file_limit()
        self.loop = asyncio.get_running_loop()
        self._size, self._new_client = size, new_client
        self._idle: list[httpx.AsyncClient] = []
        self._in_use = 0
        self._queue, self._released = asyncio.Lock(), asyncio.Event()
        self._is_closed = self._has_warned = False
        _thread.pools.add(self)

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[httpx.AsyncClient]:
        """Waits until both this pool and the process have room for one more. The wait does not
        count against an episode's timeout, since a whole batch may be queuing for a judge."""
        with timeout_paused():
            async with self._queue:
                while not self._has_room():
                    self._released.clear()
                    await self._released.wait()
                client = self._idle.pop() if self._idle else self._new_client()
                self._in_use += 1
        try:
            await self._close_idle(keep=_socket_budget())
            yield client
        finally:
            self._in_use -= 1
            for pool in self._pools():
                pool._released.set()
            if self._is_closed:
                await client.aclose()
            else:
                self._idle.append(client)

    async def with_socket(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """Repeats an attempt while the system refuses it a socket, as happens if other code holds
        most of the files. In the end it raises `RunError`, since that is no fault of the server."""
        for _ in range(round(SOCKET_WAIT_S / SOCKET_POLL_S)):
            try:
                return await attempt()
            except OutOfFilesError:
                if not self._has_warned:
                    self._has_warned = True
                    log.warning("requests are waiting for a socket: %s", describe_out_of_files())
            await self._close_idle(keep=0)
            with expected_wait(SOCKET_POLL_S):
                await asyncio.sleep(SOCKET_POLL_S)
        raise RunError(
            f"no socket could be opened for {SOCKET_WAIT_S:g} s: {describe_out_of_files()}"
        )

    async def close(self) -> None:
        """A connection in use is closed when its request ends."""
        self._is_closed = True
        while self._idle:
            await self._idle.pop().aclose()

    def _has_room(self) -> bool:
        if self._in_use >= self._size:
            return False
        in_use = sum(each._in_use for each in self._pools())
        return self._in_use < GUARANTEED_CONNECTIONS or in_use < _socket_budget()

    async def _close_idle(self, keep: int) -> None:
        """Closes idle connections, of any pool, until all pools together have only so many."""
        pools = self._pools()
        while sum(each._in_use + len(each._idle) for each in pools) > keep:
            if not (idle := next((each._idle for each in pools if each._idle), None)):
                return
            await idle.pop(0).aclose()

    def _pools(self) -> "list[ConnectionPool]":
        return [each for each in _thread.pools if each.loop is self.loop]


def _socket_budget() -> int:
    return int(SHARE_OF_FILES * open_file_limit())
