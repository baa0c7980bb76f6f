"""A row of task data: how its JSON text is parsed, and how its columns are looked up."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Final, Self

ABSENT: Final = object()
MAX_LISTED = 30


@lru_cache(maxsize=4096)
def normalize_column(name: str) -> str:
    """` Gold Answer ` and `gold_answer` fold to the same."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


@lru_cache(maxsize=4096)
def as_variable(name: str) -> str:
    """How a template names the column: `Price ($)` is `price`, and `2nd try` is `_2nd_try`."""
    variable = "_".join(re.findall(r"\w+", unicodedata.normalize("NFC", name).casefold()))
    return f"_{variable}" if variable[:1].isdigit() else variable


def find_column(row: Mapping[str, Any], name: object) -> str | None:
    """The key that `name` means: itself, or else the only one that folds to the same, or
    else the only one that a template would name so."""
    if not isinstance(name, str):
        return None
    if name in row.keys():  # noqa: SIM118 (`in` on a Row comes back here)
        return name
    folded = normalize_column(name)
    alike = [key for key in row if normalize_column(key) == folded]
    alike = alike or [key for key in row if folded and as_variable(key) == folded]
    return alike[0] if len(alike) == 1 else None


class Row(dict[str, Any]):
    """Keeps the names as written, and answers to other spellings of them too."""

    __slots__ = ()

    def __missing__(self, name: str) -> Any:
        if (key := find_column(self, name)) is None:
            error = KeyError(name)
            error.add_note(f"the row has {list_columns(self)}")
            raise error
        return self[key]

    def __contains__(self, name: object) -> bool:
        return find_column(self, name) is not None

    def get(self, name: str, default: Any = None, /) -> Any:
        key = find_column(self, name)
        return default if key is None else self[key]

    def pop(self, name: str, /, *default: Any) -> Any:
        return super().pop(find_column(self, name) or name, *default)

    def copy(self) -> "Row":
        return Row(self)


def column_value(row: Mapping[str, Any], column: str) -> Any:
    """The value, or `ABSENT`. `a.b` reaches into a nested object."""
    if (key := find_column(row, column)) is not None:
        return row[key]
    for dot in re.finditer(r"\.", column):
        outer = find_column(row, column[: dot.start()])
        if outer is not None and isinstance(row[outer], dict):
            value = column_value(row[outer], column[dot.end() :])
            if value is not ABSENT:
                return value
    return ABSENT


def column_names(row: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in row.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from column_names(value, f"{prefix}{name}.")


def list_names(names: list[str]) -> str:
    more = f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
    return ", ".join(f"`{name:.60}`" for name in names[:MAX_LISTED]) + more or "no columns"


def list_columns(row: Mapping[str, Any]) -> str:
    return list_names(list(column_names(row)))


MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64
TOO_LARGE = f"a row may have at most {MAX_ROW_CHARACTERS:,} characters; shorten or remove it"
TOO_DEEP = f"a row may nest at most {MAX_NESTING} levels deep; flatten or remove it"


@dataclass(frozen=True, slots=True)
class FileMessage:
    number: int | None
    """A line or, in a format that has none, a row, from 1. None for the whole file."""
    message: str
    is_fault: bool = True
    """Otherwise it tells of a guess about the file, so that none is made in silence."""


class UnreadableFileError(Exception):
    """A fault after which the rest of a file can't be read."""

    def __init__(self, number: int | None, message: str) -> None:
        super().__init__(message)
        self.remark = FileMessage(number, message)


RawRow = tuple[int, str] | FileMessage
"""A row's number and its JSON text, or a remark."""


ONE_PER_LINE = "write one JSON object per line"
STRAY_COMMA = re.compile(r",\s*([]}]|$)")
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{.*?["']role["']\s*:""", re.DOTALL)


class MalformedRowError(Exception):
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
        raise MalformedRowError(f"the key `{key:.60}` is given twice; remove one")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float, parse_constant=_constant)


def parse_row(text: str) -> Row:
    row = _parse(text, ONE_PER_LINE)
    if not isinstance(row, dict):
        found = "a JSON array" if isinstance(row, list) else "a single value"
        raise MalformedRowError(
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
        raise MalformedRowError(TOO_DEEP) from None
    except ValueError as error:
        if text.startswith(("//", "#", "/*", "```")):
            fix = "remove this comment or code fence"
        elif isinstance(error, json.JSONDecodeError) and _is_at_stray_comma(text, error.pos):
            fix = "remove the comma that nothing follows"
        raise MalformedRowError(f"{not_json(error)}; {fix}") from None
    if text.count("{") + text.count("[") > MAX_NESTING and _nests_beyond(value, MAX_NESTING):
        raise MalformedRowError(TOO_DEEP)
    return value


def _is_at_stray_comma(text: str, at: int) -> bool:
    return STRAY_COMMA.match(text, max(0, text.rfind(",", 0, at + 1))) is not None


def _nests_beyond(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_beyond(item, levels - 1) for item in items)
