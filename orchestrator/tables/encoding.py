"""Tells a text file's encoding from all of its bytes."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from orchestrator.tables.entries import Remark, UnreadableError
from orchestrator.tables.opening import CHUNK_BYTES, head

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


def as_text(file: BinaryIO) -> tuple[TextIO, Remark | None]:
    """Every line ending reads as a newline. A byte order mark is left in the text."""
    encoding, remark = _unicode_form(head(file, 4096)), None
    if bad := _first_bad_byte(file, encoding):
        line, byte = bad
        if encoding != "UTF-8" or not _is_windows_1252(file):
            raise UnreadableError(
                line,
                f"the byte 0x{byte[0]:02X} is not {encoding}, so the file is damaged or in "
                "another encoding; mend this line, or save the file as UTF-8",
            )
        encoding = "cp1252"
        remark = Remark(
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
