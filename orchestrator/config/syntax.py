"""Parses TOML, and goes on past a bad line so that one pass finds the faults after it."""

import re
import tomllib
from typing import Any, NamedTuple

from orchestrator.config.positions import COMMENT, STRING

MAX_NESTING = 32
MAX_SYNTAX_FAULTS = 20
TOO_DEEP = f"a config may nest at most {MAX_NESTING} levels deep"

POSITION = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)$")
STRING_OR_COMMENT = re.compile(f"{STRING}|{COMMENT}", re.DOTALL)
LONG_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MAX_NESTING}}}")
PAIR = re.compile(r"\s*+([\w.-]++)\s*+[=:](.*)")
FIXES = {
    r"[\u2018\u2019\u201c\u201d]": 'use straight quotes (") in place of the curly ones',
    r"\xa0=|= ?\xa0": "use a plain space in place of the no-break one",
    r"^Invalid statement\s*```": "remove the lines with ```, which are Markdown",
    r"^Invalid statement (<{7}|={7}|>{7})": "settle git's merge conflict, and remove its markers",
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


class SyntaxFault(NamedTuple):
    line: int
    message: str
    key: str = ""


class Parsed(NamedTuple):
    document: dict[str, Any] | None
    """Without the faulty lines. None if it can't be read even so."""
    valid_text: str
    faults: list[SyntaxFault]


def parse(text: str) -> Parsed:
    bare = STRING_OR_COMMENT.sub(lambda match: "s" + "\n" * match[0].count("\n"), text)
    if long_key := LONG_KEY.search(bare):  # tomllib takes quadratic time over these
        return Parsed(None, "", [SyntaxFault(bare.count("\n", 0, long_key.start()) + 1, TOO_DEEP)])
    lines, faults = text.split("\n"), list[SyntaxFault]()
    while len(faults) < MAX_SYNTAX_FAULTS:
        try:
            return Parsed(tomllib.loads(text), text, faults)
        except RecursionError:
            return Parsed(None, "", [*faults, SyntaxFault(1, TOO_DEEP)])
        except ValueError as error:
            fault = _explain(str(error), lines)
        if faults and not fault.key:  # perhaps the rest of a value whose first line was dropped
            break
        faults.append(fault)
        if not fault.key:
            break
        lines[fault.line - 1] = ""
        text = "\n".join(lines)
    return Parsed(None, "", faults)


def _explain(error: str, lines: list[str]) -> SyntaxFault:
    position = POSITION.search(error)
    last = max((number for number, line in enumerate(lines, start=1) if line.strip()), default=1)
    number = int(position[1]) if position and position[1] else last
    reason, line = POSITION.sub("", error), lines[number - 1]
    clues = f"{reason} {line[:1000]}"
    fix = next((f"; {fix}" for clue, fix in FIXES.items() if re.search(clue, clues)), "")
    if position and not position[1]:
        reason += " at the end of the file"
    # After an unclosed list, the error is reported on the next key's line, which is innocent.
    pair = None if reason.startswith("Unclosed array") else PAIR.match(line)
    return SyntaxFault(number, f"not valid TOML ({reason}){fix}", pair[1] if pair else "")
