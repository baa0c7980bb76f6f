"""Turns a template's output into TOML.

The author's text is split into tokens with a hole for each value, so no value has a say in where
a string, a comment or a line ends. Each token is then written anew with its holes filled.
"""

import re
from bisect import bisect_right
from itertools import accumulate

from orchestrator.config.files import MAX_CHARACTERS
from orchestrator.config.templating.fragments import Fragment, Origin, Piece, PlacedError, inserted
from orchestrator.config.templating.limits import TOO_LONG
from orchestrator.config.templating.values import as_toml
from orchestrator.config.toml_syntax import COMMENT, parse_toml
from orchestrator.errors import InputError

# Lone surrogates, which neither a file nor a TOML escape can hold.
VALUE, BLOCK = "\ud800", "\ud801"
HOLE = re.compile(f"[{VALUE}{BLOCK}]")
# Here a string that is never closed is a token too.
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


def fill(output: Fragment, file: str) -> tuple[str, list[Origin]]:
    """The TOML, and where each of its lines was written."""
    writer = _Writer(Origin(file, 1))
    writer.write(output)
    if len(text := "".join(writer.tokens)) > MAX_CHARACTERS:
        raise InputError(TOO_LONG)
    return text, writer.origins


def _skeleton(piece: Piece) -> str:
    if piece.value is None:
        return piece.text
    return BLOCK if isinstance(piece.value, Fragment) else VALUE


class _Writer:
    def __init__(self, start: Origin) -> None:
        self.tokens: list[str] = []
        self.origins = [start]
        self._last = "\n"
        """The last token that was not a space."""
        self._brackets: list[str] = []
        """Those of the lists and inline tables that are open."""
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
        # The spaces keep quotes that meet from opening a multi-line string.
        elif token[0] in "\"'":
            self._add(f" {_string(token, holes, origin)} ", origin)
        elif holes:
            is_alone = self._last == "\n" and self._at_key
            self._add(f" {(_key if self._at_key else _value)(token, holes)} ", origin)
            self._is_alone = is_alone
        elif token == "\n" and self._is_alone:
            raise PlacedError(self.origins[-1], NO_LINES)
        else:
            self._follow(token)
            self._add(token, origin)

    def _block(self, block: Fragment, origin: Origin) -> None:
        if self._at_key and not self._brackets:
            self.write(block)
            return
        block = block.trimmed()
        if block.is_word:
            self.write(inserted(block, *origin))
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

    def _follow(self, token: str) -> None:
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


def _filled(text: str, holes: list[Piece]) -> str:
    rest = iter(holes)
    return HOLE.sub(lambda _: next(rest).text, text)


def _string(token: str, holes: list[Piece], origin: Origin) -> str:
    if not holes and PLAIN_STRING.fullmatch(token):
        return token
    parsed = parse_toml(f"k = {token}\n")
    if parsed.faults or not parsed.document:
        fault = parsed.faults[0]
        line = origin.line + (0 if "end of the file" in fault.message else fault.line - 1)
        raise PlacedError(Origin(origin.file, line), fault.message)
    return as_toml(_filled(parsed.document["k"], holes))


def _key(token: str, holes: list[Piece]) -> str:
    """Only the author's dots divide it."""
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
        text if SCALAR.fullmatch(text) and not parse_toml(f"k = {text}").faults else as_toml(text)
    )
