"""Opens sessions on an OpenEnv server. Only its WebSocket keeps state: `/step` starts afresh."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from orchestrator.config.environment import RemoteConfig
from orchestrator.errors import RunError
from orchestrator.integrations.remote import (
    FIRST_DELAY_S,
    RELEASE_S,
    RETRIES,
    RemoteService,
    ServiceReply,
    is_transient,
)
from orchestrator.plain_data import to_plain_data
from orchestrator.runtime.background_loop import in_background
from orchestrator.runtime.http import MAX_REPLY_BYTES, HttpError, read_api_key
from orchestrator.runtime.retries import Backoff, retry
from orchestrator.wording import counted

# At its debug level the library logs every header, and so the key.
_SILENT = logging.Logger("websockets", logging.CRITICAL)


log = logging.getLogger(__name__)
SERVER_FULL = "CAPACITY_REACHED"
FULL_POLL_S = 0.1
Result = TypeVar("Result")


class OpenEnvStep(ServiceReply):
    observation: dict[str, Any]
    reward: bool | float | None
    done: bool


class ErrorReply(BaseModel):
    code: str = ""
    message: str = ""
    errors: list[dict[str, Any]] = []


class OpenEnvError(HttpError):
    """The server has answered with an error."""

    def __init__(self, url: str, details: ErrorReply) -> None:
        message = f"{url} answers {details.code:.40}: {details.message:.300}"
        super().__init__("status", message, code=details.code)
        self.details = details


class OpenEnvSocket:
    """One session. Its methods raise `HttpError`, or `RunError` if the server stays down.

    The socket is on the background loop, since a server hangs up if its pings go unanswered."""

    def __init__(self, config: RemoteConfig, service: RemoteService) -> None:
        self._config, self._service = config, service
        self._connection: ClientConnection | None = None
        self._exchanging: asyncio.Task[Any] | None = None
        self._shown = f"{service.url}/ws"

    async def step(self, kind: str, data: dict[str, Any]) -> OpenEnvStep:
        """Sends a `reset` or a `step`."""
        reply = await self.ask({"type": kind, "data": data})
        with suppress(ValidationError):
            if reply.get("type") == "observation":
                return OpenEnvStep.model_validate(reply.get("data"))
        raise HttpError("malformed", f"{self._shown} sent a reply that is not an observation")

    async def ask(self, message: dict[str, Any]) -> dict[str, Any]:
        health = self._service.health
        health.raise_if_failed()
        exchange = in_background(self._exchange(json.dumps(message)))
        try:
            await health.wait_for_reply(exchange, self._shown)
            text = exchange.result()
        except HttpError:
            await health.wait_for_recovery()
            raise
        finally:
            exchange.cancel()
        health.record_reply()
        try:
            reply = to_plain_data(json.loads(text, parse_constant=str))
            if reply["type"] != "error":
                return dict(reply)
            details = ErrorReply.model_validate(reply["data"])
        except (ValueError, TypeError, KeyError, RecursionError):
            raise HttpError(
                "malformed", f"{self._shown} sent a reply that cannot be read"
            ) from None
        details.message = self._service.redact(details.message)
        raise OpenEnvError(self._shown, details)

    async def close(self) -> None:
        """Waits for the server to hang up, which it does once the session's slot is free."""
        await in_background(self._close())

    async def _close(self) -> None:
        if self._exchanging:  # it may still be connecting
            self._exchanging.cancel()
        connection, self._connection = self._connection, None
        if connection:
            try:
                with suppress(WebSocketException, OSError):
                    async with asyncio.timeout(min(RELEASE_S, self._config.request_timeout_s)):
                        await connection.send('{"type": "close"}')
                        await connection.wait_closed()
            finally:
                connection.transport.abort()

    async def _exchange(self, text: str) -> str | bytes:
        self._exchanging = asyncio.current_task()
        try:
            self._connection = self._connection or await self._connect()
            with suppress(ConnectionClosed):  # a server that is full says so and hangs up
                await self._connection.send(text)
            return await self._connection.recv()
        except InvalidStatus as error:
            if (status := error.response.status_code) == 401:
                raise RunError(self._service.health.key_error()) from None
            raise HttpError("status", f"{self._shown} answers {status}", status) from None
        except (WebSocketException, OSError, EOFError) as error:
            raise HttpError("broken", f"{self._shown} broke off ({type(error).__name__})") from None

    async def _connect(self) -> ClientConnection:
        parts, key = urlsplit(self._config.url or ""), read_api_key(self._config.api_key_env)
        scheme, path = parts.scheme.replace("http", "ws"), f"{parts.path.rstrip('/')}/ws"
        return await connect(
            parts._replace(scheme=scheme, path=path).geturl(),
            additional_headers={"Authorization": f"Bearer {key}"} if key else None,
            open_timeout=None,
            ping_interval=None,  # a server that is busy with a step may not answer one
            max_size=MAX_REPLY_BYTES,
            logger=_SILENT,
        )


