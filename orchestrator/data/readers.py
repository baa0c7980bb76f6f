"""Reads rows from a file or a hub data set, whatever its format."""

import codecs
import gzip
import hashlib
import io
import logging
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, TextIO, cast

from orchestrator.config.section import HubData
from orchestrator.data import parquet
from orchestrator.data.csv import read_csv
from orchestrator.data.hub import read_hub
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
                raise UnreadableFileError(None, "this is a device; name a file")
            file: BinaryIO = stack.enter_context(path.open("rb"))
            if not file.seekable():  # a pipe
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
            if first_bytes(file, 2) == GZIP:
                file = cast(BinaryIO, stack.enter_context(_unpacked(file)))
            _reject_other_formats(first_bytes(file, 32))
            yield file
    except OSError as error:
        reason = error.strerror or error
        raise UnreadableFileError(None, f"{reason}; name a file that can be read") from None


def first_bytes(file: BinaryIO, size: int) -> bytes:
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
                raise UnreadableFileError(
                    None,
                    f"the gzip file unpacks to more than {MAX_EXPANSION} times its size; "
                    "if that is right, unpack it yourself",
                )
    except EOFError:
        raise UnreadableFileError(
            None, "the gzip file is cut short; copy or pack it again"
        ) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise UnreadableFileError(
            None, f"the gzip file is damaged ({error}); copy or pack it again"
        ) from None
    return unpacked


def _reject_other_formats(start: bytes) -> None:
    for signature, description in OTHER_FORMATS.items():
        if start.startswith(signature):
            raise UnreadableFileError(None, f"this is {description}")


MARKS = {  # UTF-32 first, as its mark begins with that of UTF-16
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
}
# Bytes that Windows-1252 lacks or hardly uses, and whole words outside ASCII, as in Cyrillic.
NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d\xff]|[\xc0-\xff]{4}|(?:[\x82\x83].){3}")
NOT_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text that is UTF-8 by chance, as an accented letter before a quote or a no-break space.
LETTER_THEN_PUNCTUATION = re.compile(
    rb"[\xc4\xc7-\xdf\xe0\xe1\xe3-\xef][\x85\x91-\x94\x96\x97\xa0\xab\xbb]+"
)


def decode_file(file: BinaryIO) -> tuple[TextIO, FileMessage | None]:
    """Every line ending reads as a newline. A byte order mark is left in the text."""
    encoding, remark = _unicode_form(first_bytes(file, 4096)), None
    if bad := _first_bad_byte(file, encoding):
        line, byte = bad
        if encoding != "UTF-8" or not _is_windows_1252(file):
            raise UnreadableFileError(
                line,
                f"the byte 0x{byte[0]:02X} is not {encoding}, so the file is damaged or in "
                "another encoding; mend this line, or save the file as UTF-8",
            )
        encoding = "cp1252"
        remark = FileMessage(
            line,
            f"not UTF-8, so read as Windows-1252, which gives `{byte.decode(encoding)}` here; "
            "if that is wrong, save the file as UTF-8",
            is_fault=False,
        )
    file.seek(0)
    return io.TextIOWrapper(file, encoding), remark


def _unicode_form(start: bytes) -> str:
    for mark, encoding in MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero beside every ASCII character.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) // 8:
        return "UTF-16-BE" if even > odd else "UTF-16-LE"
    return "UTF-8"


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def _first_bad_byte(file: BinaryIO, encoding: str) -> tuple[int, bytes] | None:
    """With its line."""
    characters = 0
    try:
        for text in codecs.iterdecode(_chunks(file), encoding):
            characters += len(text)
    except UnicodeDecodeError as error:
        characters += len(error.object[: error.start].decode(encoding))
        return _line_at(file, encoding, characters), error.object[error.start : error.start + 1]
    return None


def _line_at(file: BinaryIO, encoding: str, characters: int) -> int:
    newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    for text in codecs.iterdecode(_chunks(file), encoding, "replace"):
        line += newlines.decode(text[:characters], final=len(text) >= characters).count("\n")
        characters -= len(text)
        if characters <= 0:
            break
    return line


