"""Streams rows from JSON: one per line, spread over lines, in an array, or in a wrapped array."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import TextIO

from orchestrator.data.rows import (
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    FileMessage,
    RawRow,
    UnreadableFileError,
    list_names,
    normalize_column,
    not_json,
)

CHUNK_CHARACTERS = 1 << 16
# This near the buffer's end, a number, a word or an escape may have been cut in two.
MARGIN = 16
SPACE = re.compile(r"[\s\ufeff]*")
DECODER = json.JSONDecoder(parse_int=str, parse_float=str)


class JsonCursor:
    def __init__(self, file: TextIO) -> None:
        file.seek(0)
        self.line = 1
        self._file, self._buffer, self._at = file, "", 0

    def peek(self) -> str:
        """The next character that is not white space. Empty at the end."""
        while True:
            space = SPACE.match(self._buffer, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> tuple[int, str]:
        """Steps over one value. Returns its first line and its text."""
        self.peek()
        line, end = self.line, self._end_of_value()
        text = self._buffer[self._at : end]
        if len(text) > MAX_ROW_CHARACTERS:
            raise UnreadableFileError(line, TOO_LARGE)
        self._advance(end)
        return line, text

    def elements(self) -> Iterator[tuple[int, str]]:
        for _ in self._items("[", "]"):
            yield self.value()

    def members(self) -> Iterator[str]:
        """Yields each key of an object. The caller must step over its value."""
        for _ in self._items("{", "}"):
            if self.peek() != '"':
                raise self._expected("a key in double quotes")
            key = json.loads(self.value()[1])
            self._take(":")
            yield key

    def _items(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._take(",", f"`,` or `{closing}`")
        self._take(closing)

    def _take(self, character: str, wanted: str | None = None) -> None:
        if self.peek() != character:
            raise self._expected(wanted or f"`{character}`")
        self._at += 1

    def _expected(self, wanted: str) -> UnreadableFileError:
        found = f"`{self.peek()}`" if self.peek() else "the end of the file"
        return UnreadableFileError(
            self.line, f"not valid JSON (expected {wanted}, found {found}); mend it here"
        )

    def _end_of_value(self) -> int:
        while True:
            try:
                _, end = DECODER.raw_decode(self._buffer, self._at)
                if end < len(self._buffer) - MARGIN or not self._read_more():
                    return end
            except RecursionError:
                raise UnreadableFileError(self.line, TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_cut = error.pos >= len(self._buffer) - MARGIN or "Unterminated" in error.msg
                if not (is_cut and self._read_more()):
                    self._advance(error.pos)
                    raise UnreadableFileError(
                        self.line, f"{not_json(error)}; mend it here"
                    ) from None

    def _read_more(self) -> bool:
        pending = len(self._buffer) - self._at
        if pending > MAX_ROW_CHARACTERS + MARGIN:
            raise UnreadableFileError(self.line, TOO_LARGE)
        if more := self._file.read(max(CHUNK_CHARACTERS, pending)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to


def read_json(file: TextIO, expected: Collection[str]) -> Iterator[RawRow]:
    start = JsonCursor(file).peek()
    if start == "[":
        return _array(JsonCursor(file))
    if (
        start == "{"
        and (key := _wrapped_key(JsonCursor(file), {*expected, "messages"})) is not None
    ):
        return _wrapped_array(JsonCursor(file), key)
    if start == "{" and _spans_lines(file):
        return _objects(JsonCursor(file))
    return _lines(file)


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    file.seek(0)
    lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(lines, start=1):
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            raise UnreadableFileError(number, TOO_LARGE)
        if text := line.lstrip("\ufeff").strip():  # each of several joined files may have a mark
            yield number, text


def _spans_lines(file: TextIO) -> bool:
    """A first row that is merely cut short has the next row right below it."""
    first, *rest = (text for _, text in islice(_lines(file), 2))
    if first.endswith(("[", "{", ":")):
        return True
    return not first.endswith(("}", "},")) and not any(text.startswith("{") for text in rest)


def _objects(cursor: JsonCursor) -> Iterator[RawRow]:
    while cursor.peek():
        yield cursor.value()


def _array(cursor: JsonCursor) -> Iterator[RawRow]:
    yield from cursor.elements()
    if cursor.peek():
        raise UnreadableFileError(
            cursor.line, "more follows the array of rows; write one array, or one object per line"
        )


def _wrapped_key(cursor: JsonCursor, columns: set[str]) -> str | None:
    """The key of the rows, if the file is one object that holds them and is no row itself."""
    keys: list[str] = []
    try:
        for key in cursor.members():
            if normalize_column(key) in columns:
                return None
            if cursor.peek() != "[":
                cursor.value()
                continue
            for index, (_, text) in enumerate(cursor.elements()):
                if index == 0 and text.startswith("{"):
                    keys.append(key)
    except UnreadableFileError:  # the reading proper comes upon it too, after the rows before it
        return keys[0] if keys else None
    if not keys or cursor.peek():
        return None
    if len(keys) > 1:
        raise UnreadableFileError(
            None, f"several arrays could be the rows ({list_names(keys)}); give each its own file"
        )
    return keys[0]


def _wrapped_array(cursor: JsonCursor, wanted: str) -> Iterator[RawRow]:
    for key in cursor.members():
        if cursor.peek() != "[":
            cursor.value()
        elif key == wanted:
            yield FileMessage(cursor.line, f"the rows are those in `{key:.60}`", is_fault=False)
            yield from cursor.elements()
        else:
            for _ in cursor.elements():
                pass
