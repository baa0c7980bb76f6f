"""What the readers of all formats yield, and the limits that they keep."""

from dataclasses import dataclass

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64
TOO_LARGE = f"a row may have at most {MAX_ROW_CHARACTERS:,} characters; shorten or remove it"
TOO_DEEP = f"a row may nest at most {MAX_NESTING} levels deep; flatten or remove it"


@dataclass(frozen=True, slots=True)
class Remark:
    number: int | None
    """A line or, in a format that has none, a row, from 1. None for the whole file."""
    message: str
    is_fault: bool = True
    """Otherwise it tells of a guess about the file, so that none is made in silence."""


class UnreadableError(Exception):
    """A fault after which the rest of a file can't be read."""

    def __init__(self, number: int | None, message: str) -> None:
        super().__init__(message)
        self.remark = Remark(number, message)


Entry = tuple[int, str] | Remark
"""A row's number and its JSON text, or a remark."""