class OpenEnvClient:
    """Opens sessions on a server, which may allow only one at a time."""

    def __init__(self, config: RemoteConfig, set_capacity: Callable[[int], None]) -> None:
        self.config, self.service, self._set_capacity = config, RemoteService(config), set_capacity
        self._open: set[OpenEnvSocket] = set()

    async def measure_capacity(self) -> None:
        """Opens sessions until the server is full, since no route reports its limit.

        Episodes that run in lockstep would wait forever for a session that it does not allow."""
        wanted = self.config.max_episodes or self.config.connections
        try:
            await self._begin(_probe_session, self.config.health_timeout_s)
            while len(self._open) < wanted:
                await self._begin(_probe_session, wait_s=3 * FULL_POLL_S)
        except OpenEnvError as error:
            if error.code != SERVER_FULL or not self._open:
                raise
        finally:
            capacity = len(self._open)
            await asyncio.gather(*map(self.end, list(self._open)))
        level = logging.WARNING if capacity < (self.config.max_episodes or 0) else logging.INFO
        log.log(level, "%s takes %s at once", self.service.url, counted(capacity, "session"))
        self._set_capacity(capacity)

    async def begin(self, kind: str, data: dict[str, Any]) -> tuple[OpenEnvSocket, OpenEnvStep]:
        """Returns a new session, with the reply to its first message. Close it with `end`."""
        try:
            return await self._begin(lambda new: new.step(kind, data), self.config.outage_timeout_s)
        except OpenEnvError as error:
            if error.code == SERVER_FULL:  # another client holds the rest
                self._set_capacity(max(1, len(self._open)))
            raise

    async def end(self, socket: OpenEnvSocket) -> None:
        self._open.discard(socket)
        await socket.close()

    async def _begin(
        self, first: Callable[[OpenEnvSocket], Awaitable[Result]], wait_s: float
    ) -> tuple[OpenEnvSocket, Result]:
        """A session that fails here has taken no action, so it is safe to try another."""
        began, backoff = time.monotonic(), Backoff(RETRIES, FIRST_DELAY_S)

        async def attempt() -> tuple[OpenEnvSocket, Result]:
            socket = OpenEnvSocket(self.config, self.service)
            try:
                result = await first(socket)
            except BaseException:
                await socket.close()
                raise
            self._open.add(socket)
            return socket, result

        def pause_after(error: HttpError) -> float | None:
            if error.code == SERVER_FULL and time.monotonic() - began < wait_s:
                return FULL_POLL_S
            may_retry = is_transient(error) and not isinstance(error, OpenEnvError)
            return backoff.next_pause() if may_retry else None

        return await retry(attempt, HttpError, pause_after)


async def _probe_session(socket: OpenEnvSocket) -> None:
    """Any reply shows that the server has accepted the session, unless it rejects that itself."""
    try:
        await socket.ask({"type": "state"})
    except OpenEnvError as error:
        if error.code not in ("EXECUTION_ERROR", "VALIDATION_ERROR", "UNKNOWN_TYPE"):
            raise
