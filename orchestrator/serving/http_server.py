"""An HTTP server on the caller's event loop, which leaves signals and logging to the caller."""

import asyncio
import logging
import resource
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from orchestrator.serving.address import BACKLOG
from orchestrator.serving.chat_api import json_response
from orchestrator.serving.errors import ApiError

OPEN_FILES = 65_536
KEEP_ALIVE_S = 600
"""Longer than clients keep a connection, since a request that crosses a hang-up is lost."""
SHUTDOWN_WAIT_S = 1.0

Handler = Callable[[Request, Send], Awaitable[Response | None]]


class HttpServer:
    def __init__(self, listener: socket.socket, handler: Handler) -> None:
        self._listener, self._handler = listener, handler
        self._config = uvicorn.Config(
            self._app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        self._uvicorn = uvicorn.Server(self._config)

    async def start(self) -> None:
        _allow_many_connections()
        self._config.load()
        self._uvicorn.lifespan = self._config.lifespan_class(self._config)
        await self._uvicorn.startup([self._listener])  # `serve` would take over the signals

    async def close(self) -> None:
        state = self._uvicorn.server_state
        for server in self._uvicorn.servers if self._uvicorn.started else ():
            server.close()
        self._listener.close()
        await self._let_requests_end()
        for connection in list(state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)  # for the loop to close their sockets
        await self._let_requests_end()

    async def _let_requests_end(self) -> None:
        if tasks := self._uvicorn.server_state.tasks:
            await asyncio.wait(tasks, timeout=SHUTDOWN_WAIT_S)

    async def _app(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._handler(Request(scope, receive), send)
        except ApiError as error:
            response = json_response(error.body, error.status)
        except ClientDisconnect:
            return
        if response:
            await response(scope, receive, send)


def _allow_many_connections() -> None:
    """A process usually starts with 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower ceiling than it states
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
