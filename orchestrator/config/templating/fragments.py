"""A template's output, with what the author wrote kept apart from the values put into it."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from jinja2 import Undefined

from orchestrator.config.files import MAX_CHARACTERS
from orchestrator.config.templating.limits import TOO_LONG, spend
from orchestrator.config.templating.values import as_text
from orchestrator.errors import InputError

WORD = re.compile(r"[\w.+-]*")
SURROGATE = re.compile("[\ud800-\udfff]")


class Origin(NamedTuple):
    file: str
    line: int


class PlacedError(InputError):
    """A fault in the output, which no traceback would place."""

    def __init__(self, origin: Origin, message: str) -> None:
        super().__init__(message)
        self.origin = origin


class Piece(NamedTuple):
    file: str
    line: int
    text: str
    value: Any = None
    """None where the author wrote the text."""


class Fragment(str):
    """What a macro or a block gives. To Jinja it is text; a filter makes it plain text, which
    is then a value like any other."""

    pieces: list[Piece]
    size: int

    def __new__(cls, pieces: list[Piece]) -> Self:
        spend(len(pieces))
        size = sum(
            p.value.size if isinstance(p.value, Fragment) else len(p.text) or 1 for p in pieces
        )
        if size > MAX_CHARACTERS:
            raise InputError(TOO_LONG)
        fragment = super().__new__(cls, "".join(piece.text for piece in pieces))
        fragment.pieces, fragment.size = pieces, size
        return fragment

    def __str__(self) -> str:
        return self  # Jinja calls `str` on all that it prints

    @property
    def is_word(self) -> bool:
        """Whether it could be part of a bare key or a number."""
        return all(
            WORD.fullmatch(p.text) if p.value is None else not isinstance(p.value, Fragment)
            for p in self.pieces
        )

    def trimmed(self) -> "Fragment":
        """Without the space that the author wrote around it."""
        pieces = self.pieces
        kept = [n for n, p in enumerate(pieces) if p.value is not None or p.text.strip()]
        pieces = pieces[kept[0] : kept[-1] + 1] if kept else []
        if pieces and (first := pieces[0]).value is None:
            text = first.text.lstrip()
            line = first.line + first.text.count("\n") - text.count("\n")
            pieces[0] = Piece(first.file, line, text)
        if pieces and (last := pieces[-1]).value is None:
            pieces[-1] = last._replace(text=last.text.rstrip())
        return Fragment(pieces)


def written(text: str, file: str, line: int) -> Fragment:
    return Fragment([Piece(file, line, text)])


def inserted(value: Any, file: str, line: int) -> Fragment:
    if type(value) is Undefined:
        return Fragment([])
    if isinstance(value, Fragment) and value.is_word:
        # With a hole in it, a word that is no number is quoted.
        has_hole = any(piece.value is not None for piece in value.pieces)
        return (
            value if has_hole or not value else Fragment([Piece(file, line, "", ""), *value.pieces])
        )
    if SURROGATE.search(text := as_text(value)):
        raise InputError("this value is not valid Unicode")
    return Fragment([Piece(file, line, text, value)])


def concat(fragments: Iterable[Fragment]) -> Fragment:
    pieces, size = [], 0
    for fragment in fragments:
        pieces += fragment.pieces
        if (size := size + fragment.size) > MAX_CHARACTERS:
            raise PlacedError(Origin(pieces[-1].file, pieces[-1].line), TOO_LONG)
    return Fragment(pieces)
