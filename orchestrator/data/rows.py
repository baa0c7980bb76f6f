"""A row of task data: how its JSON text is parsed, and how its columns are looked up.

The reader of every format yields each row as JSON text, which is also how rows are stored."""

import base64
import datetime
import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any, Final, Self
from uuid import UUID

from orchestrator.images.files import ImageError
from orchestrator.images.values import is_pil_image

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64
MAX_LISTED_COLUMNS = 30
SIZE_LIMIT = f"a row may have at most {MAX_ROW_CHARACTERS:,} characters"
TOO_LARGE = (
    f"{SIZE_LIMIT}, even before a `map`; shorten or remove it, or name a function that skips it "
    'in place of the file, as in "./rows.py:short_rows"'
)
TOO_DEEP = f"a row may nest at most {MAX_NESTING} levels deep; flatten or remove it"
ABSENT: Final = object()
"""The value of a column that a row does not have. None is a column that is null."""


@dataclass(frozen=True, slots=True)
class FileMessage:
    """An error in a data file, or a note on a guess that the reader made."""

    number: int | None
    """The line or, in a format without lines, the row, from 1. None means the whole file."""
    message: str
    is_error: bool = True
    is_warning: bool = False
    """Whether a note is about something that may well be a mistake."""


RawRow = tuple[int, str] | FileMessage
"""What the reader of a format yields: a row's number and JSON text, or a message."""


class UnreadableFileError(Exception):
    """The rest of the file cannot be read."""

    def __init__(self, number: int | None, message: str) -> None:
        super().__init__(message)
        self.number = number


class MalformedRowError(Exception):
    """One row cannot be read. The message gives the reason and a fix."""


# Columns


class Row(dict[str, Any]):
    """Keeps the column names as written, but also finds them under other spellings."""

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


class MappedRow(Row):
    """A row as the user's `map` left it."""

    __slots__ = ("source", "written")

    def __init__(self, row: Any, source: int = 0, written: frozenset[str] = frozenset()) -> None:
        super().__init__(row)
        self.source = source
        """A hash of the row that it was made from, which identifies it even if the map changes."""
        self.written = written
        """The columns that the map adds or changes, in this row or in another."""


class LabelledRow(Row):
    """A row with more columns than those that identify its task. Fingerprints hash only its
    `identity`, so a kind can gain a column without becoming other tasks to the runs that exist."""

    __slots__ = ("identity",)

    def __init__(self, row: Any, identity: dict[str, Any]) -> None:
        super().__init__(row)
        self.identity = identity


def without_labels(row: dict[str, Any]) -> dict[str, Any]:
    return row.identity if isinstance(row, LabelledRow) else row


def written_columns(row: Mapping[str, Any]) -> frozenset[str]:
    return row.written if isinstance(row, MappedRow) else frozenset()


@lru_cache(maxsize=4096)
def normalize_column(name: str) -> str:
    """Turns ` Gold Answer ` and `gold-answer` into `gold_answer`."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


@lru_cache(maxsize=4096)
def as_variable(name: str) -> str:
    """How a template names the column: `Price ($)` is `price`, and `2nd try` is `_2nd_try`."""
    variable = "_".join(re.findall(r"\w+", unicodedata.normalize("NFC", name).casefold()))
    return f"_{variable}" if variable[:1].isdigit() else variable


def find_column(row: Mapping[str, Any], name: object) -> str | None:
    """The row's key for `name`, or None if there is none or several match equally well.

    An exact match wins, then a match after `normalize_column`, then one after `as_variable`."""
    if not isinstance(name, str):
        return None
    if name in row.keys():  # noqa: SIM118 (`in` on a Row calls this function)
        return name
    wanted = normalize_column(name)
    matches = [key for key in row if normalize_column(key) == wanted]
    matches = matches or [key for key in row if wanted and as_variable(key) == wanted]
    return matches[0] if len(matches) == 1 else None


def column_value(row: Mapping[str, Any], column: str) -> Any:
    """The column's value, or `ABSENT`. The name `a.b` reaches into a nested object."""
    if column in row.keys():  # noqa: SIM118 (as above)
        return row[column]
    if (key := find_column(row, column)) is not None:
        return row[key]
    for dot in re.finditer(r"\.", column) if "." in column else ():
        outer = find_column(row, column[: dot.start()])
        if outer is not None and isinstance(row[outer], dict):
            value = column_value(row[outer], column[dot.end() :])
            if value is not ABSENT:
                return value
    return ABSENT


def column_names(row: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yields every column, with nested ones as `a.b`."""
    for name, value in row.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from column_names(value, f"{prefix}{name}.")


def list_names(names: list[str]) -> str:
    shown, hidden = names[:MAX_LISTED_COLUMNS], len(names) - MAX_LISTED_COLUMNS
    more = f" and {hidden:,} more" if hidden > 0 else ""
    return ", ".join(f"`{name:.60}`" for name in shown) + more or "no columns"


def list_columns(row: Mapping[str, Any]) -> str:
    return list_names(list(column_names(row)))


# Parsing

STRAY_COMMA = re.compile(r",\s*([]}]|$)")
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{.*?["']role["']\s*:""", re.DOTALL)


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


