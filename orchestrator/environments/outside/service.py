"""A remote service that episodes depend on. No message here holds anything that it said."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from orchestrator.config.environments.remote import RemoteConfig
from orchestrator.environments.outside.health import Health
from orchestrator.errors import InputError, RunError
from orchestrator.heartbeat import expected
from orchestrator.http import HttpClient, HttpError, read_key
from orchestrator.processes.cleanup import clean_up
from orchestrator.processes.clock import finishes, turn
from orchestrator.wording import counted

log = logging.getLogger(__name__)

RETRIES = 5
FIRST_DELAY_S = 0.1
MAX_PAUSE_S = 30.0
WATCH_S = 3.0
"""While a reply is awaited, the service's health is asked this often."""
LATE_S = 20.0
"""How much longer a reply is awaited if only it can say what must be closed."""
RELEASE_S, CLOSE_S = 5.0, 10.0


class Shape(BaseModel):
    """What is read of a reply."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


Reply = TypeVar("Reply", bound=BaseModel)
Result = TypeVar("Result")
Retry = Callable[[HttpError], bool]
Undo = Callable[[Any], Awaitable[None]]


def never_ran(error: HttpError) -> bool:
    return error.kind == "unreachable" or error.status == 429


def may_pass(error: HttpError) -> bool:
    """For a request that does no harm if it runs twice."""
    return error.kind != "too_large" and (not 300 <= error.status < 500 or error.status == 429)


class Service:
    def __init__(self, config: RemoteConfig, key_header: str = "") -> None:
        if not config.url:
            raise InputError(f"the environment `{config.label}` has no `url`; set it")
        self._config, key = config, read_key(config.api_key_env)
        # Late replies and releases must not wait behind requests that hang, nor health behind any.
        self._http = HttpClient(config.url, 3 * config.connections, key, key_header=key_header)
        self.health = Health(HttpClient(config.url, 1, key, key_header=key_header), config)
        self.url, self.redact = self._http.url, self._http.redact
        self._slots = asyncio.Semaphore(config.connections)
        self._chores: set[asyncio.Future[None]] = set()
        self._left_open = 0

    async def start(self) -> None:
        await self.health.start()

    async def call(
        self,
        path: str,
        body: object,
        shape: type[Reply],
        retry: Retry = never_ran,
        undo: Undo | None = None,
    ) -> Reply:
        """A POST, or without a body a GET. Raises `HttpError`, or `RunError` if the service stays
        away. `undo` gets any reply that the caller doesn't: a late one, or one of another shape."""
        return await self._retrying(lambda: self._try(path, body, shape, undo), retry)

    def release(self, path: str, body: object) -> asyncio.Future[None]:
        """Closes something there, also if nobody waits for it. 404 means that it is closed."""
        return self._chore(self._release(path, body))

    async def close(self) -> None:
        await clean_up(self._finish_chores(), self.url)
        if self._left_open:
            log.warning("%s may still hold %s", self.url, counted(self._left_open, "session"))
        await self.health.close()
        await self._http.close()

    async def _retrying(self, attempt: Callable[[], Awaitable[Result]], retry: Retry) -> Result:
        tries = 0
        while True:
            try:
                return await attempt()
            except HttpError as error:
                if error.status in (401, 403) or error.code == "unauthorised":
                    raise RunError(self.health.key_fault()) from None
                if may_pass(error):
                    await self.health.ride_out()
                if tries == RETRIES or error.wait_s > MAX_PAUSE_S or not retry(error):
                    raise
                pause_s = error.wait_s + random.uniform(0, FIRST_DELAY_S * 2**tries)
            with expected(pause_s):
                await asyncio.sleep(pause_s)
            tries += 1

    async def _try(self, path: str, body: object, shape: type[Reply], undo: Undo | None) -> Reply:
        method, timeout_s = "GET" if body is None else "POST", self._config.request_timeout_s
        async with turn(self._slots):
            self.health.raise_if_given_up()
            sending = asyncio.create_task(
                self._http.request(method, path, body, timeout_s=timeout_s + LATE_S)
            )
            sending.add_done_callback(self._note)
            try:
                await self._await(sending, path)
                return self._read(sending.result(), shape, path)
            except BaseException:
                self._chore(_abandon(sending, undo))
                raise

    async def _await(self, sending: asyncio.Task[Any], path: str) -> None:
        timeout_s, sent_at = self._config.request_timeout_s, time.monotonic()
        while not await finishes(sending, min(WATCH_S, sent_at + timeout_s - time.monotonic())):
            if time.monotonic() - sent_at >= timeout_s:
                late = HttpError("timeout", f"{self.url}{path} gave no answer in {timeout_s:g} s")
                self.health.note_timeout(late, sent_at)
                raise late
            await self.health.ride_out()

    def _note(self, sending: asyncio.Task[Any]) -> None:
        if not sending.cancelled() and not sending.exception():
            self.health.note_answer()

    def _read(self, reply: Any, shape: type[Reply], path: str) -> Reply:
        try:
            return shape.model_validate(reply)
        except ValidationError as error:
            field = next(iter(error.errors()[0]["loc"]), None)
            fault = f"without a valid `{field}`" if field else "that is no JSON object"
            raise HttpError("malformed", f"{self.url}{path} sent a reply {fault}") from None

    async def _release(self, path: str, body: object) -> None:
        self._left_open += 1
        with suppress(HttpError, RunError):
            await self._retrying(lambda: self._try_release(path, body), may_pass)
            self._left_open -= 1

    async def _try_release(self, path: str, body: object) -> None:
        timeout_s = min(self._config.request_timeout_s, RELEASE_S)
        try:
            await self._http.request("POST", path, body, timeout_s=timeout_s)
        except HttpError as error:
            if error.status != 404:
                raise

    def _chore(self, work: Awaitable[None]) -> asyncio.Future[None]:
        chore = asyncio.ensure_future(work)
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)
        return chore

    async def _finish_chores(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(1 if self.health.verdict else CLOSE_S):
                while pending := [chore for chore in self._chores if not chore.done()]:
                    await asyncio.gather(*pending)


async def _abandon(sending: asyncio.Task[Any], undo: Undo | None) -> None:
    if not undo:
        sending.cancel()
    (reply,) = await asyncio.gather(sending, return_exceptions=True)
    if undo and not isinstance(reply, BaseException):
        await undo(reply)
