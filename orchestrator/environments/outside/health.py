"""Whether a service is there: the wait at the start, and the wait through an outage."""

import asyncio
import logging
import time

from orchestrator.config.environments.remote import RemoteConfig
from orchestrator.errors import InputError, RunError
from orchestrator.heartbeat import expected
from orchestrator.http import HttpClient, HttpError
from orchestrator.processes.clock import turn

log = logging.getLogger(__name__)

PROBE_S = 10.0
POLL_S = 0.25
MIN_UNANSWERED = 8
"""Fewer timeouts in a row may be chance, or one task's fault."""


class Health:
    def __init__(self, http: HttpClient, config: RemoteConfig) -> None:
        self._http, self._config = http, config
        self._is_started = False
        self._answered_at = 0.0
        self._unanswered: list[float] = []
        self._outage: tuple[asyncio.Task[None], asyncio.Semaphore] | None = None
        self.verdict = ""
        """Why the run must stop, once it must."""

    async def start(self) -> None:
        if self._is_started:
            return
        if fault := await self._wait(self._config.health_timeout_s, "health_timeout_s"):
            raise InputError(fault)
        self._is_started = True

    async def ride_out(self) -> None:
        """Returns once the service answers, or raises `RunError`. Episodes wait together, and
        off their clocks."""
        self.raise_if_given_up()
        if not self._outage or self._outage[0].done():
            over = asyncio.Semaphore(0)
            self._outage = asyncio.create_task(self._watch(over)), over
        async with turn(self._outage[1]):
            self.raise_if_given_up()

    def note_answer(self) -> None:
        self._answered_at = time.monotonic()
        self._unanswered.clear()

    def note_timeout(self, error: HttpError, sent_at: float) -> None:
        """A service may pass its health check and answer nothing else."""
        if sent_at > self._answered_at:
            self._unanswered.append(sent_at)
            limit = self._config.outage_timeout_s
            is_long = time.monotonic() - self._unanswered[0] > limit
            if is_long and len(self._unanswered) >= MIN_UNANSWERED:
                self.verdict = (
                    f"{error}, and no request has been answered for {limit:g} s; check the "
                    "server, or raise the environment's `request_timeout_s`"
                )

    def raise_if_given_up(self) -> None:
        if self.verdict:
            raise RunError(self.verdict)

    def key_fault(self) -> str:
        if variable := self._config.api_key_env:
            return f"{self._http.url} refuses the key; check the key in {variable}"
        return f"{self._http.url} wants a key; name the variable that holds it in `api_key_env`"

    async def close(self) -> None:
        if self._outage and self._outage[0].cancel():
            await asyncio.wait([self._outage[0]])
        await self._http.close()

    async def _watch(self, over: asyncio.Semaphore) -> None:
        try:
            fault = await self._wait(self._config.outage_timeout_s, "outage_timeout_s")
            self.verdict = self.verdict or fault
        finally:
            over.release()

    async def _wait(self, seconds: float, key: str) -> str:
        """What is wrong, if anything still is after that long."""
        began, is_announced = time.monotonic(), False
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
                if waited_s > 1 and not is_announced:
                    is_announced = True
                    log.warning("%s; waiting up to %g s for it", error, seconds)
            with expected(POLL_S):
                await asyncio.sleep(POLL_S)

    async def _probe(self, timeout_s: float) -> str:
        """A fault that waiting won't mend, if there is one."""
        try:
            reply = await self._http.request("GET", "/health", timeout_s=timeout_s)
        except HttpError as error:
            if error.status in (400, 401, 403):
                return self.key_fault()
            if error.status == 404 and not self._is_started:
                return f"{error}; check the URL, which must have /health beneath it"
            if error.kind != "malformed":  # it need not answer in JSON
                raise
            return ""
        match reply:
            case {"authorized": False}:
                return self.key_fault()
            case {"healthy": False} | {"status": "unhealthy"}:
                raise HttpError("status", f"{self._http.url}/health says that it is unhealthy")
        return ""
