"""Turns Ctrl-C, SIGTERM and SIGHUP into an `Interrupted` exception, raised at a safe moment."""

import signal
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

if TYPE_CHECKING:
    import asyncio


Result = TypeVar("Result")
StopRequest = Literal["first", "second"]

ECHO_S = 0.05


class Interrupted(KeyboardInterrupt):
    """A `KeyboardInterrupt`, because that is what libraries let through."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_code = 128 + number


class SignalCounter:
    """Tells a second request to stop from an echo of the first: `timeout` signals both a command
    and its group, and a closed terminal is nobody's impatience."""

    def __init__(self) -> None:
        self._first: tuple[int, float] | None = None

    def count(self, number: int) -> StopRequest | None:
        if self._first is None:
            self._first = number, time.monotonic()
            return "first"
        is_echo = number == self._first[0] and time.monotonic() - self._first[1] < ECHO_S
        return "second" if number in (signal.SIGINT, signal.SIGTERM) and not is_echo else None


@dataclass
class _State:
    tally: SignalCounter = field(default_factory=SignalCounter)
    reason: BaseException | None = None
    main_task: "asyncio.Task[Any] | None" = None
    deferrals: int = 0
    is_deferred: bool = False
    listener: Callable[[StopRequest, int], None] | None = None


_state = _State()


@contextmanager
def interruptible() -> Iterator[None]:
    global _state
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, _on_signal) for number in numbers}
    try:
        yield
    finally:
        _state = _State()
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A first signal or a stall waits until the outermost of these blocks is done. One that is
    already being handled is not raised again, so clean-up can use this too."""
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
    """It is called inside the signal handler, before that acts."""
    before, _state.listener = _state.listener, listener
    try:
        yield
    finally:
        _state.listener = before


def run_async(work: Coroutine[Any, Any, Result]) -> Result:
    """`asyncio.run`, where a signal or `fail` cancels the work and then raises its reason."""
    import asyncio  # slow to import, and `validate` has no use for it

    from orchestrator.runtime.threads import AbandonedAtExit

    async def main() -> Result:
        asyncio.get_running_loop().set_default_executor(AbandonedAtExit())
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
    """From a signal handler: like a first signal, but it also breaks into a blocked task."""
    if not _accept(error):
        return
    if (main := _state.main_task) is None:
        raise error
    import asyncio

    loop = main.get_loop()
    if asyncio.current_task(loop) is None:
        loop.call_soon_threadsafe(_cancel, main)
        return
    # All at once, or the next in line would block the loop before the cancellation reached it.
    for task in asyncio.all_tasks(loop):
        if task is not main or task is not asyncio.current_task(loop):
            task.cancel()
    raise asyncio.CancelledError  # which no `except Exception` takes for a grader's failure


def _on_signal(number: int, frame: FrameType | None) -> None:
    if (turn := _state.tally.count(number)) is None:
        return
    if _state.listener:
        _state.listener(turn, number)
    stop, task = Interrupted(number), _state.main_task
    if turn == "second":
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
    """Whether to act on it now. A run that is already stopping keeps its first reason."""
    if _state.reason:
        return False
    _state.reason, _state.is_deferred = reason, _state.deferrals > 0
    return not _state.is_deferred


def _cancel(task: "asyncio.Task[Any]") -> None:
    if _state.deferrals:  # a block began since the signal came
        _state.is_deferred = True
    else:
        task.cancel()
