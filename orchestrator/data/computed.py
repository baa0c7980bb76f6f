"""Rows that the user's code makes, through `map` or as a source of its own.

Code need not give the same rows twice. So a run computes them once and keeps them in a temporary
file, and a resume compares their checksum with the one in the run folder."""

import hashlib
import logging
import pickle
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from orchestrator.config.section import (
    NO_IMAGES,
    HubData,
    ImageColumns,
    ListedRows,
    is_python_source,
)
from orchestrator.data.fingerprints import hash_without_id, source_hash
from orchestrator.data.image_reader import with_images
from orchestrator.data.readers import ParsedRow, RowFormat, RowReader, RowSource
from orchestrator.data.rows import MappedRow, Row, parse_row
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.store import files
from orchestrator.wording import counted

log = logging.getLogger(__name__)


def is_computed(source: RowSource, map_path: str | None) -> bool:
    return bool(map_path) or is_python_source(source)


def open_rows(
    source: RowSource,
    expected: Iterable[str] = (),
    map_path: str | None = None,
    images: ImageColumns = NO_IMAGES,
) -> RowReader:
    """A reader of the source's rows as they are after `map`, whose import path may be given."""
    if is_computed(source, map_path):
        return with_images(ComputedReader(source, map_path), images)
    return with_images(RowReader(source, expected), images)


class _Spool:
    """Rows in a temporary file, each as its number, the hash of its source row, and its JSON."""

    def __init__(self) -> None:
        self._file, self.count = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, number: int, source: int, text: str) -> None:
        pickle.dump((number, source, text), self._file)
        self.count += 1

    def __iter__(self) -> Iterator[tuple[int, int, str]]:
        offset = 0
        for _ in range(self.count):
            beat()
            self._file.seek(offset)  # several readers share the file
            record = pickle.load(self._file)
            offset = self._file.tell()
            yield record


@dataclass(frozen=True)
class _Computed:
    name: str
    """It has no folders, so it stays the same when a run is moved."""
    format: RowFormat | None
    rows: _Spool
    written: frozenset[str]

    @cached_property
    def checksum(self) -> str:
        digest = hashlib.sha256()
        for _, _, text in self.rows:
            digest.update(text.encode(errors="surrogatepass"))
        return digest.hexdigest()


class ComputedReader(RowReader):
    """Runs the user's code when it is made, unless the run has already done so."""

    def __init__(self, source: RowSource, map_path: str | None) -> None:
        super().__init__(source)
        self._is_mapped = bool(map_path)
        self._computed = _run.get(source, map_path) if _run else _compute(source, map_path)
        self.format = self._computed.format

    @property
    def checksum(self) -> str:
        return self._computed.checksum

    def scan(self) -> Iterator[ParsedRow]:
        for number, source, text in self._computed.rows:
            yield ParsedRow(number, text, self.parse(text, source))

    def parse(self, text: str, source: int) -> Row:
        row = parse_row(text)
        return MappedRow(row, source, self._computed.written) if self._is_mapped else row


def _compute(source: RowSource, map_path: str | None) -> _Computed:
    from orchestrator.data.mapping import RowMapper  # `validate` must not import asyncio

    reader, given, columns = RowReader(source), _Spool(), dict[str, None]()
    without_ids = array("Q")
    for number, text, row in reader:
        without_ids.append(hash_without_id(row) if map_path else 0)
        given.append(number, source_hash(row), text)
        columns.update(dict.fromkeys(row))
    name = str(source) if isinstance(source, HubData) else Path(str(source)).name
    if not map_path:
        return _Computed(name, reader.format, given, frozenset())
    kept, copies = _Spool(), Counter(filter(None, without_ids))
    with RowMapper(map_path, columns, source) as mapper:
        for index, (number, original, text) in enumerate(given):
            if mapped := mapper.apply(text, index, reader.origin(number)):
                # If its text tells the row apart, it is hashed as it would be without a map, so
                # that a stage that reads the same file unmapped is found to overlap.
                is_distinct = copies[without_ids[index]] == 1
                kept.append(number, without_ids[index] if is_distinct else original, mapped)
    if not kept.count:
        raise InputError(
            f"{source}: the map `{mapper.name}` returned None for every row, which drops it; "
            "if it changes the row in place, end it with `return row`"
        )
    dropped, rows = given.count - kept.count, counted(given.count, "row")
    shown = reader.name if reader.is_class_folder else name
    log.info("%s: the map `%s` dropped %s of %s", shown, mapper.name, f"{dropped:,}", rows)
    name = f"{name} through {Path(map_path).name}"
    return _Computed(name, reader.format, kept, frozenset(mapper.written))


@dataclass
class ComputedRows:
    """What one run has computed."""

    earlier: Mapping[str, list[str]]
    """The `checksums` from the last time that it ran."""
    advice: str
    """What to do about rows that differ from those."""
    outputs: Path | None = None
    """The folder of the run's own stages. Their files all have the same names, and may be made
    anew, so they are known by their content."""
    _results: dict[tuple[str | ListedRows, str | None], _Computed] = field(default_factory=dict)

    def get(self, source: RowSource, map_path: str | None) -> _Computed:
        name = repr(source) if isinstance(source, HubData) else str(source)
        key = source if isinstance(source, ListedRows) else name, map_path
        if key not in self._results:
            result = _compute(source, map_path)
            if self.outputs and Path(str(source)).is_relative_to(self.outputs):
                content = files.sha256(Path(str(source)))[:12]
                result = replace(result, name=f"{result.name} ({content})")
            if result.checksum not in self.earlier.get(result.name, [result.checksum]):
                raise InputError(
                    f"the rows of {result.name} differ from those that the run last used, so the "
                    "code has changed, or depends on the time, an unseeded generator or other "
                    f"data; {self.advice}"
                )
            self._results[key] = result
        return self._results[key]

    def checksums(self) -> dict[str, list[str]]:
        """By name. Files in different folders may share one."""
        found = {name: set(own) for name, own in self.earlier.items()}
        for each in self._results.values():
            found.setdefault(each.name, set()).add(each.checksum)
        return {name: sorted(own) for name, own in found.items()}

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Inside the block, `open_rows` computes each source once, and checks the result."""
        global _run
        outer, _run = _run, self
        try:
            yield
        finally:
            _run = outer
            self._results.clear()


_run: ComputedRows | None = None
