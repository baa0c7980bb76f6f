"""Rows as CSV or TSV. Every cell stays text, and an empty one is null."""

import csv
import json
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from orchestrator.tables.columns import fold
from orchestrator.tables.csv_layout import Layout, find_layout
from orchestrator.tables.entries import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    Entry,
    Remark,
    UnreadableError,
)
from orchestrator.tables.values import MalformedError, decode_messages

SAMPLE_CHARACTERS = 1 << 16
MESSAGE_COLUMNS = ("messages", "prompt")
QUOTING = 'put the whole cell in quotes, and write each quote inside it as ""'
ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def read_csv(file: TextIO, expected: Collection[str], delimiter: str) -> Iterator[Entry]:
    """`delimiter` is taken unless another fits better."""
    sample = file.read(SAMPLE_CHARACTERS).lstrip("\ufeff").split("\n")
    layout = find_layout([line + "\n" for line in sample], expected, delimiter)
    if layout is None:
        return
    if layout.title_line:
        yield Remark(
            layout.title_line,
            f"the header is line {layout.header_line}, so the text above it is taken for a title",
            is_fault=False,
        )
    header = None
    for record in _records(file, layout):
        if isinstance(record, Remark):
            yield record
            if header is None:
                return
            continue
        line, cells = record
        if header is None:
            header = _Header(cells, layout)
        elif "".join(cells).strip() or (len(header.names) == 1 and cells == [""]):
            try:
                yield line, ENCODER.encode(header.row(cells))
            except MalformedError as error:
                yield Remark(line, str(error))


class _Header:
    def __init__(self, cells: list[str], layout: Layout) -> None:
        self._cells = cells
        self._delimiter = "tab" if layout.delimiter == "\t" else f"`{layout.delimiter}`"
        names = [cell.strip() for cell in cells]
        while names and not names[-1]:
            names.pop()
        self.names = [name or f"column_{number}" for number, name in enumerate(names, start=1)]
        # Not any number of empty cells at the end: a stray delimiter can push one out there.
        self._widths = {len(names), len(cells), max(len(names), layout.usual_width)}
        self._message_columns = [name for name in names if fold(name) in MESSAGE_COLUMNS]
        for name, count in Counter(self.names).items():
            if count > 1:
                raise UnreadableError(
                    layout.header_line, f"{count} columns are named `{name:.60}`; rename one"
                )

    def row(self, cells: list[str]) -> dict[str, Any]:
        width = len(self.names)
        if cells == ["```"]:
            raise MalformedError("this is a code fence, not a row; remove it")
        if len(cells) not in self._widths or "".join(cells[width:]).strip():
            fix = (
                f"give it every cell, with a {self._delimiter} even before an empty one"
                if len(cells) < width
                else f"put quotes around a cell that holds a {self._delimiter}"
            )
            plural = "s" * (len(cells) != 1)
            raise MalformedError(
                f"the row has {len(cells)} cell{plural}, but the header names {width}; {fix}"
            )
        if cells == self._cells and width > 1:
            raise MalformedError("the header is repeated here; remove this line")
        row: dict[str, Any] = {
            name: cell if cell.strip() else None
            for name, cell in zip(self.names, cells, strict=False)
        }
        for name in self._message_columns:
            row[name] = decode_messages(row[name])
        return row


def _records(file: TextIO, layout: Layout) -> Iterator[tuple[int, list[str]] | Remark]:
    """The cells of each record from the header on, with the line that it starts on."""
    file.seek(0)
    for _ in range(layout.header_line - 1):
        file.readline()
    start, size = layout.header_line, 0

    def lines() -> Iterator[str]:
        nonlocal size
        while line := file.readline(MAX_ROW_CHARACTERS + 2):
            is_first, size = size == 0, size + len(line)
            if size > MAX_ROW_CHARACTERS + 1:
                hint = "" if is_first else ", or close its quote"
                raise UnreadableError(start, TOO_LARGE + hint)
            yield line.lstrip("\ufeff") if is_first else line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(
        lines(), delimiter=layout.delimiter, skipinitialspace=layout.is_spaced, strict=True
    )
    while True:
        start, size = layout.header_line + reader.line_num, 0
        try:
            yield start, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "end of data" in str(error) or layout.header_line + reader.line_num > start + 1:
                raise UnreadableError(
                    start, f"a quote in this row is not closed where its cell ends; {QUOTING}"
                ) from None
            yield Remark(start, f"text follows a cell's closing quote; {QUOTING}")
