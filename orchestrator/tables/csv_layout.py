"""Finds the header and the delimiter of a CSV or TSV file."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from orchestrator.tables.columns import fold

DELIMITERS = ",\t;|"
MAX_TITLE_LINES = 20
SAMPLED_ROWS = 50
EXCEL_HINT = re.compile(r'"?sep=([^\w"\n])"?[,;\t]*\s*', re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    header_line: int
    title_line: int | None
    """The first line with text above the header."""
    delimiter: str
    is_spaced: bool
    """Whether a space follows each delimiter."""
    usual_width: int
    """Cells in most rows, which is more than the header's where only rows end in a delimiter."""


def find_layout(lines: list[str], expected: Collection[str], preferred: str) -> Layout | None:
    """The header is the first line that names the most of the `expected` columns. Where none
    names any, it is the first with several cells. None if there is no text."""
    filled = [index for index, line in enumerate(lines) if line.strip(f'{DELIMITERS}" \n')]
    delimiters = list(dict.fromkeys(preferred + DELIMITERS))
    if filled and (hint := EXCEL_HINT.fullmatch(lines[filled[0]])):
        delimiters, filled = [hint[1]], filled[1:]
    if not filled:
        return None

    def likeness(index: int, delimiter: str) -> tuple[int, bool]:
        names = {fold(cell) for cell in _cells(lines[index], delimiter)} - {""}
        return len(names.intersection(expected)), len(names) > 1

    def widths(delimiter: str) -> Counter[int]:
        rows = _rows(lines[header:], delimiter)
        return Counter(map(len, islice(filter(any, rows), SAMPLED_ROWS)))

    def fit(delimiter: str) -> tuple[object, ...]:
        width = len(_cells(lines[header], delimiter))
        return likeness(header, delimiter), widths(delimiter)[width]

    header = max(
        filled[: MAX_TITLE_LINES + 1], key=lambda i: max(likeness(i, d) for d in delimiters)
    )
    delimiter = max(delimiters, key=fit)
    gaps = lines[header].rstrip().rstrip(delimiter).split(delimiter)[1:]
    return Layout(
        header_line=header + 1,
        title_line=filled[0] + 1 if filled[0] < header else None,
        delimiter=delimiter,
        is_spaced=bool(gaps) and all(gap.startswith(" ") for gap in gaps),
        usual_width=max(counts := widths(delimiter), key=counts.__getitem__, default=0),
    )


def _cells(line: str, delimiter: str) -> list[str]:
    return next(_rows([line], delimiter), [])


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    with suppress(csv.Error):  # reported when the file is read in earnest
        yield from csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
