"""The ways to reach an MCP server, on releases 1 and 2 of the `mcp` package."""

import asyncio
import inspect
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from mcp.client import sse
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from orchestrator.config.tools import McpCommand, McpUrl
from orchestrator.redaction import redact
from orchestrator.runtime.child_processes import supervised, variables_without_secrets
from orchestrator.runtime.http import read_api_key

STDERR_WINDOW_BYTES = 2**16
"""It is far more than is kept, so that a secret is redacted before it is cut."""
KEPT_STDERR_CHARACTERS = 8000
REFUSED_CALL_STATUSES = (400, 413, 422)
"""These answer one call. Any other error means that the server or the session is gone."""


class StderrTail:
    """The end of what a process writes to a pipe. A file would grow for as long as the run."""

    def __init__(self) -> None:
        self._window = b""
        self._reader: int | None = None

    @property
    def text(self) -> str:
        """Any thread may read it."""
        text = redact(self._window.decode(errors="replace")).strip()
        return "[...]\n" * (len(text) > KEPT_STDERR_CHARACTERS) + text[-KEPT_STDERR_CHARACTERS:]

    @asynccontextmanager
    async def pipe(self) -> AsyncIterator[Any]:
        loop, (reader, writer) = asyncio.get_running_loop(), os.pipe()
        os.set_blocking(reader, False)
        self._reader = reader
        loop.add_reader(reader, self.read)
        try:
            with os.fdopen(writer, "w") as file:
                yield file
        finally:
            self.read()
            self._reader = None
            loop.remove_reader(reader)
            os.close(reader)

    def read(self) -> None:
        if self._reader is not None:
            with suppress(BlockingIOError):
                self._window += os.read(self._reader, STDERR_WINDOW_BYTES)
                self._window = self._window[-STDERR_WINDOW_BYTES:]


@asynccontextmanager
async def over_stdio(server: McpCommand, stderr: StderrTail) -> AsyncIterator[Any]:
    program, *arguments = supervised(server.argv)
    parameters = StdioServerParameters(
        command=program,
        args=arguments,
        env=variables_without_secrets(server.pass_env) | server.env | {"PWD": server.cwd},
        cwd=server.cwd,
        encoding_error_handler="replace",
    )
    async with stderr.pipe() as pipe, stdio_client(parameters, pipe) as streams:
        yield streams


@asynccontextmanager
async def over_http(server: McpUrl, on_failure: Callable[[int], None]) -> AsyncIterator[Any]:
    """`on_failure` gets the status of an error, which the package reports as if the tool had."""
    is_sse = urlsplit(server.url).path.rstrip("/").endswith("/sse")

    async def check(response: Any) -> None:
        # A server need not offer the stream that a GET opens, or let a DELETE end its session.
        is_needed = is_sse or response.request.method == "POST"
        if is_needed and response.is_error and response.status_code not in REFUSED_CALL_STATUSES:
            on_failure(response.status_code)

    def new_client(**_: object) -> Any:
        # The two releases are built on different HTTP libraries.
        client = vars(sse)["create_mcp_http_client"](headers=request_headers(server))
        client.timeout, client.event_hooks = None, {"response": [check]}
        return client

    if is_sse:
        options = _without_size_limit(sse.sse_client)
        options["httpx_client_factory"] = new_client
        async with sse.sse_client(server.url, **options) as streams:
            yield streams
        return
    options = _without_size_limit(streamable_http_client)
    async with (
        new_client() as client,
        streamable_http_client(server.url, http_client=client, **options) as streams,
    ):
        yield streams[:2]


def request_headers(server: McpUrl) -> dict[str, str]:
    """Raises `InputError` if a variable is not set."""
    headers = server.headers | {name: read_api_key(own) for name, own in server.header_env.items()}
    if key := read_api_key(server.api_key_env):
        headers["Authorization"] = f"Bearer {key}"
    return headers


def _without_size_limit(connect: Callable[..., Any]) -> dict[str, Any]:
    """Later releases drop an event of over 1 MiB, so a long result would look like an outage."""
    key = "max_sse_event_size"
    return {key: None} if key in inspect.signature(connect).parameters else {}
