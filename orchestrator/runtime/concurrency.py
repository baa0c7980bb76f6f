"""Task groups, timeouts and clean-up for asyncio code."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from orchestrator.errors import describe_error
from orchestrator.heartbeat import expected_wait

Item = TypeVar("Item")
Result = TypeVar("Result")


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """If one task raises, the others are cancelled and closed before it is raised on."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__


async def map_concurrently(
    work: Callable[[Item], Awaitable[Result]], items: Iterable[Item], width: int
) -> list[Result]:
    """In the order of the items, of which at most `width` are under way at once."""
    results: dict[int, Result] = {}
    pending = enumerate(items)

    async def take_turns() -> None:
        for index, item in pending:
            results[index] = await work(item)

    async with task_group() as group:
        for _ in range(width):
            group.create_task(take_turns())
    return [results[index] for index in range(len(results))]


_running: ContextVar["PausableTimeout | None"] = ContextVar("running", default=None)


class PausableTimeout:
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
                with expected_wait(self._seconds_left):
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


def timeout_paused() -> AbstractContextManager[None]:
    """Also for what a model can drag out: with no reward past the limit, it could escape a zero."""
    return allowance.paused() if (allowance := _running.get()) else nullcontext()


@asynccontextmanager
async def holding_slot(slots: asyncio.Semaphore) -> AsyncIterator[None]:
    """Holds a slot. Others' slowness must not cost this caller its reward."""
    with timeout_paused():
        await slots.acquire()
    try:
        yield
    finally:
        slots.release()


async def finishes_within(work: asyncio.Future[Any], seconds: float) -> bool:
    """Waits a second at a time, so that a long stall of the event loop counts as one."""
    with expected_wait(seconds):
        while seconds > 0 and not work.done():
            await asyncio.wait([work], timeout=min(seconds, 1))
            seconds -= 1
    return work.done()


log = logging.getLogger(__name__)

CLEANUP_DEADLINE_S = 30.0


async def clean_up(work: Awaitable[None], what: str) -> None:
    """Runs to its end or its deadline, however often the caller is cancelled meanwhile.
    A failure is logged, since it must not change a reward."""
    loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)
    deadline, cancellation = loop.time() + CLEANUP_DEADLINE_S, None
    while not task.done() and (left := deadline - loop.time()) > 0:
        try:
            with expected_wait(left):
                await asyncio.wait([task], timeout=left)
        except asyncio.CancelledError as error:
            cancellation = error
    if task.cancel():
        log.warning("%s was not cleaned up within %g s", what, CLEANUP_DEADLINE_S)
    elif not task.cancelled() and (failure := task.exception()):
        log.warning("%s was not cleaned up: %s", what, describe_error(failure))
    if cancellation:
        raise cancellation


class NonWaitingExecutor(ThreadPoolExecutor):
    """With the default executor, `asyncio.run` waits for every `to_thread` call at its end, even
    for one that has timed out."""

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=False, cancel_futures=True)


async def race(
    work: Awaitable[Result], ending: asyncio.Future[Any], failure: Callable[[], Exception]
) -> Result:
    """Returns `work`'s result, or cancels it and raises `failure()` if `ending` comes first."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task, ending], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise failure()
        return task.result()
    finally:
        task.cancel()
