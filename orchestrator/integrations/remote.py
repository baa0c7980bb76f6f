"""The client of an environment behind a URL: health checks, retries and outages.

No message here quotes the server's replies, since they may contain a key."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from orchestrator.config.environment import RemoteConfig
from orchestrator.errors import InputError, RunError
from orchestrator.heartbeat import expected_wait
from orchestrator.runtime import retries
from orchestrator.runtime.concurrency import clean_up, finishes_within, holding_slot
from orchestrator.runtime.http import HttpClient, HttpError, read_api_key
from orchestrator.wording import counted

log = logging.getLogger(__name__)

PROBE_S = 10.0
POLL_S = 0.25
MIN_UNANSWERED = 8
"""Fewer consecutive timeouts may be chance, or caused by one task."""
RETRIES = 5
FIRST_DELAY_S = 0.1
MAX_PAUSE_S = 30.0
WATCH_S = 3.0
"""How often the service's health is checked while a reply is pending."""
LATE_S = 20.0
"""How long to keep listening after a timeout, since a late reply may name a session to close."""
RELEASE_S, CLOSE_S = 5.0, 10.0


class ServiceReply(BaseModel):
    """The base class of the fields that are read from a reply."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


Reply = TypeVar("Reply", bound=BaseModel)
Result = TypeVar("Result")
Retry = Callable[[HttpError], bool]
Undo = Callable[[Any], Awaitable[None]]


def never_ran(error: HttpError) -> bool:
    """Whether the request certainly had no effect, so that any request may be sent again."""
    return error.kind == "unreachable" or error.status == 429


def is_transient(error: HttpError) -> bool:
    """Whether a retry may succeed. Use it only for requests that are safe to run twice."""
    return error.kind != "too_large" and (not 300 <= error.status < 500 or error.status == 429)


class RemoteService:
    """Sends requests with retries, and waits out an outage of the server."""

    def __init__(
        self, config: RemoteConfig, key_header: str = "", is_key_optional: bool = False
    ) -> None:
        if not config.url:
            raise InputError(f"the environment `{config.label}` has no `url`; set it")
        has_no_key = is_key_optional and not os.environ.get(config.api_key_env or "")
        self._config, key = config, "" if has_no_key else read_api_key(config.api_key_env)
        # Spare connections keep late replies and releases from queueing behind requests that hang.
        # The health check has a client of its own for the same reason.
        self._http = HttpClient(config.url, 3 * config.connections, key, key_header=key_header)
        self.health = ServiceHealth(HttpClient(config.url, 1, key, key_header=key_header), config)
        self.url, self.redact = self._http.url, self._http.redact
        self._slots = asyncio.Semaphore(config.connections)
        self._background: set[asyncio.Future[None]] = set()
        self._left_open = 0

    async def start(self) -> None:
        await self.health.start()

    async def call(
        self,
        path: str,
        body: object,
        model: type[Reply],
        retry: Retry = never_ran,
        undo: Undo | None = None,
    ) -> Reply:
        """Sends a POST, or a GET if there is no body, and validates the reply as `model`.

        Raises `HttpError`, or `RunError` if the service stays down. `undo` receives any reply that
        the caller does not get, because it is late or malformed."""
        return await self._retrying(lambda: self._try(path, body, model, undo), retry)

    def release(self, path: str, body: object) -> asyncio.Future[None]:
        """Closes a session on the server, in the background. A 404 counts as closed."""
        return self._in_background(self._release(path, body))

    async def close(self) -> None:
        await clean_up(self._finish_background(), self.url)
        if self._left_open:
            log.warning("%s may still hold %s", self.url, counted(self._left_open, "session"))
        await self.health.close()
        await self._http.close()

    async def _retrying(self, attempt: Callable[[], Awaitable[Result]], retry: Retry) -> Result:
        backoff = retries.Backoff(RETRIES, FIRST_DELAY_S)

        async def pause_after(error: HttpError) -> float | None:
            if error.status in (401, 403) or error.code == "unauthorised":
                raise RunError(self.health.key_error()) from None
            if is_transient(error):
                await self.health.wait_for_recovery()
            may_retry = error.wait_s <= MAX_PAUSE_S and retry(error)
            return backoff.next_pause(error.wait_s) if may_retry else None

        return await retries.retry(attempt, HttpError, pause_after)

    async def _try(self, path: str, body: object, model: type[Reply], undo: Undo | None) -> Reply:
        method, timeout_s = "GET" if body is None else "POST", self._config.request_timeout_s
        async with holding_slot(self._slots):
            self.health.raise_if_failed()
            sending = asyncio.create_task(
                self._http.request(method, path, body, timeout_s=timeout_s + LATE_S)
            )
            sending.add_done_callback(self._record_reply)
            try:
                await self.health.wait_for_reply(sending, self.url + path)
                return self._read(sending.result(), model, path)
            except BaseException:
                self._in_background(_abandon(sending, undo))
                raise

    def _record_reply(self, sending: asyncio.Task[Any]) -> None:
        if not sending.cancelled() and not sending.exception():
            self.health.record_reply()

    def _read(self, reply: Any, model: type[Reply], path: str) -> Reply:
        try:
            return model.model_validate(reply)
        except ValidationError as error:
            field = next(iter(error.errors()[0]["loc"]), None)
            problem = f"without a valid `{field}`" if field else "that is not a JSON object"
            raise HttpError("malformed", f"{self.url}{path} sent a reply {problem}") from None

    async def _release(self, path: str, body: object) -> None:
        self._left_open += 1
        with suppress(HttpError, RunError):
            await self._retrying(lambda: self._try_release(path, body), is_transient)
            self._left_open -= 1

    async def _try_release(self, path: str, body: object) -> None:
        timeout_s = min(self._config.request_timeout_s, RELEASE_S)
        try:
            await self._http.request("POST", path, body, timeout_s=timeout_s)
        except HttpError as error:
            if error.status != 404:
                raise

    def _in_background(self, work: Awaitable[None]) -> asyncio.Future[None]:
        task = asyncio.ensure_future(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    async def _finish_background(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(1 if self.health.fatal_error else CLOSE_S):
                while pending := [task for task in self._background if not task.done()]:
                    await asyncio.gather(*pending)


async def _abandon(sending: asyncio.Task[Any], undo: Undo | None) -> None:
    if not undo:
        sending.cancel()
    (reply,) = await asyncio.gather(sending, return_exceptions=True)
    if undo and not isinstance(reply, BaseException):
        await undo(reply)


class ServiceHealth:
    """Waits for the service to come up at the start, and to recover from an outage."""

    def __init__(self, http: HttpClient, config: RemoteConfig) -> None:
        self._http, self._config = http, config
        self._is_started = False
        self._answered_at = 0.0
        self._unanswered: list[float] = []
        self._outage: tuple[asyncio.Task[None], asyncio.Semaphore] | None = None
        self.fatal_error = ""
        """Why the run must stop. Empty until the service has been given up on."""

    async def start(self) -> None:
        if self._is_started:
            return
        if problem := await self._wait(self._config.health_timeout_s, "health_timeout_s"):
            raise InputError(problem)
        self._is_started = True

    async def wait_for_recovery(self) -> None:
        """Returns once the service answers, or raises `RunError`.

        All episodes share one wait, which does not count against their time limits."""
        self.raise_if_failed()
        if not self._outage or self._outage[0].done():
            recovered = asyncio.Semaphore(0)
            self._outage = asyncio.create_task(self._watch(recovered)), recovered
        async with holding_slot(self._outage[1]):
            self.raise_if_failed()

    async def wait_for_reply(self, reply: asyncio.Future[Any], url: str) -> None:
        """Watches the service until the reply is done. Raises `HttpError` at the time limit."""
        timeout_s, sent_at = self._config.request_timeout_s, time.monotonic()
        deadline = sent_at + timeout_s
        while not await finishes_within(reply, min(WATCH_S, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                timeout = HttpError("timeout", f"{url} gave no answer in {timeout_s:g} s")
                self._record_timeout(timeout, sent_at)
                raise timeout
            await self.wait_for_recovery()

    def record_reply(self) -> None:
        self._answered_at = time.monotonic()
        self._unanswered.clear()

    def _record_timeout(self, error: HttpError, sent_at: float) -> None:
        """Counts timeouts, since a service may pass its health check and answer nothing else."""
        if sent_at > self._answered_at:
            self._unanswered.append(sent_at)
            limit = self._config.outage_timeout_s
            is_long = time.monotonic() - self._unanswered[0] > limit
            if is_long and len(self._unanswered) >= MIN_UNANSWERED:
                self.fatal_error = (
                    f"{error}, and no request has been answered for {limit:g} s; check the "
                    "server, or raise the environment's `request_timeout_s`"
                )

    def raise_if_failed(self) -> None:
        if self.fatal_error:
            raise RunError(self.fatal_error)

    def key_error(self) -> str:
        if variable := self._config.api_key_env:
            return f"{self._http.url} refuses the key; check the key in {variable}"
        return f"{self._http.url} wants a key; name the variable that holds it in `api_key_env`"

    async def close(self) -> None:
        if self._outage and self._outage[0].cancel():
            await asyncio.wait([self._outage[0]])
        await self._http.close()

    async def _watch(self, recovered: asyncio.Semaphore) -> None:
        try:
            problem = await self._wait(self._config.outage_timeout_s, "outage_timeout_s")
            self.fatal_error = self.fatal_error or problem
        finally:
            recovered.release()

    async def _wait(self, seconds: float, key: str) -> str:
        """Polls until the service is healthy. Returns the problem if it is not so in time."""
        began, has_warned = time.monotonic(), False
        while True:
            try:
                return await self._probe(min(PROBE_S, seconds / 4))
            except HttpError as error:
                waited_s = time.monotonic() - began
                if self._answered_at > began:  # it is only busy
                    return ""
                if waited_s >= seconds:
                    return (
                        f"{error}, after a wait of {seconds:g} s; check the URL and that the "
                        f"server is up, or raise the environment's `{key}`"
                    )
                if waited_s > 1 and not has_warned:
                    has_warned = True
                    log.warning("%s; waiting up to %g s for it", error, seconds)
            with expected_wait(POLL_S):
                await asyncio.sleep(POLL_S)

    async def _probe(self, timeout_s: float) -> str:
        """Returns a problem that waiting cannot fix, or raises `HttpError` for one that it may."""
        try:
            reply = await self._http.request("GET", "/health", timeout_s=timeout_s)
        except HttpError as error:
            if error.status in (400, 401, 403):
                return self.key_error()
            if error.status == 404 and not self._is_started:
                return f"{error}; check the URL, which must have /health beneath it"
            if error.kind != "malformed":  # it need not answer in JSON
                raise
            return ""
        match reply:
            case {"authorized": False}:
                return self.key_error()
            case {"healthy": False} | {"status": "unhealthy"}:
                raise HttpError("status", f"{self._http.url}/health says that it is unhealthy")
        return ""
