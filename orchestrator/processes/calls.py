"""Calls a user's function, plain or async, without holding up the event loop."""

import asyncio
import inspect
import sysconfig
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

Call = tuple[Callable[[], object], Future[object]]


class AbortedCallError(Exception):
    """The function raised what would have ended more than itself."""


class Caller:
    """Plain functions all run on one thread, since some objects work only where they were made.
    It is a daemon, so a call that never returns can't keep the process alive."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Call | None] | None = None
        self._last: Future[object] | None = None

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """An exception gets a note of where it was raised."""
        call = partial(function, *arguments, **keywords)
        try:
            result = call() if inspect.iscoroutinefunction(call) else await self._in_thread(call)
            return await result if inspect.isawaitable(result) else result
        except SystemExit as stop:
            raise AbortedCallError(f"called exit({stop.code!r})") from None
        except asyncio.CancelledError:
            if (current := asyncio.current_task()) and current.cancelling():
                raise
            raise AbortedCallError("raised CancelledError") from None
        except Exception as error:
            if place := _where_raised(error):
                error.add_note(place)
            raise

    async def move_on(self, patience_s: float) -> None:
        """If a call that was given up on runs for that much longer, later ones get a new thread."""
        if self._last and not self._last.done():
            ending = asyncio.wrap_future(self._last)
            await asyncio.wait([ending], timeout=patience_s)
            if ending.cancel():
                self.close()
            else:
                ending.exception()  # or asyncio would log it

    def close(self) -> None:
        calls, self._calls = self._calls, None
        if calls:
            calls.put(None)

    async def _in_thread(self, call: Callable[[], object]) -> object:
        if self._calls is None:
            self._calls = SimpleQueue()
            threading.Thread(target=_serve, args=[self._calls], daemon=True).start()
        outcome: Future[object] = Future()
        outcome.set_running_or_notify_cancel()
        self._calls.put((call, outcome))
        self._last = outcome
        return await asyncio.wrap_future(outcome)


def _where_raised(error: Exception) -> str | None:
    """The user's last line, where there is one, says more than a line of a library."""
    frames = traceback.extract_tb(error.__traceback__)
    if frames[-1].filename == __file__:
        return None
    paths = sysconfig.get_paths()
    libraries = ("<", str(Path(__file__).parents[1]), paths["stdlib"], paths["purelib"])
    frame = ([each for each in frames if not each.filename.startswith(libraries)] or frames)[-1]
    return f"{frame.filename}:{frame.lineno}"


def _serve(calls: SimpleQueue[Call | None]) -> None:
    for call, outcome in iter(calls.get, None):
        try:
            outcome.set_result(call())
        except StopIteration:  # asyncio can't carry this one
            outcome.set_exception(RuntimeError("raised StopIteration"))
        except BaseException as error:
            outcome.set_exception(error)
