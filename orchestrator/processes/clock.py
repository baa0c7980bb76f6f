"""A time limit that stands still while its work waits in line."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

from orchestrator.heartbeat import expected

_running: ContextVar[asyncio.Timeout | None] = ContextVar("running", default=None)


class Allowance:
    """Seconds that several awaits draw on."""

    def __init__(self, seconds: float) -> None:
        self._seconds_left = seconds
        self.has_run_out = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with asyncio.timeout(self._seconds_left) as timeout:
            token = _running.set(timeout)
            try:
                with expected(self._seconds_left):
                    yield
            finally:
                _running.reset(token)
                self._seconds_left = _seconds_left(timeout)
                self.has_run_out = timeout.expired()


@asynccontextmanager
async def turn(slots: asyncio.Semaphore) -> AsyncIterator[None]:
    """Holds a slot. Others' slowness must not cost this caller its reward."""
    timeout = _running.get()
    if timeout and timeout.when() and not timeout.expired():
        left = _seconds_left(timeout)
        timeout.reschedule(None)
        try:
            await slots.acquire()
        finally:
            timeout.reschedule(asyncio.get_running_loop().time() + left)
    else:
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


def _seconds_left(timeout: asyncio.Timeout) -> float:
    return (timeout.when() or 0) - asyncio.get_running_loop().time()
