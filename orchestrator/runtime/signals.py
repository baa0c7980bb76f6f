"""Turns Ctrl-C, SIGTERM and SIGHUP into an `Interrupted` exception, raised at a safe moment."""

import signal
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from orchestrator.runtime.open_files import raise_open_file_limit

if TYPE_CHECKING:
    import asyncio


Result = TypeVar("Result")
StopRequest = Literal["first", "second"]

STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
DUPLICATE_WINDOW_S = 0.05
STOP_DEADLINE_S = 600.0
"""How long a run that was asked to stop is given to save its checkpoint and exit."""


class Interrupted(KeyboardInterrupt):
    """It is a `KeyboardInterrupt`, because libraries do not catch those."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_code = 128 + number


class SignalCounter:
    """Decides whether a signal is the first request to stop, the second, or neither.

    A quick repeat does not count, since `timeout` signals both a command and its process group.
    SIGHUP is never the second, since closing a terminal does not ask for a faster exit.
    """

    def __init__(self) -> None:
        self._first: tuple[int, float] | None = None

    def count(self, number: int) -> StopRequest | None:
        if self._first is None:
            self._first = number, time.monotonic()
            return "first"
        first, at = self._first
        is_repeat = number == first and time.monotonic() - at < DUPLICATE_WINDOW_S
        return "second" if number in (signal.SIGINT, signal.SIGTERM) and not is_repeat else None


@dataclass
class _State:
    counter: SignalCounter = field(default_factory=SignalCounter)
    reason: BaseException | None = None
    main_task: "asyncio.Task[Any] | None" = None
    deferrals: int = 0
    is_deferred: bool = False
    listener: Callable[[StopRequest, int], None] | None = None


_state = _State()


@contextmanager
def interruptible() -> Iterator[None]:
    """Handles the stop signals inside this block. Under `nohup`, SIGHUP stays ignored."""
    global _state
    numbers = [
        number
        for number in STOP_SIGNALS
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN
    ]
    before = {number: signal.signal(number, _on_signal) for number in numbers}
    try:
        yield
    finally:
        _state = _State()
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defers a first signal or a stall until the outermost of these blocks has ended.

    An interruption that is already unwinding the stack is not raised again, so clean-up code can
    use this too.
    """
    is_cleaning_up = sys.exception() is not None
    _state.deferrals += 1
    try:
        yield
    finally:
        _state.deferrals -= 1
    if _state.reason and not _state.deferrals and (_state.is_deferred or not is_cleaning_up):
        _state.is_deferred = False
        raise _state.reason


@contextmanager
def signal_listener(listener: Callable[[StopRequest, int], None]) -> Iterator[None]:
    """Calls `listener` from the signal handler, before the handler raises or cancels anything."""
    before, _state.listener = _state.listener, listener
    try:
        yield
    finally:
        _state.listener = before


def run_async(work: Coroutine[Any, Any, Result]) -> Result:
    """Like `asyncio.run`. A signal or `abort_with` cancels the work, and its reason is raised."""
    import asyncio  # slow to import, and `validate` has no use for it

    from orchestrator.runtime.concurrency import NonWaitingExecutor

    raise_open_file_limit()

    async def main() -> Result:
        asyncio.get_running_loop().set_default_executor(NonWaitingExecutor())
        _state.main_task = asyncio.current_task()
        try:
            return await work
        except Interrupted:  # asyncio would log it with its traceback
            raise asyncio.CancelledError from None
        finally:
            _state.main_task = None

    try:
        return asyncio.run(main())
    finally:
        if _state.reason:
            raise _state.reason


def is_stopping() -> bool:
    return _state.reason is not None


def main_task() -> "asyncio.Task[Any] | None":
    return _state.main_task


def abort_with(error: Exception) -> None:
    """Stops the run as a first signal does, but raises `error`, and also interrupts a task that is
    blocking the event loop. Call it from a signal handler."""
    if not _accept(error):
        return
    if (main := _state.main_task) is None:
        raise error
    import asyncio

    loop = main.get_loop()
    if asyncio.current_task(loop) is None:
        loop.call_soon_threadsafe(_cancel, main)
        return
    # Cancel them all now, or the next task would block the loop before it was cancelled.
    for task in asyncio.all_tasks(loop):
        if task is not main or task is not asyncio.current_task(loop):
            task.cancel()
    raise asyncio.CancelledError  # `except Exception` cannot mistake this for a grader's error


def _on_signal(number: int, frame: FrameType | None) -> None:
    if (request := _state.counter.count(number)) is None:
        return
    if _state.listener:
        _state.listener(request, number)
    stop, task = Interrupted(number), _state.main_task
    if request == "second":
        _state.reason = stop
    elif not _accept(stop):
        return
    elif task:
        import asyncio

        # Raising inside another task would hit some episode or grader, which might swallow it.
        if asyncio.current_task(task.get_loop()) is not task:
            task.get_loop().call_soon_threadsafe(_cancel, task)
            return
    raise stop


def _accept(reason: BaseException) -> bool:
    """Records the reason, and returns whether to act on it now.

    A run that is already stopping keeps its first reason.
    """
    if _state.reason:
        return False
    _state.reason, _state.is_deferred = reason, _state.deferrals > 0
    return not _state.is_deferred


def _cancel(task: "asyncio.Task[Any]") -> None:
    if _state.deferrals:  # an `uninterrupted` block has begun since the signal came
        _state.is_deferred = True
    else:
        task.cancel()