def parse_row(text: str) -> Row:
    row = _parse_json(text, fix="write one JSON object per line")
    if not isinstance(row, dict):
        found = "a JSON array" if isinstance(row, list) else "a single value"
        raise MalformedRowError(
            f'this is {found}, not a JSON object; write a row as {{"name": value}}'
        )
    return Row(row)


def decode_messages(value: Any) -> Any:
    """Parses a list of messages that was saved as text, as in CSV. Other values pass through."""
    if isinstance(value, str) and MESSAGES_AS_TEXT.match(value):
        return _parse_json(value, fix="write the messages as JSON, with double quotes")
    return value


def describe_json_error(error: ValueError) -> str:
    """Leaves out the position, which counts from the start of the row and not of the file."""
    return f"not valid JSON ({re.split(r'(?: at)?: (?:line|value) ', str(error))[0]})"


def _parse_json(text: str, fix: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise MalformedRowError(TOO_DEEP) from None
    except ValueError as error:
        if text.startswith(("//", "#", "/*", "```")):
            fix = "remove this comment or code fence"
        elif isinstance(error, json.JSONDecodeError):
            last_comma = max(0, text.rfind(",", 0, error.pos + 1))
            fix = "remove the comma at the end" if STRAY_COMMA.match(text, last_comma) else fix
        raise MalformedRowError(f"{describe_json_error(error)}; {fix}") from None
    if text.count("{") + text.count("[") > MAX_NESTING and _nests_beyond(value, MAX_NESTING):
        raise MalformedRowError(TOO_DEEP)
    return value


def _nests_beyond(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_beyond(item, levels - 1) for item in items)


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


# Writing

_ENCODER = json.JSONEncoder(ensure_ascii=False)
STORED_BYTES = re.compile(r'"bytes":"[A-Za-z0-9+/=]++"')


def row_to_json(row: Mapping[str, Any]) -> str:
    """Writes a row that Python code has made. Raises `MalformedRowError`."""
    if not isinstance(row, Mapping):
        raise MalformedRowError(f"a row must be a dict of columns, not {row!r:.40}")
    text = _object_to_json(row, column=None, levels=MAX_NESTING)
    if exceeds(text, MAX_ROW_CHARACTERS):
        raise MalformedRowError(f"{SIZE_LIMIT} as JSON; shorten or skip it")
    return text


def exceeds(text: str, characters: int) -> bool:
    """Leaves out images in the form that `datasets` stores, which have a limit of their own."""
    return len(text) > characters and len(STORED_BYTES.sub("", text)) > characters


def value_to_text(value: object) -> str:
    """For the values that JSON has no type for."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return str(value)  # a decimal keeps its trailing zeros


def _object_to_json(members: Mapping[Any, Any], column: str | None, levels: int) -> str:
    pairs = []
    for key, each in members.items():
        if not isinstance(key, str):
            holder = f"`{column:.60}`" if column else "the row"
            raise MalformedRowError(f"{holder} has the key {key!r:.40}; keys must be text")
        pairs.append(f"{_ENCODER.encode(key)}:{_to_json(each, column or key, levels - 1)}")
    return f"{{{','.join(pairs)}}}"


def _to_json(value: Any, column: str, levels: int) -> str:
    """The `json` module would lose the spelling of numbers."""
    if levels < 0:
        raise MalformedRowError(TOO_DEEP)
    match value:
        case SpelledFloat():
            return value.spelling
        case str() | int() | float() | None:
            try:
                return _ENCODER.encode(value)
            except ValueError:
                raise MalformedRowError(f"`{column:.60}` holds too long a number") from None
        case Mapping():
            return _object_to_json(value, column, levels)
        case list() | tuple():
            return f"[{','.join(_to_json(each, column, levels - 1) for each in value)}]"
        case set() | frozenset():  # their order differs from one process to the next
            return f"[{','.join(sorted(_to_json(each, column, levels - 1) for each in value))}]"
        case _ if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
            return "null"
        case Enum():
            return _to_json(value.value, column, levels - 1)
        case datetime.date() | datetime.time() | datetime.timedelta() | Decimal() | UUID():
            return _ENCODER.encode(value_to_text(value))
        case bytes() | os.PathLike():
            return _ENCODER.encode(value_to_text(value))
    if is_pil_image(value):
        from orchestrator.images.pil import stored_form

        try:
            return _object_to_json(stored_form(value), column, levels)
        except ImageError as error:
            raise MalformedRowError(f"`{column:.60}`: {error}") from None
    if callable(to_list := getattr(value, "tolist", None)):  # of numpy, pandas and torch
        return _to_json(to_list(), column, levels - 1)
    raise MalformedRowError(
        f"`{column:.60}` holds a value of type {type(value).__name__}; a row can hold text, "
        "numbers, PIL images, and lists and dicts of those"
    )
