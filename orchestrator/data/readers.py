"""Reads rows from a file, a hub data set or the user's Python, whatever its format."""

import codecs
import gzip
import hashlib
import io
import json
import logging
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, cast

from orchestrator.config.section import HubData, ListedRows, is_python_source
from orchestrator.data.arrow import PARQUET_SIGNATURE, read_hub, read_parquet
from orchestrator.data.json import read_json
from orchestrator.data.rows import (
    FileMessage,
    MalformedRowError,
    RawRow,
    Row,
    UnreadableFileError,
    normalize_column,
    parse_row,
)
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.images.class_folders import class_images

log = logging.getLogger(__name__)

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
DATA_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".gz")
JSON_START = re.compile(r'[\s\ufeff]*(\[\s*)?\{\s*"')
CHUNK_BYTES = 1 << 20

RowFormat = Literal["json", "csv", "arrow", "python", "listed"]
RowSource = str | Path | HubData | ListedRows


class ParsedRow(NamedTuple):
    number: int
    """The line that the row starts on or, in a format without lines, its position from 1."""
    text: str
    """The row as JSON, from which `parse_row` gives it again."""
    row: Row


class RowReader:
    """Streams the rows of one source.

    `expected` lists the columns that the caller will look for. They are used to tell a header
    from a title, and a row from an object that wraps the rows."""

    def __init__(self, source: RowSource, expected: Iterable[str] = ()) -> None:
        self.source = source
        self.format: RowFormat | None = None
        """Set once reading has begun."""
        self._expected = {
            normalize_column(name) for column in expected for name in (column, column.split(".")[0])
        }

    @property
    def has_lines(self) -> bool:
        """Whether rows are numbered by their line in a text file."""
        return self.format not in ("arrow", "python", "listed")

    @cached_property
    def is_class_folder(self) -> bool:
        return isinstance(self.source, HubData) and self.source.has_class_folders

    @cached_property
    def name(self) -> str:
        """Names the source in a message. A folder of classes has no splits that its user knows."""
        return str(cast(HubData, self.source).hub if self.is_class_folder else self.source)

    def origin(self, number: int | None) -> str:
        """Names a row, or the whole source, in a message."""
        if number is None:
            return self.name
        if isinstance(self.source, ListedRows):
            return self.source.origins[number - 1]
        return f"{self.name}{':' if self.has_lines else ', row '}{number}"

    def parse(self, text: str, source: int) -> Row:
        """Gives a row again from its text and, if it was mapped, its `MappedRow.source`."""
        return parse_row(text)

    def __iter__(self) -> Iterator[ParsedRow]:
        """Yields the rows, logs the notes, and raises `InputError` at the first error."""
        for item in self.scan():
            if isinstance(item, ParsedRow):
                yield item
            elif item.is_error:
                raise InputError(f"{self.origin(item.number)}: {item.message}")
            else:
                log.warning("%s: %s", self.origin(item.number), item.message)

    def scan(self) -> Iterator[ParsedRow | FileMessage]:
        """Yields rows, notes and errors, and continues after an error where it can.

        Raises `InputError` only if the format needs a library that is not installed."""
        is_empty = True
        try:
            for raw in self._read():
                beat()
                item = raw if isinstance(raw, FileMessage) else _parse(*raw)
                is_empty = is_empty and isinstance(item, FileMessage) and not item.is_error
                yield item
        except UnreadableFileError as error:
            yield FileMessage(error.number, str(error))
        else:
            if is_empty and self.format == "python":
                yield FileMessage(None, "it gives no rows")
            elif is_empty and self.format != "listed":  # whoever listed them knows why
                yield FileMessage(None, "the file has no rows; add some, or export it again")

    def _read(self) -> Iterator[RawRow]:
        if isinstance(self.source, HubData):
            self.format = "arrow"
            read = _read_class_folders if self.is_class_folder else read_hub
            yield from read(self.source)
            return
        if isinstance(self.source, ListedRows):
            self.format = "listed"
            yield from enumerate(self.source.texts, start=1)
            return
        if is_python_source(self.source):
            from orchestrator.data.python import read_python

            self.format = "python"
            yield from read_python(str(self.source))
            return
        path = Path(self.source)
        with _open_bytes(path) as file:
            if _first_bytes(file, 4) == PARQUET_SIGNATURE:
                self.format = "arrow"
                yield from read_parquet(file)
            else:
                yield from self._read_text(file, Path(path.name.lower().removesuffix(".gz")).suffix)

    def _read_text(self, file: BinaryIO, suffix: str) -> Iterator[RawRow]:
        encoding = _detect_encoding(file)
        if encoding == "cp1252" and _find(file, "latin-1", NOT_WESTERN):
            encoding = "utf-8"  # which reports the first bad byte
        file.seek(0)
        with io.TextIOWrapper(file, encoding) as text:
            if encoding == "cp1252" and (found := _find(file, encoding, r"[^\0-\x7f]")):
                message = (
                    f"not UTF-8, so read as Windows-1252, which gives `{found[1]}` here; "
                    "if that is wrong, save the file as UTF-8"
                )
                yield FileMessage(found[0], message, is_error=False)
            try:
                text.seek(0)
                is_json = suffix in JSON_SUFFIXES or JSON_START.match(text.read(1024))
                self.format = "json" if is_json else "csv"
                text.seek(0)
                if is_json:
                    yield from read_json(text, self._expected)
                else:
                    from orchestrator.data.csv import read_csv

                    yield from read_csv(text, self._expected, "\t" if suffix == ".tsv" else ",")
            except UnicodeDecodeError as error:
                found = _find(file, encoding, UNDECODABLE)
                raise UnreadableFileError(
                    found[0] if found else None,
                    f"the byte 0x{error.object[error.start]:02X} is not {ENCODINGS[encoding]}, so "
                    "the file is damaged or in another encoding; fix this line, or save the file "
                    "as UTF-8",
                ) from None


