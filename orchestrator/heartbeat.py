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
LONGEST_GRACE_S = 120.0

_beats = 0
_deadlines: "WeakKeyDictionary[AbstractEventLoop, dict[object, float]]" = WeakKeyDictionary()


def beat() -> None:
    """Reports progress. It is cheap enough for an inner loop, and safe in any thread."""
    global _beats
    _beats += 1


def beat_count() -> int:
    return _beats


@contextmanager
def expected_wait(seconds: float) -> Iterator[None]:
    """Wraps an `await` that has its own deadline. Waiting up to `seconds` counts as progress.

    The beats come from the event loop, because a blocked loop would not enforce that deadline.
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
    """Wraps a library's download or save. Growth of the files in `folders` counts as progress."""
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
    """Counts blocks and not bytes, since a download may begin with a sparse file of full size."""
    blocks = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # renamed meanwhile
                blocks += Path(parent, name).lstat().st_blocks
    return blocks


class StallTimer:
    """Measures the time since the last progress. Each call adds at most two pulses, so the time
    for which the process was suspended hardly counts."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._seconds, self._read_at = 0.0, time.monotonic()

    def advance(self, has_progressed: bool) -> None:
        """Call this at least once every `PULSE_S`."""
        before, self._read_at = self._read_at, time.monotonic()
        elapsed = min(self._read_at - before, 2 * PULSE_S)
        self._seconds = 0 if has_progressed else self._seconds + elapsed

    @property
    def has_stalled(self) -> bool:
        return self._seconds >= self.timeout_s

    @property
    def is_past_grace(self) -> bool:
        """Whether the time allowed for unwinding after the stall has passed as well."""
        return self._seconds >= self.timeout_s + min(self.timeout_s, LONGEST_GRACE_S)
