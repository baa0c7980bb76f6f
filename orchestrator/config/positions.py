"""The line of each key in a TOML text. tomllib reads the values, but keeps no positions."""

import re
import tomllib
from collections import deque

from orchestrator.config.keys import Parts

# Atomic groups, since before Python 3.11.5 a possessive group that fails halfway loses its place.
STRING = (
    r'"""(?>(?:[^"\\]++|\\.|"(?!""))*)"{3,5}'
    r"|'''(?>(?:[^']++|'(?!''))*)'{3,5}"
    r'|"(?>(?:[^"\\\n]++|\\.)*)"?'
    r"|'[^'\n]*+'?"
)
COMMENT = r"#[^\n]*"
TOKEN = rf"""(?s){STRING}|{COMMENT}|[\n\[\]{{}}=,.]|[^\s\[\]{{}}=,.#"']+"""


def key_lines(valid_toml: str) -> dict[Parts, int]:
    """Every table, key and list item. An item's part is its number."""
    return _Scanner(valid_toml).scan()


class _Scanner:
    def __init__(self, text: str) -> None:
        self._tokens = deque[str](t for t in re.findall(TOKEN, text + "\n") if t[0] != "#")
        self._line = 1
        self._lines: dict[Parts, int] = {}
        self._lengths: dict[Parts, int] = {}
        """Of each array of tables, so far."""

    def scan(self) -> dict[Parts, int]:
        table: Parts = ()
        while self._skip("\n"):
            if self._tokens[0] == "[":
                table = self._header()
            else:
                self._pair(table)
        return self._lines

    def _header(self) -> Parts:
        self._take()
        is_item = self._tokens[0] == "["
        self._skip("[")
        *outer, last = self._key()
        self._skip("]")
        table: Parts = ()
        for part in outer:
            table = self._mark((*table, part))
            if table in self._lengths:
                table += (str(self._lengths[table] - 1),)
        table = self._mark((*table, last))
        if is_item:
            self._lengths[table] = self._lengths.get(table, 0) + 1
            table += (str(self._lengths[table] - 1),)
        self._lines[table] = self._line  # a sub-table may have come first
        return table

    def _pair(self, parts: Parts) -> None:
        for part in self._key():
            parts = self._mark((*parts, part))
        self._take()
        self._value(parts)

    def _key(self) -> list[str]:
        tokens = [self._take()]
        while self._tokens[0] == ".":
            self._take()
            tokens.append(self._take())
        return [tomllib.loads(f"k = {t}")["k"] if t[0] in "\"'" else t for t in tokens]

    def _value(self, parts: Parts) -> None:
        opening = self._take()
        if opening not in ("[", "{"):
            while self._tokens[0] not in ("\n", ",", "]", "}"):  # as in 1.5
                self._take()
            return
        count = 0
        while self._skip("\n", ",") and self._tokens[0] not in ("]", "}"):
            if opening == "{":
                self._pair(parts)
            else:
                self._value(self._mark((*parts, str(count))))
            count += 1
        self._take()

    def _mark(self, parts: Parts) -> Parts:
        self._lines.setdefault(parts, self._line)
        return parts

    def _take(self) -> str:
        self._line += self._tokens[0].count("\n")
        return self._tokens.popleft()

    def _skip(self, *tokens: str) -> bool:
        """Whether anything is left after them."""
        while self._tokens and self._tokens[0] in tokens:
            self._take()
        return bool(self._tokens)
