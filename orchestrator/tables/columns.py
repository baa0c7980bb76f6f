"""Finds a column by name, however the header is capitalised or spaced."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, Final

ABSENT: Final = object()
MAX_LISTED = 30


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """` Gold Answer ` and `gold_answer` fold to the same."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


@lru_cache(maxsize=4096)
def as_variable(name: str) -> str:
    """How a template names the column: `Price ($)` is `price`, and `2nd try` is `_2nd_try`."""
    variable = "_".join(re.findall(r"\w+", unicodedata.normalize("NFC", name).casefold()))
    return f"_{variable}" if variable[:1].isdigit() else variable


def spelling(row: Mapping[str, Any], name: object) -> str | None:
    """The key that `name` means: itself, or else the only one that folds to the same, or
    else the only one that a template would name so."""
    if not isinstance(name, str):
        return None
    if name in row.keys():  # noqa: SIM118 (`in` on a Row comes back here)
        return name
    folded = fold(name)
    alike = [key for key in row if fold(key) == folded]
    alike = alike or [key for key in row if folded and as_variable(key) == folded]
    return alike[0] if len(alike) == 1 else None


class Row(dict[str, Any]):
    """Keeps the names as written, and answers to other spellings of them too."""

    __slots__ = ()

    def __missing__(self, name: str) -> Any:
        if (key := spelling(self, name)) is None:
            error = KeyError(name)
            error.add_note(f"the row has {list_columns(self)}")
            raise error
        return self[key]

    def __contains__(self, name: object) -> bool:
        return spelling(self, name) is not None

    def get(self, name: str, default: Any = None, /) -> Any:
        key = spelling(self, name)
        return default if key is None else self[key]

    def pop(self, name: str, /, *default: Any) -> Any:
        return super().pop(spelling(self, name) or name, *default)

    def copy(self) -> "Row":
        return Row(self)


def look_up(row: Mapping[str, Any], column: str) -> Any:
    """The value, or `ABSENT`. `a.b` reaches into a nested object."""
    if (key := spelling(row, column)) is not None:
        return row[key]
    for dot in re.finditer(r"\.", column):
        outer = spelling(row, column[: dot.start()])
        if outer is not None and isinstance(row[outer], dict):
            value = look_up(row[outer], column[dot.end() :])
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
