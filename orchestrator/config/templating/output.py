"""Turns a template's output into TOML, so that an inserted value can never change its structure.

Rendering keeps the text that the author wrote apart from the values of `{{ ... }}`. The author's
text is then split into TOML tokens, with a hole for each value, so no value decides where a
string, a comment or a line ends. Finally each token is written out with its holes filled.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterable
from datetime import date, time
from itertools import accumulate
from typing import Any, NamedTuple, Self

from jinja2 import Undefined

from orchestrator.config.files import MAX_CHARACTERS
from orchestrator.config.toml_syntax import COMMENT, parse_toml
from orchestrator.errors import InputError

SURROGATE = re.compile("[\ud800-\udfff]")
BARE_WORD = re.compile(r"[\w.+-]*")
# The holes are lone surrogates, which neither a file nor a TOML escape can hold.
VALUE, BLOCK = "\ud800", "\ud801"
HOLE = re.compile(f"[{VALUE}{BLOCK}]")
# A string that is never closed is a token too.
STRING = (
    r'"""(?>(?:[^"\\]++|\\.|"(?!""))*)"{0,5}'
    r"|'''(?>(?:[^']++|'(?!''))*)'{0,5}"
    r'|"(?>(?:[^"\\\n]++|\\.)*)"?'
    r"|'[^'\n]*+'?"
)
WORD = rf"""[^\s\[\]{{}}=,#"'{BLOCK}]++"""
TOKEN = re.compile(rf"(?s){STRING}|{COMMENT}|{WORD}|[ \t]++|.")
LOOKS_LIKE_TOML = re.compile(rf"""["'\[{{{BLOCK}]""")
PLAIN_STRING = re.compile(r'"[^"\\]*+"')
SCALAR = re.compile(r"[\w.:+-]+")
NO_LINES = (
    "{{ ... }} gives one value, never lines of TOML; write those in {% if %}, {% for %} or a "
    "macro, and put no filter but `trim` or `indent` on a macro"
)
TOO_LONG = f"a template may produce at most {MAX_CHARACTERS:,} characters"


class Origin(NamedTuple):
    """A line of a template."""

    file: str
    line: int


class OutputError(InputError):
    """An error in the rendered text. It carries its line, which the traceback does not show."""

    def __init__(self, origin: Origin, message: str) -> None:
        super().__init__(message)
        self.origin = origin


class Piece(NamedTuple):
    """Some of the author's text, or one inserted value."""

    file: str
    line: int
    text: str
    value: Any = None
    """None if the author wrote the text."""


class Fragment(str):
    """The output of a template, a macro or a block.

    Jinja treats it as a string. Most filters return a plain string, which is then inserted as a
    value like any other.
    """

    pieces: list[Piece]

    def __new__(cls, pieces: list[Piece]) -> Self:
        fragment = super().__new__(cls, "".join(piece.text for piece in pieces))
        fragment.pieces = pieces
        return fragment

    def __str__(self) -> str:
        return self  # Jinja calls `str` on everything that it prints

    @property
    def is_word(self) -> bool:
        """Whether it could be part of a bare key or a number."""
        return all(
            BARE_WORD.fullmatch(p.text) if p.value is None else not isinstance(p.value, Fragment)
            for p in self.pieces
        )

    def trimmed(self) -> "Fragment":
        """A copy without the white space that the author wrote around it."""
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


def literal_fragment(text: str, file: str, line: int) -> Fragment:
    """The output of text that the author wrote."""
    return Fragment([Piece(file, line, text)])


def value_fragment(value: Any, file: str, line: int) -> Fragment:
    """The output of `{{ value }}`."""
    if type(value) is Undefined:
        return Fragment([])
    if isinstance(value, Fragment) and value.is_word:
        # A word is quoted only if it has a hole and is not a number, so give it an empty hole.
        has_hole = any(piece.value is not None for piece in value.pieces)
        return (
            value if has_hole or not value else Fragment([Piece(file, line, "", ""), *value.pieces])
        )
    if SURROGATE.search(text := as_text(value)):
        raise InputError("this value is not valid Unicode")
    return Fragment([Piece(file, line, text, value)])


def join_fragments(fragments: Iterable[Fragment]) -> Fragment:
    pieces, size = [], 0
    for fragment in fragments:
        pieces += fragment.pieces
        if (size := size + len(fragment)) > MAX_CHARACTERS:
            raise OutputError(Origin(pieces[-1].file, pieces[-1].line), TOO_LONG)
    return Fragment(pieces)


def as_text(value: Any) -> str:
    """A value as it appears inside a string."""
    if type(value) is Undefined:  # from `a if b` with no `else`; a missing name is a subclass
        return ""
    return value if isinstance(value, str) else as_toml(value)


