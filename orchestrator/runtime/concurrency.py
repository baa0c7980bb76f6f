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

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

_running: ContextVar["PausableTimeout | None"] = ContextVar("running", default=None)

CLEANUP_DEADLINE_S = 30.0


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Like `asyncio.TaskGroup`, but it raises the first task's error and not an
    `ExceptionGroup`."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__


async def map_concurrently(
    work: Callable[[Item], Awaitable[Result]], items: Iterable[Item], width: int
) -> list[Result]:
    """Runs `work` on at most `width` items at a time, and returns the results in the items'
    order."""
    results: dict[int, Result] = {}
    pending = enumerate(items)

    async def worker() -> None:
        for index, item in pending:
            results[index] = await work(item)

    async with task_group() as group:
        for _ in range(width):
            group.create_task(worker())
    return [results[index] for index in range(len(results))]


class PausableTimeout:
    """A time budget that several `running` blocks share, and whose clock can be paused."""

    def __init__(self, seconds: float) -> None:
        self._seconds_left = seconds
        self._timeout: asyncio.Timeout | None = None
        self._pauses = 0
        self.has_expired = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Raises `TimeoutError` when the budget is used up."""
        async with asyncio.timeout(None) as timeout:
            self._timeout, token = timeout, _running.set(self)
            self._resume()
            try:
                with expected_wait(self._seconds_left):
                    yield
            finally:
                _running.reset(token)
                self._stop()
                self._timeout, self.has_expired = None, timeout.expired()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock. Any task may call this."""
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
    """Pauses the `PausableTimeout` that the caller runs under, if there is one.

    Use it for waits that are not the episode's fault, and also for work that a model can drag out.
    An episode that times out gets no reward, so the model could otherwise escape a zero.
    """
    return timeout.paused() if (timeout := _running.get()) else nullcontext()


@asynccontextmanager
async def holding_slot(slots: asyncio.Semaphore) -> AsyncIterator[None]:
    """Holds a slot of the semaphore. Waiting for it does not count against the caller's timeout."""
    with timeout_paused():
        await slots.acquire()
    try:
        yield
    finally:
        slots.release()


async def finishes_within(work: asyncio.Future[Any], seconds: float) -> bool:
    """Waits for `work` without cancelling it, and returns whether it is done. It counts a second at
    a time, so a long block of the event loop costs only one second."""
    with expected_wait(seconds):
        while seconds > 0 and not work.done():
            await asyncio.wait([work], timeout=min(seconds, 1))
            seconds -= 1
    return work.done()


async def clean_up(work: Awaitable[None], what: str) -> None:
    """Runs `work` to its end or its deadline, however often the caller is cancelled meanwhile. A
    failure is only logged, since it must not change a reward."""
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
