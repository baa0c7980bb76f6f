"""One session of an OpenEnv server. Only its WebSocket keeps state: `/step` starts afresh."""

import asyncio
import json
import logging
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from orchestrator.config.environments.remote import RemoteConfig
from orchestrator.environments.outside.service import RELEASE_S, WATCH_S, Service, Shape
from orchestrator.errors import RunError
from orchestrator.http import MAX_REPLY_BYTES, HttpError, read_key
from orchestrator.plain_data import plain
from orchestrator.processes.clock import finishes

# At its debug level the library logs every header, and so the key.
_SILENT = logging.Logger("websockets", logging.CRITICAL)


class Step(Shape):
    observation: dict[str, Any]
    reward: bool | float | None
    done: bool


class Refusal(BaseModel):
    code: str = ""
    message: str = ""
    errors: list[dict[str, Any]] = []


class RefusedError(HttpError):
    """The server has answered with an error."""

    def __init__(self, url: str, refusal: Refusal) -> None:
        message = f"{url} answers {refusal.code:.40}: {refusal.message:.300}"
        super().__init__("status", message, code=refusal.code)
        self.refusal = refusal


class Socket:
    """Its methods raise `HttpError`, or `RunError` if the server stays away."""

    def __init__(self, config: RemoteConfig, service: Service) -> None:
        self._config, self._service = config, service
        self._connection: ClientConnection | None = None
        self._shown = f"{service.url}/ws"

    async def step(self, kind: str, data: dict[str, Any]) -> Step:
        """A `reset` or a `step`."""
        reply = await self.ask({"type": kind, "data": data})
        with suppress(ValidationError):
            if reply.get("type") == "observation":
                return Step.model_validate(reply.get("data"))
        raise HttpError("malformed", f"{self._shown} sent a reply that is no observation")

    async def ask(self, message: dict[str, Any]) -> dict[str, Any]:
        health = self._service.health
        health.raise_if_given_up()
        exchange = asyncio.create_task(self._exchange(json.dumps(message)))
        try:
            await self._await(exchange)
            text = exchange.result()
        except HttpError:
            await health.ride_out()
            raise
        finally:
            exchange.cancel()
        health.note_answer()
        try:
            reply = plain(json.loads(text, parse_constant=str))
            if reply["type"] != "error":
                return dict(reply)
            refusal = Refusal.model_validate(reply["data"])
        except (ValueError, TypeError, KeyError, RecursionError):
            raise HttpError("malformed", f"{self._shown} sent a reply that can't be read") from None
        refusal.message = self._service.redact(refusal.message)
        raise RefusedError(self._shown, refusal)

    async def close(self) -> None:
        """The server hangs up once the session's place is free."""
        connection, self._connection = self._connection, None
        if connection:
            try:
                with suppress(WebSocketException, OSError):
                    async with asyncio.timeout(min(RELEASE_S, self._config.request_timeout_s)):
                        await connection.send('{"type": "close"}')
                        await connection.wait_closed()
            finally:
                connection.transport.abort()

    async def _await(self, exchange: asyncio.Task[Any]) -> None:
        timeout_s, sent_at = self._config.request_timeout_s, time.monotonic()
        while not await finishes(exchange, min(WATCH_S, sent_at + timeout_s - time.monotonic())):
            if time.monotonic() - sent_at >= timeout_s:
                late = HttpError("timeout", f"{self._shown} gave no answer in {timeout_s:g} s")
                self._service.health.note_timeout(late, sent_at)
                raise late
            await self._service.health.ride_out()

    async def _exchange(self, text: str) -> str | bytes:
        try:
            self._connection = self._connection or await self._connect()
            with suppress(ConnectionClosed):  # a server that is full says so and hangs up
                await self._connection.send(text)
            return await self._connection.recv()
        except InvalidStatus as error:
            if (status := error.response.status_code) == 401:
                raise RunError(self._service.health.key_fault()) from None
            raise HttpError("status", f"{self._shown} answers {status}", status) from None
        except (WebSocketException, OSError, EOFError) as error:
            raise HttpError("broken", f"{self._shown} broke off ({type(error).__name__})") from None

    async def _connect(self) -> ClientConnection:
        parts, key = urlsplit(self._config.url or ""), read_key(self._config.api_key_env)
        scheme, path = parts.scheme.replace("http", "ws"), f"{parts.path.rstrip('/')}/ws"
        return await connect(
            parts._replace(scheme=scheme, path=path).geturl(),
            additional_headers={"Authorization": f"Bearer {key}"} if key else None,
            open_timeout=None,
            ping_interval=None,  # a long forward pass would make the answer seem late
            max_size=MAX_REPLY_BYTES,
            logger=_SILENT,
        )
