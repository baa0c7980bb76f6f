"""Loads the images of many rows, so that none stays in memory and none is decoded twice."""

import hashlib
import os
import tempfile
import weakref
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO

from orchestrator.heartbeat import beat
from orchestrator.images.files import has_pillow, identify_image, read_image
from orchestrator.records import Image
from orchestrator.store import files

MAX_REMEMBERED = 500_000
"""Validation and then the run read the same rows, so what has been checked is remembered."""


class ImageLoader:
    def __init__(self, is_checked_only: bool) -> None:
        """With `is_checked_only`, no content is kept, and Pillow may be missing."""
        self.images: dict[str, Image] = {}
        """Those that have been loaded, by their hash."""
        self._is_checked_only = is_checked_only

    def load(self, source: bytes | Path) -> Image:
        """Raises `ImageError`."""
        beat()
        if self._is_checked_only and not has_pillow():
            image = identify_image(source)
        else:
            image = read_once(source)
        if isinstance(source, Path):
            self.images.setdefault(image.sha256, image)
            return image
        if image.sha256 not in self.images:
            kept = b"" if self._is_checked_only else self._spool.add(source)
            self.images[image.sha256] = replace(image, source=kept)
        return self.images[image.sha256]

    @cached_property
    def _spool(self) -> "_Spool":
        return _Spool()


def read_once(source: bytes | Path) -> Image:
    """As `read_image`, but what has been decoded before is not decoded again."""
    if isinstance(source, Path):
        return _read_file(source)
    return replace(_read_content(source), source=source)


def _read_file(path: Path) -> Image:
    try:
        status = path.stat()
    except OSError:
        return read_image(path)  # which says why
    return _read_version(path, status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=MAX_REMEMBERED)
def _read_version(path: Path, *version: int) -> Image:
    return read_image(path)


_by_content: dict[bytes, Image] = {}


def _read_content(content: bytes) -> Image:
    """The result has no source."""
    if not (image := _by_content.get(digest := hashlib.sha256(content).digest())):
        if len(_by_content) >= MAX_REMEMBERED:
            _by_content.clear()
        _by_content[digest] = image = replace(read_image(content), source=b"")
    return image


class _Spool:
    """Images end to end in a temporary file, which has no name and so outlives no process."""

    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def add(self, content: bytes) -> "_Spooled":
        start = self.file.tell()
        with files.explaining_write_errors(Path(tempfile.gettempdir())):
            self.file.write(content)
            self.file.flush()
        return _Spooled(self, start, len(content))


@dataclass(frozen=True, slots=True)
class _Spooled:
    spool: _Spool
    start: int
    size: int

    def __bytes__(self) -> bytes:
        return os.pread(self.spool.file.fileno(), self.size, self.start)

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (bytes(self),)