def _is_windows_1252(file: BinaryIO) -> bool:
    """Not if any character is proper UTF-8: then the file is that, with damage."""
    if any(map(NOT_WESTERN.search, _chunks(file))):
        return False
    as_utf8 = codecs.iterdecode(_chunks(file), "utf-8", "surrogateescape")
    characters = (match[0] for text in as_utf8 for match in NOT_ASCII.finditer(text))
    return all(LETTER_THEN_PUNCTUATION.fullmatch(each.encode()) for each in characters)


log = logging.getLogger(__name__)

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
DATA_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".gz")
JSON_START = re.compile(r'[\s\ufeff]*(\[\s*)?\{\s*"')


class ParsedRow(NamedTuple):
    number: int
    text: str
    """JSON, from which `parse_row` gives the row again."""
    row: Row


class RowReader:
    """`expected` are the columns that the caller will look for. They tell a header from a title,
    and a row from an object that wraps rows."""

    def __init__(self, source: str | Path | HubData, expected: Iterable[str] = ()) -> None:
        self.source = source
        self.format: Literal["json", "csv", "arrow"] | None = None
        """Known once reading has begun."""
        self._expected = {
            normalize_column(n) for column in expected for n in (column, column.split(".")[0])
        }

    def origin(self, number: int | None) -> str:
        if number is None:
            return str(self.source)
        return f"{self.source}{', row ' if self.format == 'arrow' else ':'}{number}"

    def __iter__(self) -> Iterator[ParsedRow]:
        """Raises `InputError` at the first fault."""
        for item in self.scan():
            if isinstance(item, ParsedRow):
                yield item
            elif item.is_fault:
                raise InputError(f"{self.origin(item.number)}: {item.message}")
            else:
                log.warning("%s: %s", self.origin(item.number), item.message)

    def scan(self) -> Iterator[ParsedRow | FileMessage]:
        """Goes on after a fault where it can. Raises `InputError` only for a missing library."""
        is_empty = True
        try:
            for entry in self._entries():
                beat()
                item = entry if isinstance(entry, FileMessage) else _parsed(*entry)
                is_empty = is_empty and isinstance(item, FileMessage) and not item.is_fault
                yield item
        except UnreadableFileError as error:
            yield error.remark
        else:
            if is_empty:
                yield FileMessage(None, "the file has no rows; add some, or export it again")

    def _entries(self) -> Iterator[RawRow]:
        if isinstance(self.source, HubData):
            self.format = "arrow"
            yield from read_hub(self.source)
            return
        path = Path(self.source)
        with open_bytes(path) as file:
            yield from self._file_entries(file, Path(path.name.lower().removesuffix(".gz")).suffix)

    def _file_entries(self, file: BinaryIO, suffix: str) -> Iterator[RawRow]:
        """What a file holds counts for more than what it is named."""
        if first_bytes(file, 4) == parquet.PARQUET_SIGNATURE:
            self.format = "arrow"
            yield from parquet.read_parquet(file)
            return
        text, guess = decode_file(file)
        with text:
            if guess:
                yield guess
            is_json = suffix in JSON_SUFFIXES or JSON_START.match(text.read(1024))
            self.format = "json" if is_json else "csv"
            text.seek(0)
            if is_json:
                yield from read_json(text, self._expected)
            else:
                yield from read_csv(text, self._expected, "\t" if suffix == ".tsv" else ",")


def _parsed(number: int, text: str) -> ParsedRow | FileMessage:
    try:
        return ParsedRow(number, text, parse_row(text))
    except MalformedRowError as error:
        return FileMessage(number, str(error))


def rows_hash(source: HubData) -> str:
    digest = hashlib.sha256()
    for record in RowReader(source):
        digest.update(record.text.encode(errors="surrogatepass"))
    return digest.hexdigest()
