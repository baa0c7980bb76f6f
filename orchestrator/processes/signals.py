"""Ctrl-C, SIGTERM and SIGHUP end a command with `Interrupted`, at a moment that suits it."""

import signal
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import asyncio

Result = TypeVar("Result")


class Interrupted(KeyboardInterrupt):
    """A `KeyboardInterrupt`, because that is what libraries let through."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_code = 128 + number


@dataclass
class _State:
    received: Interrupted | None = None
    main_task: "asyncio.Task[Any] | None" = None
    is_deferring: bool = False


_state = _State()


@contextmanager
def interruptible() -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, _on_signal) for number in numbers}
    try:
        yield
    finally:
        _state.received = None
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A first signal waits until this block is done. A second does not."""
    _state.is_deferring = True
    try:
        yield
    finally:
        _state.is_deferring = False
    if _state.received:
        raise _state.received


def run_async(work: Coroutine[Any, Any, Result]) -> Result:
    """`asyncio.run`, where a signal cancels the work and then raises `Interrupted`."""
    import asyncio  # slow to import, and `validate` has no use for it

    async def main() -> Result:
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
        if _state.received:
            raise _state.received


def _on_signal(number: int, frame: FrameType | None) -> None:
    is_first, task = _state.received is None, _state.main_task
    _state.received = Interrupted(number)
    if is_first and _state.is_deferring:
        return
    # Raising inside another task would hit some episode or grader, which might swallow it.
    if is_first and task:
        import asyncio

        if asyncio.current_task(task.get_loop()) is not task:
            task.get_loop().call_soon_threadsafe(task.cancel)
            return
    raise _state.received
