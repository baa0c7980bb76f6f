"""Remembers what was found in data, since the configs of a folder tend to share it."""

import hashlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

MAX_WEIGHT = 2_000_000
"""In rows, of which a result keeps a few integers each, and two for each sentence."""
ENTRY_WEIGHT = 500
SMALL_FILE_BYTES = 128_000

Cached = TypeVar("Cached")


class Cache:
    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._weight = 0

    def get(
        self,
        key: Hashable,
        compute: Callable[[], Cached],
        rows: Callable[[Cached], int] = lambda _: 0,
    ) -> Cached:
        if key in self._results:
            known: Cached = self._results[key]
            return known
        result = compute()
        weight = ENTRY_WEIGHT + rows(result)
        if weight <= MAX_WEIGHT:
            if self._weight + weight > MAX_WEIGHT:
                self._results, self._weight = {}, 0
            self._results[key] = result
            self._weight += weight
        return result


def file_identity(path: Path) -> Hashable:
    """A small file is known by its content, so that its copies are read only once."""
    status = path.stat()
    if status.st_size > SMALL_FILE_BYTES:
        return str(path), status.st_size, status.st_mtime_ns
    return tuple(path.suffixes), hashlib.blake2b(path.read_bytes()).digest()
