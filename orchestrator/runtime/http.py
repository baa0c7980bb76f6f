"""The HTTP client for every server that rlrun calls.

Error messages never include a reply's body or httpx's own message, since either may repeat the
API key. Only `HttpError.server_message` quotes the server, and it is redacted.
"""

import asyncio
import json
import math
import os
import re
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cache, lru_cache, partial
from typing import Any, Literal
from urllib.parse import urlsplit

import httpx

from orchestrator.errors import InputError
from orchestrator.heartbeat import expected_wait
from orchestrator.redaction import mark_secret, redact_key
from orchestrator.runtime.connections import ConnectionPool, OutOfFilesError
from orchestrator.runtime.open_files import is_out_of_files
from orchestrator.runtime.retries import Backoff, retry

MAX_REPLY_BYTES = 32 * 2**20
# Many servers close an idle connection after 5 s, and a request sent at that moment is lost.
KEEP_ALIVE_S = 4.0
MAX_SERVER_MESSAGE = 400
UNIX_SCHEME = "unix://"
_QUOTED_FILE = re.compile(rb"(?<=;base64,)[\w+/=\\]+")
"""A server's error may quote an image of the request."""

HttpFailure = Literal["unreachable", "timeout", "broken", "malformed", "too_large", "status"]


class HttpError(Exception):
    """A failed request. Unless its kind is `unreachable`, the server may have acted on it."""

    def __init__(
        self,
        kind: HttpFailure,
        message: str,
        status: int = 0,
        code: str = "",
        wait_s: float = 0.0,
        server_message: str = "",
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status
        self.code = code
        """The server's error code, if it gave one."""
        self.wait_s = wait_s
        """The wait that the `Retry-After` header asks for."""
        self.server_message = server_message
        """The server's own message, on one short line and without the key."""


@dataclass(frozen=True, slots=True)
class RetryRule:
    """Which failures of a request are retried, and the settings of its `Backoff`."""

    allows: Callable[[HttpError], bool]
    times: int = 3
    first_delay_s: float = 0.15
    max_sleep_s: float = 30.0


NO_RETRIES = RetryRule(lambda _: False)


class HttpClient:
    """Exchanges JSON with one server."""

    def __init__(
        self,
        url: str,
        connections: int,
        key: str = "",
        max_reply_bytes: int = MAX_REPLY_BYTES,
        key_header: str = "",
        is_direct: bool = False,
    ) -> None:
        """The key is sent as a bearer token, and also in `key_header`. A direct client ignores the
        proxy settings in the environment. A URL such as `unix:///run/app.sock` names a socket."""
        self._socket = url.removeprefix(UNIX_SCHEME) if url.startswith(UNIX_SCHEME) else None
        self._is_direct = is_direct
        self._parts = urlsplit("http://localhost" if self._socket else url)
        self._base = self._parts.path.rstrip("/")
        host = self._parts.netloc.rpartition("@")[2]
        self.url = url if self._socket else f"{self._parts.scheme}://{host}{self._base}"
        """The URL for messages. It leaves out the user name and the query, which may be secret."""
        self._size, self._max_reply_bytes = connections, max_reply_bytes
        self._key = key
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"
        if key and key_header:
            self._headers[key_header] = key
        self._pool: ConnectionPool | None = None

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
        """Returns the JSON of a 2xx reply, or raises `HttpError`.

        `timeout_s` covers each attempt from connecting to the last byte, but not the wait for a
        free connection. With `may_be_text`, a reply that is not JSON is returned as text.
        """
        content = None if body is None else json.dumps(body).encode()
        backoff = Backoff(retries.times, retries.first_delay_s, max_sleep_s=retries.max_sleep_s)
        # The connection is held during a pause, so an overloaded server gets fewer requests.
        async with (pool := self._current_pool()).connection() as client:
            attempt = partial(self._attempt, client, method, path, content, timeout_s, may_be_text)
            return await retry(
                lambda: pool.with_socket(attempt),
                HttpError,
                lambda error: backoff.next_pause(error.wait_s) if retries.allows(error) else None,
            )

    def redact(self, text: str) -> str:
        """Makes text from a reply safe to show. Some servers quote a part of the key."""
        return redact_key(text, self._key)

    async def close(self) -> None:
        """A connection in use is closed when its request ends."""
        pool, self._pool = self._pool, None
        if pool and pool.loop is asyncio.get_running_loop():
            await pool.close()

    def _current_pool(self) -> ConnectionPool:
        if not self._pool or self._pool.loop is not asyncio.get_running_loop():
            self._pool = ConnectionPool(self._size, self._new_client)
        return self._pool

    def _new_client(self) -> httpx.AsyncClient:
        # No cap, or a connection that a cancellation left half closed would block the next.
        limits = httpx.Limits(max_keepalive_connections=1, keepalive_expiry=KEEP_ALIVE_S)
        if self._socket:  # a client with a transport of its own uses no proxy
            transport = httpx.AsyncHTTPTransport(verify=_tls(), limits=limits, uds=self._socket)
            return httpx.AsyncClient(headers=self._headers, timeout=None, transport=transport)
        return httpx.AsyncClient(
            headers=self._headers,
            verify=_tls(),
            limits=limits,
            timeout=None,
            trust_env=not self._is_direct,
        )

    async def _attempt(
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
            with expected_wait(timeout_s):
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
        except (httpx.ConnectError, httpx.InvalidURL, UnicodeError) as error:
            if is_out_of_files(error):
                raise OutOfFilesError from None
            raise HttpError("unreachable", f"{shown} cannot be reached") from None
        except (httpx.HTTPError, OSError) as error:
            if is_out_of_files(error):  # httpx imports some modules as it first connects
                raise OutOfFilesError from None
            raise HttpError("broken", f"{shown} broke off ({type(error).__name__})") from None
        if not response.is_success:
            raise self.status_error(path, response.status_code, received, _retry_after(response))
        try:
            return json.loads(received or b"{}")
        except (ValueError, RecursionError):
            if may_be_text:
                return received.decode(errors="replace")
            raise HttpError("malformed", f"{shown} sent a reply that is not JSON") from None

    def status_error(self, path: str, status: int, body: bytearray, wait_s: float = 0) -> HttpError:
        body = bytearray(_QUOTED_FILE.sub(b"...", body))
        code, reason = self.error_code(body), self.error_reason(body)
        message = f"{self.url}{path} answers {status}" + (f" ({code})" if code else "")
        start = self.redact(reason[: 2 * MAX_SERVER_MESSAGE])[:MAX_SERVER_MESSAGE]
        quoted = " ".join("".join(c if c.isprintable() else " " for c in start).split())
        return HttpError("status", message, status, code, wait_s, quoted)

    def error_reason(self, body: bytearray) -> str:
        """Finds the server's own words in the body of a failed reply. A subclass may know more."""
        try:
            reply = json.loads(body)
        except (ValueError, RecursionError):
            return ""
        match reply:
            case {"error": {"message": str(message)}} | {"error": str(message)}:
                return message
        return ""

    def error_code(self, body: bytearray) -> str:
        """Finds the error code in the body of a failed reply. A subclass may know more."""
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
    """Reads the key from an environment variable. It is empty if no variable is named."""
    if variable is None:
        return ""
    mark_secret(variable)
    if not (key := os.environ.get(variable, "").strip()):
        raise InputError(f"the variable {variable} is not set; export the key in it")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the variable {variable} holds characters that no key has; set it again")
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
    """The header holds either a number of seconds or a date."""
    header = response.headers.get("Retry-After", "0")
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0.0
    return max(seconds, 0.0) if math.isfinite(seconds) else 0.0
