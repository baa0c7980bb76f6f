"""Signs of progress. A run that gives none for `compute.stall_timeout_s` has stalled."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

PULSE_S = 0.2

_beats = 0
_deadlines: "WeakKeyDictionary[AbstractEventLoop, dict[object, float]]" = WeakKeyDictionary()


def beat() -> None:
    """Cheap enough for an inner loop, in any thread."""
    global _beats
    _beats += 1


def beats() -> int:
    return _beats


@contextmanager
def expected(seconds: float) -> Iterator[None]:
    """For an `await` with a deadline of its own, until which it is no stall.

    The beats come from the event loop, because one that is blocked keeps no deadline.
    """
    import asyncio  # slow to import, and `validate` has no use for it

    loop = asyncio.get_running_loop()
    if loop not in _deadlines:  # one timer for all, since thousands may be waiting
        _deadlines[loop] = {}
        loop.call_later(PULSE_S, _pulse, loop)
    deadlines, wait = _deadlines[loop], object()
    deadlines[wait] = loop.time() + seconds
    try:
        yield
    finally:
        del deadlines[wait]


def _pulse(loop: "AbstractEventLoop") -> None:
    before = loop.time() - PULSE_S
    if any(deadline > before for deadline in _deadlines[loop].values()):
        beat()
    if _deadlines[loop]:
        loop.call_later(PULSE_S, _pulse, loop)
    else:
        del _deadlines[loop]


@contextmanager
def writing_to(*folders: Path) -> Iterator[None]:
    """For a library's download or save, which is no stall while files in these folders grow."""
    done = threading.Event()

    def watch() -> None:
        before = None
        while not done.wait(2 * PULSE_S):
            if (now := sum(map(_blocks_under, folders))) != before:
                before = now
                beat()

    threading.Thread(target=watch, name="writing-to", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _blocks_under(folder: Path) -> int:
    """Not sizes, since a download may begin with an empty file of its full size."""
    blocks = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # renamed meanwhile
                blocks += Path(parent, name).lstat().st_blocks
    return blocks
