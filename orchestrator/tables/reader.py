"""The one way in to rows, whatever their format."""

import hashlib
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from orchestrator.config.data import HubData
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.tables import parquet
from orchestrator.tables.columns import Row, fold
from orchestrator.tables.csv import read_csv
from orchestrator.tables.encoding import as_text
from orchestrator.tables.entries import Entry, Remark, UnreadableError
from orchestrator.tables.hub import read_hub
from orchestrator.tables.json import read_json
from orchestrator.tables.opening import head, open_bytes
from orchestrator.tables.values import MalformedError, parse_row

log = logging.getLogger(__name__)

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".gz")
JSON_START = re.compile(r'[\s\ufeff]*(\[\s*)?\{\s*"')


class Record(NamedTuple):
    number: int
    text: str
    """JSON, from which `parse_row` gives the row again."""
    row: Row


class Table:
    """`expected` are the columns that the caller will look for. They tell a header from a title,
    and a row from an object that wraps rows."""

    def __init__(self, source: str | Path | HubData, expected: Iterable[str] = ()) -> None:
        self.source = source
        self.format: Literal["json", "csv", "arrow"] | None = None
        """Known once reading has begun."""
        self._expected = {fold(n) for column in expected for n in (column, column.split(".")[0])}

    def origin(self, number: int | None) -> str:
        if number is None:
            return str(self.source)
        return f"{self.source}{', row ' if self.format == 'arrow' else ':'}{number}"

    def __iter__(self) -> Iterator[Record]:
        """Raises `InputError` at the first fault."""
        for item in self.scan():
            if isinstance(item, Record):
                yield item
            elif item.is_fault:
                raise InputError(f"{self.origin(item.number)}: {item.message}")
            else:
                log.warning("%s: %s", self.origin(item.number), item.message)

    def scan(self) -> Iterator[Record | Remark]:
        """Goes on after a fault where it can. Raises `InputError` only for a missing library."""
        is_empty = True
        try:
            for entry in self._entries():
                beat()
                item = entry if isinstance(entry, Remark) else _parsed(*entry)
                is_empty = is_empty and isinstance(item, Remark) and not item.is_fault
                yield item
        except UnreadableError as error:
            yield error.remark
        else:
            if is_empty:
                yield Remark(None, "the file has no rows; add some, or export it again")

    def _entries(self) -> Iterator[Entry]:
        if isinstance(self.source, HubData):
            self.format = "arrow"
            yield from read_hub(self.source)
            return
        path = Path(self.source)
        with open_bytes(path) as file:
            yield from self._file_entries(file, Path(path.name.lower().removesuffix(".gz")).suffix)

    def _file_entries(self, file: BinaryIO, suffix: str) -> Iterator[Entry]:
        """What a file holds counts for more than what it is named."""
        if head(file, 4) == parquet.SIGNATURE:
            self.format = "arrow"
            yield from parquet.read_parquet(file)
            return
        text, guess = as_text(file)
        with text:
            if guess:
                yield guess
            is_json = suffix in JSON_SUFFIXES or JSON_START.match(text.read(1024))
            self.format = "json" if is_json else "csv"
            text.seek(0)
            if is_json:
                yield from read_json(text, self._expected)
            else:
                yield from read_csv(text, self._expected, "\t" if suffix == ".tsv" else ",")


def _parsed(number: int, text: str) -> Record | Remark:
    try:
        return Record(number, text, parse_row(text))
    except MalformedError as error:
        return Remark(number, str(error))


def rows_hash(source: HubData) -> str:
    digest = hashlib.sha256()
    for record in Table(source):
        digest.update(record.text.encode(errors="surrogatepass"))
    return digest.hexdigest()
