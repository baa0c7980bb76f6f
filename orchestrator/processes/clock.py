"""A time limit that stands still while its work waits in line."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from orchestrator.heartbeat import expected

_running: ContextVar["Allowance | None"] = ContextVar("running", default=None)


class Allowance:
    """Seconds that several awaits draw on."""

    def __init__(self, seconds: float) -> None:
        self._seconds_left = seconds
        self._timeout: asyncio.Timeout | None = None
        self._pauses = 0
        self.has_run_out = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with asyncio.timeout(None) as timeout:
            self._timeout, token = timeout, _running.set(self)
            self._resume()
            try:
                with expected(self._seconds_left):
                    yield
            finally:
                _running.reset(token)
                self._stop()
                self._timeout, self.has_run_out = None, timeout.expired()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """From any task."""
        self._stop()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self._resume()

    def _stop(self) -> None:
        if self._timeout and (deadline := self._timeout.when()) is not None:
            self._seconds_left = deadline - asyncio.get_running_loop().time()
            if not self._timeout.expired():
                self._timeout.reschedule(None)

    def _resume(self) -> None:
        if self._timeout and not self._pauses and not self._timeout.expired():
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._seconds_left)


def off_the_clock() -> AbstractContextManager[None]:
    """Also for what a model can drag out: with no reward past the limit, it could escape a zero."""
    return allowance.paused() if (allowance := _running.get()) else nullcontext()


@asynccontextmanager
async def turn(slots: asyncio.Semaphore) -> AsyncIterator[None]:
    """Holds a slot. Others' slowness must not cost this caller its reward."""
    with off_the_clock():
        await slots.acquire()
    try:
        yield
    finally:
        slots.release()


async def finishes(work: asyncio.Future[Any], seconds: float) -> bool:
    """Waits a second at a time, so that a long stall of the event loop counts as one."""
    with expected(seconds):
        while seconds > 0 and not work.done():
            await asyncio.wait([work], timeout=min(seconds, 1))
            seconds -= 1
    return work.done()
