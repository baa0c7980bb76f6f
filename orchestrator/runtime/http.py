"""The client for every server that rlrun calls.

No message here holds a reply's body or the library's own words: either may repeat the key.
Only `HttpError.said` quotes the server, and it is redacted.
"""

import asyncio
import json
import math
import os
import random
import re
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import cache, lru_cache
from typing import Any, Literal
from urllib.parse import urlsplit

import httpx

from orchestrator.errors import InputError
from orchestrator.heartbeat import expected_wait
from orchestrator.redaction import mark_secret, redact_key

MAX_REPLY_BYTES = 32 * 2**20
# Servers commonly hang up after 5 s, and a request that crosses the hang-up is lost.
KEEP_ALIVE_S = 4.0
MAX_SERVER_MESSAGE = 400

HttpFailure = Literal["unreachable", "timeout", "broken", "malformed", "too_large", "status"]


class HttpError(Exception):
    """Only after `unreachable` is it certain that the server saw nothing."""

    def __init__(
        self,
        kind: HttpFailure,
        message: str,
        status: int = 0,
        code: str = "",
        wait_s: float = 0.0,
        said: str = "",
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status
        self.code = code
        """The server's own word for the error, if it gave one."""
        self.wait_s = wait_s
        """From `Retry-After`."""
        self.said = said
        """The server's own message, on one short line and without the key."""


@dataclass(frozen=True, slots=True)
class RetryRule:
    allows: Callable[[HttpError], bool]
    times: int = 3
    first_delay_s: float = 0.15
    """Each pause is drawn between 0 and a ceiling, which starts here and doubles."""
    max_sleep_s: float = 30.0
    """For all pauses together. A server that asks for more is not asked again."""


NO_RETRIES = RetryRule(lambda _: False)


@dataclass(slots=True)
class _Connections:
    """They work only in the event loop that made them."""

    loop: asyncio.AbstractEventLoop
    slots: asyncio.Semaphore
    idle: list[httpx.AsyncClient] = field(default_factory=list)


class HttpClient:
    """Exchanges JSON with one server.

    httpx's own pool scans every connection for every waiting request, and stalls under load.
    So each connection has a client to itself, and requests queue here.
    """

    def __init__(
        self,
        url: str,
        connections: int,
        key: str = "",
        max_reply_bytes: int = MAX_REPLY_BYTES,
        key_header: str = "",
        is_direct: bool = False,
    ) -> None:
        """The key is sent as a bearer token, and also in `key_header`. A direct client passes by
        the proxy that the environment names."""
        self._is_direct = is_direct
        self._parts = urlsplit(url)
        self._base = self._parts.path.rstrip("/")
        self.url = f"{self._parts.scheme}://{self._parts.netloc.rpartition('@')[2]}{self._base}"
        """Safe to show: a user name or a query may be a secret."""
        self._size, self._max_reply_bytes = connections, max_reply_bytes
        self._key = key
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"
        if key and key_header:
            self._headers[key_header] = key
        self._pool: _Connections | None = None

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        timeout_s: float,
        retries: RetryRule = NO_RETRIES,
        may_be_text: bool = False,
    ) -> Any:
        """The JSON of a 2xx reply, or else `HttpError`. `timeout_s` covers each try from
        connecting to the last byte, but not the wait for a turn. With `may_be_text`, a reply
        that is not JSON gives its text."""
        content = None if body is None else json.dumps(body).encode()
        # The turn is kept during a pause, so that a server that asks for calm gets it.
        async with self._turn() as client:
            tries, slept_s = 0, 0.0
            while True:
                try:
                    with expected_wait(timeout_s):
                        return await self._try(
                            client, method, path, content, timeout_s, may_be_text
                        )
                except HttpError as error:
                    left_s = retries.max_sleep_s - slept_s
                    if tries == retries.times or error.wait_s > left_s or not retries.allows(error):
                        raise
                    jitter_s = random.uniform(0, retries.first_delay_s * 2**tries)
                    pause_s = min(error.wait_s + jitter_s, left_s)
                with expected_wait(pause_s):
                    await asyncio.sleep(pause_s)
                tries, slept_s = tries + 1, slept_s + pause_s

    def redact(self, text: str) -> str:
        """For a part of a reply that is to be shown. Some servers quote a part of the key."""
        return redact_key(text, self._key)

    async def close(self) -> None:
        """A connection in use is closed when its request ends."""
        pool, self._pool = self._pool, None
        if pool and pool.loop is asyncio.get_running_loop():
            while pool.idle:
                await pool.idle.pop().aclose()

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[httpx.AsyncClient]:
        loop = asyncio.get_running_loop()
        if not self._pool or self._pool.loop is not loop:
            self._pool = _Connections(loop, asyncio.Semaphore(self._size))
        pool = self._pool
        async with pool.slots:
            client = pool.idle.pop() if pool.idle else self._new_client()
            try:
                yield client
            finally:
                if pool is self._pool:
                    pool.idle.append(client)
                else:
                    await client.aclose()

    def _new_client(self) -> httpx.AsyncClient:
        # No cap, or a connection that a cancellation left half closed would block the next.
        limits = httpx.Limits(max_keepalive_connections=1, keepalive_expiry=KEEP_ALIVE_S)
        return httpx.AsyncClient(
            headers=self._headers,
            verify=_tls(),
            limits=limits,
            timeout=None,
            trust_env=not self._is_direct,
        )

    async def _try(
        self,
        client: httpx.AsyncClient,
        method: str,
        path: str,
        content: bytes | None,
        timeout_s: float,
        may_be_text: bool,
    ) -> Any:
        url, shown = self._parts._replace(path=self._base + path).geturl(), self.url + path
        received = bytearray()
        try:
            async with (
                asyncio.timeout(timeout_s),
                client.stream(method, _parsed(url), content=content) as response,
            ):
                async for chunk in response.aiter_bytes():
                    received += chunk
                    if len(received) > self._max_reply_bytes:
                        limit = f"{self._max_reply_bytes:,} bytes"
                        raise HttpError("too_large", f"{shown} sent more than {limit}")
        except TimeoutError:
            raise HttpError("timeout", f"{shown} gave no answer within {timeout_s:g} s") from None
        except (httpx.ConnectError, httpx.InvalidURL, UnicodeError):
            raise HttpError("unreachable", f"{shown} can't be reached") from None
        except (httpx.HTTPError, OSError) as error:
            raise HttpError("broken", f"{shown} broke off ({type(error).__name__})") from None
        if not response.is_success:
            status, code = response.status_code, self.error_code(received)
            message = f"{shown} answers {status}" + (f" ({code})" if code else "")
            wait_s, said = _retry_after(response), self._said(received)
            raise HttpError("status", message, status, code, wait_s, said)
        try:
            return json.loads(received or b"{}")
        except (ValueError, RecursionError):
            if may_be_text:
                return received.decode(errors="replace")
            raise HttpError("malformed", f"{shown} sent a reply that is not JSON") from None

    def _said(self, body: bytearray) -> str:
        try:
            reply = json.loads(body)
        except (ValueError, RecursionError):
            return ""
        if isinstance(reply, list) and reply:  # as Gemini wraps it
            reply = reply[0]
        match reply:
            case {"error": {"message": str(said)}} | {"error": str(said)}:
                start = self.redact(said[: 2 * MAX_SERVER_MESSAGE])[:MAX_SERVER_MESSAGE]
                return " ".join("".join(c if c.isprintable() else " " for c in start).split())
        return ""

    def error_code(self, body: bytearray) -> str:
        try:
            reply = json.loads(body)
        except (ValueError, RecursionError):
            return ""
        if isinstance(reply, dict) and isinstance(reply.get("detail"), dict):  # as FastAPI wraps it
            reply = reply["detail"]
        match reply:
            case {"error_code": str(code)} | {"code": str(code)} | {"error": {"code": str(code)}}:
                return code if re.fullmatch(r"[a-z_]{1,40}", self.redact(code)) else ""
        return ""


def read_api_key(variable: str | None) -> str:
    """Empty if no variable is named."""
    if variable is None:
        return ""
    mark_secret(variable)
    if not (key := os.environ.get(variable, "").strip()):
        raise InputError(f"the variable {variable} is not set; export the key in it")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the variable {variable} holds characters that no key has; set it anew")
    return key


@lru_cache(maxsize=256)
def _parsed(url: str) -> httpx.URL:
    """httpx would parse it again for each request."""
    return httpx.URL(url)


@cache
def _tls() -> ssl.SSLContext:
    """Shared, since loading the certificates takes longer than many requests."""
    return httpx.create_ssl_context()


def _retry_after(response: httpx.Response) -> float:
    """It is either seconds or a date."""
    header = response.headers.get("Retry-After", "0")
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0.0
    return max(seconds, 0.0) if math.isfinite(seconds) else 0.0