def _read_class_folders(source: HubData) -> Iterator[RawRow]:
    """`label` is the subfolder's name, where `datasets` has its number, since a reply is text."""
    if source.subset or source.split != "train":
        raise UnreadableFileError(None, "a folder of classes has only the whole of `train`")
    for number, file in enumerate(class_images(Path(source.hub)), start=1):
        row = {"image": file.as_posix(), "label": file.parts[0]}
        yield number, json.dumps(row, ensure_ascii=False)


def _parse(number: int, text: str) -> ParsedRow | FileMessage:
    try:
        return ParsedRow(number, text, parse_row(text))
    except MalformedRowError as error:
        return FileMessage(number, str(error))


def rows_hash(source: HubData) -> str:
    """A checksum of a hub data set, which has no file to take one of."""
    digest = hashlib.sha256()
    for parsed in RowReader(source):
        digest.update(parsed.text.encode(errors="surrogatepass"))
    return digest.hexdigest()


# Opening a file

GZIP = b"\x1f\x8b"
MAX_EXPANSION = 250
ALWAYS_UNPACKED_BYTES = 64_000_000
UNSUPPORTED_FORMATS = {
    b"PK\x03\x04": "an Excel workbook (.xlsx) or another zip file; save the rows as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel workbook (.xls); save the rows as CSV UTF-8",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; decompress it, or use gzip",
    b"\xfd7zXZ": "compressed with xz; decompress it, or use gzip",
    b"BZh9": "compressed with bzip2; decompress it, or use gzip",
    GZIP: "compressed with gzip twice; decompress it once",
    b"ARROW1": "an Arrow file; save the rows as Parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}


@contextmanager
def _open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Opens a file so that it can be read more than once, decompressing gzip."""
    try:
        with ExitStack() as stack:
            if path.is_char_device() or path.is_block_device():
                raise UnreadableFileError(None, "this is a device; name a file")
            file: BinaryIO = stack.enter_context(path.open("rb"))
            if not file.seekable():  # a pipe
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
            if _first_bytes(file, 2) == GZIP:
                file = cast(BinaryIO, stack.enter_context(_open_gzip(file)))
            start = _first_bytes(file, 32)
            for signature, description in UNSUPPORTED_FORMATS.items():
                if start.startswith(signature):
                    raise UnreadableFileError(None, f"this is {description}")
            yield file
    except OSError as error:
        reason = error.strerror or error
        raise UnreadableFileError(None, f"{reason}; name a file that can be read") from None


def _open_gzip(file: BinaryIO) -> gzip.GzipFile:
    """Reads the file through once, to find damage or a gzip bomb before any row is kept."""
    limit = max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * file.seek(0, io.SEEK_END))
    file.seek(0)
    unpacked = gzip.GzipFile(fileobj=file, mode="rb")
    try:
        while unpacked.read(CHUNK_BYTES):
            if unpacked.tell() > limit:
                raise UnreadableFileError(
                    None,
                    f"the gzip file expands to more than {MAX_EXPANSION} times its size; "
                    "if that is right, decompress it yourself",
                )
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        state = "cut short" if isinstance(error, EOFError) else f"damaged ({error})"
        message = f"the gzip file is {state}; copy or compress it again"
        raise UnreadableFileError(None, message) from None
    return unpacked


def _first_bytes(file: BinaryIO, size: int) -> bytes:
    file.seek(0)
    start = file.read(size)
    file.seek(0)
    return start


# Text encodings

ENCODINGS = {
    "utf-8": "UTF-8",
    "utf-16": "UTF-16",
    "utf-16-le": "UTF-16",
    "utf-16-be": "UTF-16",
    "utf-32": "UTF-32",
    "cp1252": "Windows-1252",
}
"""The encodings that are read, with their names in messages."""
SAMPLE_BYTES = 1 << 16
NOT_WESTERN = (
    r"[\x81\x8d\x8f\x90\x9d\xff]|[\xc0-\xff]{4}|(?:[\x82\x83].){3}"
    # UTF-8, except where it could be an accented letter before a quote, a dash or a space.
    r"|(?![\xc4\xc7-\xe1\xe3-\xef][\x85\x91-\x94\x96\x97\xa0\xab\xbb]+(?![\x80-\xbf]))"
    r"(?:[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2})"
)
"""Almost any bytes decode as Windows-1252. These would be gibberish, so their file is refused."""
UNDECODABLE = "\udc80"
"""Marks a bad byte. Decoding never yields a lone surrogate otherwise."""
codecs.register_error("rlrun-mark", lambda error: (UNDECODABLE, cast(Any, error).end))


def _detect_encoding(file: BinaryIO) -> str:
    """Judges the first part that is not plain ASCII, which may be megabytes into the file."""
    file.seek(0)
    chunks = iter(lambda: file.read(SAMPLE_BYTES), b"")
    sample = next((chunk for chunk in chunks if not chunk.isascii() or 0 in chunk), b"")
    if not sample:
        return "utf-8"
    import chardet  # slow to import, and plain ASCII does not need it

    sample += next(chunks, b"")  # the first such character may span two chunks
    found = chardet.detect(sample, include_encodings=ENCODINGS, compat_names=False)
    return found["encoding"] or "utf-8"


def _find(file: BinaryIO, encoding: str, pattern: str) -> tuple[int, str] | None:
    """The line and the text of the first character that matches, for a message."""
    file.seek(0)
    text, line = io.TextIOWrapper(file, encoding, "rlrun-mark"), 1
    try:
        while chunk := text.read(CHUNK_BYTES):
            if found := re.search(pattern, chunk):
                return line + chunk.count("\n", 0, found.start()), found[0]
            line += chunk.count("\n")
        return None
    finally:
        text.detach()
