"""Keeps what was read until its files change, and spreads long reads over several requests."""

import json
import os
import threading
import time
import zlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from orchestrator.store.files import read_lines
from orchestrator.store.results import Line

T = TypeVar("T")
Signature = tuple[int, ...]


def signature(file: "Path | os.DirEntry[str]") -> Signature:
    """Changes whenever the file does. It is empty if there is no such file."""
    try:
        found = file.stat()
    except OSError:
        return ()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


class TimeLimit:
    """The time that a request may spend on what is not cached. After that, its page shows what is
    known, and the browser asks again at once."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self._has_begun = False
        self.was_reached = False

    def allows_more(self) -> bool:
        """The first piece of work is always allowed, so that every request gets further."""
        self.was_reached = self.was_reached or (self._has_begun and time.monotonic() >= self._end)
        self._has_begun = True
        return not self.was_reached


class Memo(Generic[T]):
    """The latest value for each key. Beyond `most` in total `size`, the least recently used go."""

    def __init__(self, most: float = float("inf"), size: Callable[[T], int] = lambda _: 1) -> None:
        self._most, self._size, self._total = most, size, 0
        self._entries: dict[Hashable, tuple[Hashable, T]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, version: Hashable, compute: Callable[[], T]) -> T:
        entry = self._entries.get(key)
        value = entry[1] if entry and entry[0] == version else compute()
        with self._lock:
            if earlier := self._entries.pop(key, None):
                self._total -= self._size(earlier[1])
            self._entries[key] = version, value
            self._total += self._size(value)
            while self._total > self._most and len(self._entries) > 1:
                self._total -= self._size(self._entries.pop(next(iter(self._entries)))[1])
        return value

    def within(
        self, limit: TimeLimit, key: Hashable, version: Hashable, compute: Callable[[], T]
    ) -> T | None:
        """Like `get`, but None if the value has to be computed and the time is up."""
        if (entry := self._entries.get(key)) and entry[0] == version:
            return entry[1]
        return self.get(key, version, compute) if limit.allows_more() else None

    def latest(self, key: Hashable) -> T | None:
        """The value, even if it is out of date."""
        return entry[1] if (entry := self._entries.get(key)) else None


class _Parsed(NamedTuple):
    size: int = 0
    checksum: int | None = 0
    lines: list[Line] = []


class ParsedLines:
    """Reads JSON Lines files as `read_lines` does, but parses only what was added since the last
    time. A checksum shows whether the earlier lines are still there, as a resume rewrites them."""

    MOST_BYTES = 64 * 2**20

    def __init__(self) -> None:
        self._files = Memo[_Parsed](self.MOST_BYTES, lambda parsed: parsed.size)

    def of(self, path: Path) -> list[Line]:
        return self._files.get(path, signature(path), lambda: self._parse(path)).lines

    def _parse(self, path: Path) -> _Parsed:
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return _Parsed()
        known = self._files.latest(path)
        if not known or zlib.crc32(memoryview(content)[: known.size]) != known.checksum:
            known = _Parsed()
        added = content[known.size : content.rfind(b"\n") + 1]
        try:
            # As one list, the lines parse faster and share their keys.
            lines = json.loads(b"[" + added[:-1].replace(b"\n", b",") + b"]")
        except ValueError:
            lines = []
        if len(lines) != added.count(b"\n"):
            return _Parsed(len(content), None, list(read_lines(path)))  # it names a damaged line
        checksum = zlib.crc32(added, known.checksum or 0)
        return _Parsed(known.size + len(added), checksum, known.lines + lines)