def as_toml(value: Any) -> str:
    """A value as one line of TOML."""
    match value:
        case str():
            return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
        case bool():
            return str(value).lower()
        case int() | float():
            return repr(value)
        case date() | time():
            return value.isoformat()
        case list() | tuple():
            return f"[{', '.join(map(as_toml, value))}]"
        case dict():
            pairs = (f"{as_toml(as_text(key))} = {as_toml(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
    check_data(value)
    raise InputError("TOML has no empty value; leave the key out with {% if ... %}")


def check_data(value: Any) -> None:
    """Refuses other objects, which print their address, so the output would differ between runs."""
    if isinstance(value, Undefined):
        value._fail_with_undefined_error()
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            check_data(item)
    elif not isinstance(value, str | int | float | date | time | None):
        raise InputError("this is not a value; call a macro or a method with ()")


def fragment_to_toml(output: Fragment, file: str) -> tuple[str, list[Origin]]:
    """Returns the TOML, and for each of its lines the line of the template that produced it."""
    writer = _Writer(Origin(file, 1))
    writer.write(output)
    if len(text := "".join(writer.tokens)) > MAX_CHARACTERS:
        raise InputError(TOO_LONG)
    return text, writer.origins


class _Writer:
    def __init__(self, start: Origin) -> None:
        self.tokens: list[str] = []
        self.origins = [start]
        self._last = "\n"
        """The last token that was not a space."""
        self._brackets: list[str] = []
        """The opening brackets of the lists and inline tables that are not closed yet."""
        self._at_key = True
        self._is_alone = False
        """Whether the line so far is just a value."""

    def write(self, fragment: Fragment) -> None:
        texts = [_skeleton(piece) for piece in fragment.pieces]
        starts = [0, *accumulate(map(len, texts))]
        skeleton = "".join(texts)
        holes = (piece for piece in fragment.pieces if piece.value is not None)
        seen = lines = 0
        for match in TOKEN.finditer(skeleton):
            token, number = match[0], bisect_right(starts, match.start()) - 1
            piece = fragment.pieces[number]
            if starts[number] >= seen:
                seen, lines = starts[number], 0
            lines += skeleton.count("\n", seen, match.start())
            seen = match.start()
            own = [next(holes) for _ in HOLE.findall(token)]
            self._token(token, own, Origin(piece.file, piece.line + lines))

    def _token(self, token: str, holes: list[Piece], origin: Origin) -> None:
        if token[0] == "#":
            return
        if token == BLOCK:
            self._block(holes[0].value, origin)
        elif token[0] in " \t":
            self.tokens.append(token)
        # The spaces keep adjacent quotes from opening a multi-line string.
        elif token[0] in "\"'":
            self._add(f" {_string(token, holes, origin)} ", origin)
        elif holes:
            is_alone = self._last == "\n" and self._at_key
            self._add(f" {(_key if self._at_key else _value)(token, holes)} ", origin)
            self._is_alone = is_alone
        elif token == "\n" and self._is_alone:
            raise OutputError(self.origins[-1], NO_LINES)
        else:
            self._track_position(token)
            self._add(token, origin)

    def _block(self, block: Fragment, origin: Origin) -> None:
        if self._at_key and not self._brackets:
            self.write(block)
            return
        block = block.trimmed()
        if block.is_word:
            self.write(value_fragment(block, *origin))
        elif self._last != "=" or LOOKS_LIKE_TOML.match("".join(map(_skeleton, block.pieces))):
            self.write(block)
        else:
            self._add(f" {as_toml(block)} ", origin)

    def _add(self, token: str, origin: Origin) -> None:
        if self._last == "\n":
            self.origins[-1] = origin
        if token == "\n":
            self.origins.append(origin)
        self.tokens.append(token)
        self._last, self._is_alone = token, False

    def _track_position(self, token: str) -> None:
        """Keeps track of whether a key or a value comes next."""
        if token in ("[", "{") and not self._at_key:  # at a key, it opens a table's header
            self._brackets.append(token)
            self._at_key = token == "{"
        elif token in ("]", "}") and self._brackets:
            self._brackets.pop()
            self._at_key = False
        elif token == "=":
            self._at_key = False
        elif token == ",":
            self._at_key = self._brackets[-1:] == ["{"]
        elif token == "\n" and not self._brackets:
            self._at_key = True


def _skeleton(piece: Piece) -> str:
    """The author's text, or the hole that stands for a value."""
    if piece.value is None:
        return piece.text
    return BLOCK if isinstance(piece.value, Fragment) else VALUE


def _filled(text: str, holes: list[Piece]) -> str:
    rest = iter(holes)
    return HOLE.sub(lambda _: next(rest).text, text)


def _string(token: str, holes: list[Piece], origin: Origin) -> str:
    if not holes and PLAIN_STRING.fullmatch(token):
        return token
    parsed = parse_toml(f"k = {token}\n")
    if parsed.errors or not parsed.document:
        error = parsed.errors[0]
        line = origin.line + (0 if "end of the file" in error.message else error.line - 1)
        raise OutputError(Origin(origin.file, line), error.message)
    return as_toml(_filled(parsed.document["k"], holes))


def _key(token: str, holes: list[Piece]) -> str:
    """Splits the key only at the dots that the author wrote, never at those in a value."""
    rest = iter(holes)
    return ".".join(
        as_toml(HOLE.sub(lambda _: next(rest).text, part)) if VALUE in part else part
        for part in token.split(".")
    )


def _value(token: str, holes: list[Piece]) -> str:
    """Several parts, as in `1e-{{ n }}`, give a number if they read as one, and otherwise text."""
    if token == VALUE:
        return as_toml(holes[0].value)
    text = _filled(token, holes)
    return (
        text if SCALAR.fullmatch(text) and not parse_toml(f"k = {text}").errors else as_toml(text)
    )
