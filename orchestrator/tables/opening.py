"""Opens a data file as bytes that can be read more than once, unpacking gzip."""

import gzip
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from orchestrator.tables.entries import UnreadableError

GZIP = b"\x1f\x8b"
MAX_EXPANSION = 250
ALWAYS_UNPACKED_BYTES = 64_000_000
CHUNK_BYTES = 1 << 20
OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook (.xlsx) or another zip file; save the rows as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel workbook (.xls); save the rows as CSV UTF-8",
    b"\x28\xb5\x2f\xfd": "packed with zstd; unpack it, or use gzip",
    b"\xfd7zXZ": "packed with xz; unpack it, or use gzip",
    b"BZh9": "packed with bzip2; unpack it, or use gzip",
    GZIP: "packed with gzip twice; unpack it once",
    b"ARROW1": "an Arrow file; save the rows as Parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    try:
        with ExitStack() as stack:
            if path.is_char_device() or path.is_block_device():
                raise UnreadableError(None, "this is a device; name a file")
            file: BinaryIO = stack.enter_context(path.open("rb"))
            if not file.seekable():  # a pipe
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
            if head(file, 2) == GZIP:
                file = cast(BinaryIO, stack.enter_context(_unpacked(file)))
            _refuse_other_formats(head(file, 32))
            yield file
    except OSError as error:
        reason = error.strerror or error
        raise UnreadableError(None, f"{reason}; name a file that can be read") from None


def head(file: BinaryIO, size: int) -> bytes:
    file.seek(0)
    start = file.read(size)
    file.seek(0)
    return start


def _unpacked(file: BinaryIO) -> gzip.GzipFile:
    """Reads through once, so that damage or a bomb is found before any row is kept."""
    limit = max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * file.seek(0, 2))
    file.seek(0)
    unpacked = gzip.GzipFile(fileobj=file, mode="rb")
    try:
        while unpacked.read(CHUNK_BYTES):
            if unpacked.tell() > limit:
                raise UnreadableError(
                    None,
                    f"the gzip file unpacks to more than {MAX_EXPANSION} times its size; "
                    "if that is right, unpack it yourself",
                )
    except EOFError:
        raise UnreadableError(None, "the gzip file is cut short; copy or pack it again") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise UnreadableError(
            None, f"the gzip file is damaged ({error}); copy or pack it again"
        ) from None
    return unpacked


def _refuse_other_formats(start: bytes) -> None:
    for signature, description in OTHER_FORMATS.items():
        if start.startswith(signature):
            raise UnreadableError(None, f"this is {description}")
