"""Parses a row's JSON text, the form in which rows of every format are kept."""

import json
import re
from collections import Counter
from typing import Any, Self

from orchestrator.tables.columns import Row
from orchestrator.tables.entries import MAX_NESTING, TOO_DEEP

ONE_PER_LINE = "write one JSON object per line"
STRAY_COMMA = re.compile(r",\s*([]}]|$)")
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{.*?["']role["']\s*:""", re.DOTALL)


class MalformedError(Exception):
    """The text is no row. The message gives the reason and a fix."""


class SpelledFloat(float):
    """A number that prints as its file spells it, such as 1.10 or 1e3."""

    __slots__ = ("spelling",)
    spelling: str

    def __new__(cls, spelling: str | float) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number

    def __repr__(self) -> str:
        return self.spelling


def _float(spelling: str) -> float:
    number = float(spelling)
    return number if repr(number) == spelling else SpelledFloat(spelling)


def _constant(name: str) -> float | None:
    return None if name == "NaN" else float(name)  # NaN is how pandas writes a missing value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise MalformedError(f"the key `{key:.60}` is given twice; remove one")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float, parse_constant=_constant)


def parse_row(text: str) -> Row:
    row = _parse(text, ONE_PER_LINE)
    if not isinstance(row, dict):
        found = "a JSON array" if isinstance(row, list) else "a single value"
        raise MalformedError(
            f'this is {found}, not a JSON object; write a row as {{"name": value}}'
        )
    return Row(row)


def decode_messages(value: Any) -> Any:
    """A list of messages that was saved as text, as a CSV cell must be. Else the value itself."""
    if isinstance(value, str) and MESSAGES_AS_TEXT.match(value):
        return _parse(value, "write the messages as JSON, with double quotes")
    return value


def not_json(error: ValueError) -> str:
    return f"not valid JSON ({re.split(r'(?: at)?: (?:line|value) ', str(error))[0]})"


def _parse(text: str, fix: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise MalformedError(TOO_DEEP) from None
    except ValueError as error:
        if text.startswith(("//", "#", "/*", "```")):
            fix = "remove this comment or code fence"
        elif isinstance(error, json.JSONDecodeError) and _is_at_stray_comma(text, error.pos):
            fix = "remove the comma that nothing follows"
        raise MalformedError(f"{not_json(error)}; {fix}") from None
    if text.count("{") + text.count("[") > MAX_NESTING and _nests_beyond(value, MAX_NESTING):
        raise MalformedError(TOO_DEEP)
    return value


def _is_at_stray_comma(text: str, at: int) -> bool:
    return STRAY_COMMA.match(text, max(0, text.rfind(",", 0, at + 1))) is not None


def _nests_beyond(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_beyond(item, levels - 1) for item in items)
