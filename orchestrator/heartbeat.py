"""Signs of progress. A run that shows none for `compute.stall_timeout_s` has stalled."""

import os
import threading
import time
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


def beat_count() -> int:
    return _beats


@contextmanager
def expected_wait(seconds: float) -> Iterator[None]:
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


LONGEST_GRACE_S = 120.0


class StallTimer:
    """Time without a sign of life, in steps, so that being suspended adds next to nothing."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._seconds, self._read_at = 0.0, time.monotonic()

    def advance(self, is_broken: bool) -> None:
        """To be called at least once a pulse."""
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds = 0 if is_broken else self._seconds + min(self._read_at - before, 2 * PULSE_S)

    @property
    def is_a_stall(self) -> bool:
        return self._seconds >= self.timeout_s

    @property
    def is_past_grace(self) -> bool:
        """Whether the time for unwinding from the stall has gone by as well."""
        return self._seconds >= self.timeout_s + min(self.timeout_s, LONGEST_GRACE_S)
