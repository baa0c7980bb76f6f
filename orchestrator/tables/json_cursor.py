"""Walks a JSON document value by value, so that a large one is never held whole."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from orchestrator.tables.entries import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, UnreadableError
from orchestrator.tables.values import not_json

CHUNK_CHARACTERS = 1 << 16
# This near the buffer's end, a number, a word or an escape may have been cut in two.
MARGIN = 16
SPACE = re.compile(r"[\s\ufeff]*")
DECODER = json.JSONDecoder(parse_int=str, parse_float=str)


class Cursor:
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
            raise UnreadableError(line, TOO_LARGE)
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

    def _expected(self, wanted: str) -> UnreadableError:
        found = f"`{self.peek()}`" if self.peek() else "the end of the file"
        return UnreadableError(
            self.line, f"not valid JSON (expected {wanted}, found {found}); mend it here"
        )

    def _end_of_value(self) -> int:
        while True:
            try:
                _, end = DECODER.raw_decode(self._buffer, self._at)
                if end < len(self._buffer) - MARGIN or not self._read_more():
                    return end
            except RecursionError:
                raise UnreadableError(self.line, TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_cut = error.pos >= len(self._buffer) - MARGIN or "Unterminated" in error.msg
                if not (is_cut and self._read_more()):
                    self._advance(error.pos)
                    raise UnreadableError(self.line, f"{not_json(error)}; mend it here") from None

    def _read_more(self) -> bool:
        pending = len(self._buffer) - self._at
        if pending > MAX_ROW_CHARACTERS + MARGIN:
            raise UnreadableError(self.line, TOO_LARGE)
        if more := self._file.read(max(CHUNK_CHARACTERS, pending)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to
