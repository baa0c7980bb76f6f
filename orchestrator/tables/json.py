"""Rows as JSON: one to a line, spread over lines, in an array, or in a wrapped array."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import TextIO

from orchestrator.tables.columns import fold, list_names
from orchestrator.tables.entries import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    Entry,
    Remark,
    UnreadableError,
)
from orchestrator.tables.json_cursor import Cursor


def read_json(file: TextIO, expected: Collection[str]) -> Iterator[Entry]:
    start = Cursor(file).peek()
    if start == "[":
        return _array(Cursor(file))
    if start == "{" and (key := _wrapped_key(Cursor(file), {*expected, "messages"})) is not None:
        return _wrapped_array(Cursor(file), key)
    if start == "{" and _spans_lines(file):
        return _objects(Cursor(file))
    return _lines(file)


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    file.seek(0)
    lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(lines, start=1):
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            raise UnreadableError(number, TOO_LARGE)
        if text := line.lstrip("\ufeff").strip():  # each of several joined files may have a mark
            yield number, text


def _spans_lines(file: TextIO) -> bool:
    """A first row that is merely cut short has the next row right below it."""
    first, *rest = (text for _, text in islice(_lines(file), 2))
    if first.endswith(("[", "{", ":")):
        return True
    return not first.endswith(("}", "},")) and not any(text.startswith("{") for text in rest)


def _objects(cursor: Cursor) -> Iterator[Entry]:
    while cursor.peek():
        yield cursor.value()


def _array(cursor: Cursor) -> Iterator[Entry]:
    yield from cursor.elements()
    if cursor.peek():
        raise UnreadableError(
            cursor.line, "more follows the array of rows; write one array, or one object per line"
        )


def _wrapped_key(cursor: Cursor, columns: set[str]) -> str | None:
    """The key of the rows, if the file is one object that holds them and is no row itself."""
    keys: list[str] = []
    try:
        for key in cursor.members():
            if fold(key) in columns:
                return None
            if cursor.peek() != "[":
                cursor.value()
                continue
            for index, (_, text) in enumerate(cursor.elements()):
                if index == 0 and text.startswith("{"):
                    keys.append(key)
    except UnreadableError:  # the reading proper comes upon it too, after the rows before it
        return keys[0] if keys else None
    if not keys or cursor.peek():
        return None
    if len(keys) > 1:
        raise UnreadableError(
            None, f"several arrays could be the rows ({list_names(keys)}); give each its own file"
        )
    return keys[0]


def _wrapped_array(cursor: Cursor, wanted: str) -> Iterator[Entry]:
    for key in cursor.members():
        if cursor.peek() != "[":
            cursor.value()
        elif key == wanted:
            yield Remark(cursor.line, f"the rows are those in `{key:.60}`", is_fault=False)
            yield from cursor.elements()
        else:
            for _ in cursor.elements():
                pass
