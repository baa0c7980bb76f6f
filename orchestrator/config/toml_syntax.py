"""Parses TOML with helpful syntax errors, and finds the line of each key."""

import re
import tomllib
from collections import deque
from typing import Any, NamedTuple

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
    """The line of every table, key and list item. `tomllib` reads values but keeps no positions."""
    return _Scanner(valid_toml).scan()


class _Scanner:
    """Walks the tokens of a valid TOML text."""

    def __init__(self, text: str) -> None:
        self._tokens = deque[str](t for t in re.findall(TOKEN, text + "\n") if t[0] != "#")
        self._line = 1
        self._lines: dict[Parts, int] = {}
        self._lengths: dict[Parts, int] = {}
        """The length so far of each array of tables."""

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


MAX_NESTING = 32
MAX_SYNTAX_ERRORS = 20
TOO_DEEP = f"a config may nest at most {MAX_NESTING} levels deep"

POSITION = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)$")
STRING_OR_COMMENT = re.compile(f"{STRING}|{COMMENT}", re.DOTALL)
LONG_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MAX_NESTING}}}")
PAIR = re.compile(r"\s*+([\w.-]++)\s*+[=:](.*)")
FIXES = {
    r"[\u2018\u2019\u201c\u201d]": 'use straight quotes (") in place of the curly ones',
    r"\xa0=|= ?\xa0": "use a plain space in place of the no-break one",
    r"^Invalid statement\s*```": "remove the lines with ```, which are Markdown",
    r"^Invalid statement (<{7}|={7}|>{7})": "resolve git's merge conflict, and remove its markers",
    r"^Invalid statement": "write key = value or [table], or begin a comment with #",
    r"^Cannot overwrite": "the key is set twice, so remove one",
    r"^Cannot declare": "the table is opened twice; join the two, or write [[name]] for a list",
    r"^(Unescaped|Invalid hex|Escaped char)": "put text with backslashes in 'single quotes'",
    r"^Illegal character '\\n'": 'close the quotes, or use """ for several lines',
    r"^Invalid value.*=\s*(True|False|TRUE|FALSE)\b": "write true and false in lower case",
    r"^Invalid value.*=\s*(None|null|nil)?\s*(#.*)?$": "TOML has no empty value; leave the key out",
    r"^Invalid value.*=\s*-?\.\d": "write a digit before the point",
    r"^Invalid value": 'put text in "quotes"',
    r"^Expected '='": "write key = value",
    r"^Unclosed": "look for a missing comma or bracket",
}


class TomlError(NamedTuple):
    line: int
    message: str
    key: str = ""


class ParsedToml(NamedTuple):
    document: dict[str, Any] | None
    """The values, without the invalid lines. None if the text cannot be parsed even without
    them."""
    valid_text: str
    errors: list[TomlError]


def parse_toml(text: str) -> ParsedToml:
    """Blanks each invalid line and tries again, so that one pass finds the errors after it too."""
    bare = STRING_OR_COMMENT.sub(lambda match: "s" + "\n" * match[0].count("\n"), text)
    if long_key := LONG_KEY.search(bare):  # tomllib takes quadratic time over these
        return ParsedToml(
            None, "", [TomlError(bare.count("\n", 0, long_key.start()) + 1, TOO_DEEP)]
        )
    lines, errors = text.split("\n"), list[TomlError]()
    while len(errors) < MAX_SYNTAX_ERRORS:
        try:
            return ParsedToml(tomllib.loads(text), text, errors)
        except RecursionError:
            return ParsedToml(None, "", [*errors, TomlError(1, TOO_DEEP)])
        except ValueError as error:
            found = _explain(str(error), lines)
        if errors and not found.key:  # perhaps the rest of a value whose first line was dropped
            break
        errors.append(found)
        if not found.key:
            break
        lines[found.line - 1] = ""
        text = "\n".join(lines)
    return ParsedToml(None, "", errors)


def _explain(error: str, lines: list[str]) -> TomlError:
    position = POSITION.search(error)
    last = max((number for number, line in enumerate(lines, start=1) if line.strip()), default=1)
    number = int(position[1]) if position and position[1] else last
    reason, line = POSITION.sub("", error), lines[number - 1]
    clues = f"{reason} {line[:1000]}"
    fix = next((f"; {fix}" for clue, fix in FIXES.items() if re.search(clue, clues)), "")
    if position and not position[1]:
        reason += " at the end of the file"
    # After an unclosed list, the error is reported on the next key's line, which is fine.
    pair = None if reason.startswith("Unclosed array") else PAIR.match(line)
    return TomlError(number, f"not valid TOML ({reason}){fix}", pair[1] if pair else "")
