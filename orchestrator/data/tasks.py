"""Lists of tasks, made from rows or from seeds, that take little memory."""

import hashlib
from array import array
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload

from orchestrator.config.environment import RowsConfig
from orchestrator.data.computed import open_rows
from orchestrator.data.fingerprints import (
    ID_COLUMNS,
    Fingerprint,
    Fingerprinter,
    Fingerprints,
    content_id,
    row_fingerprint,
)
from orchestrator.data.prompts import NothingToLearnError
from orchestrator.data.readers import RowReader
from orchestrator.data.rows import MappedRow, Row
from orchestrator.data.splits import NO_EARLIER_SPLIT, NOTHING_TO_HOLD_OUT, EarlierSplit, split_rows
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.records import Task

MIN_ROWS_TO_LEAVE_OUT = 50
LEAVE_OUT_ONE_IN = 20
MAX_LEFT_OUT = 1_000
LEFT_OUT_RULE = (
    f"at most one row in {LEAVE_OUT_ONE_IN} is left out of a file of {MIN_ROWS_TO_LEAVE_OUT} "
    f"or more, up to {MAX_LEFT_OUT:,}"
)


class RowStore:
    """Holds the rows of one source end to end in a buffer. Objects would double the memory.

    A task's id is its row's own if every row has a distinct one. Otherwise it is a hash of the
    row, as it was before any `map`, so that it cannot come to mean another row when the file
    changes."""

    def __init__(
        self, reader: RowReader, split: str, fingerprint: Fingerprinter, is_split: bool = False
    ) -> None:
        """With `is_split`, fingerprints are computed while reading, as a split needs them all."""
        self.reader, self.split, self._fingerprint = reader, split, fingerprint
        self.content_ids = array("Q")
        """A hash of each row. A repeated row takes the next free number, so they all differ."""
        self.old_positions: dict[int, int] = {}
        """By content id, for a run that began when ids were positions in the file."""
        self.left_out: list[str] = []
        """A message for each conversation that has nothing to learn, and so is not stored."""
        self._texts = bytearray()
        self._bounds = array("q", [0])
        self._numbers = array("q")
        self._sources = array("Q")
        """`MappedRow.source` of each row. Empty without a `map`."""
        self._fingerprints = Fingerprints()
        self._id_column = self._read(is_split)
        _make_distinct(self.content_ids)

    def __len__(self) -> int:
        return len(self._numbers)

    def _read(self, is_split: bool) -> str | None:
        """Reads the rows, and returns the column that holds their ids, if there is one."""
        own_ids = {column: array("q") for column in ID_COLUMNS}
        for number, text, row in self.reader:
            try:
                if is_split:
                    self._add_fingerprint(number, row)
            except NothingToLearnError as error:
                self.left_out.append(str(error))
                if len(self.left_out) > MAX_LEFT_OUT:
                    break
                continue
            self._texts += text.encode("utf-8", "surrogatepass")
            self._bounds.append(len(self._texts))
            self._numbers.append(number)
            if isinstance(row, MappedRow):
                self._sources.append(row.source)
                self.content_ids.append(row.source >> 16)
            else:
                self.content_ids.append(content_id(row))
            for column in tuple(own_ids):
                if isinstance(own := row.get(column), str | int):
                    own_ids[column].append(hash(str(own)))
                else:
                    del own_ids[column]
        return next((name for name, ids in own_ids.items() if len(set(ids)) == len(self)), None)

    def task(self, index: int) -> Task:
        row, number = self._row(index), self.content_ids[index]
        if self._id_column:
            task_id = str(row[self._id_column])
        else:
            task_id = f"{self.split}-{self.old_positions.get(number, f'{number:012x}')}"
        return Task(task_id, row, self.reader.origin(self._numbers[index]))

    def _row(self, index: int) -> Row:
        text = self._texts[self._bounds[index] : self._bounds[index + 1]]
        source = self._sources[index] if self._sources else 0
        return self.reader.parse(text.decode(errors="surrogatepass"), source)

    def checksum(self) -> str:
        return hashlib.sha256(self._texts).hexdigest()

    @property
    def fingerprints(self) -> Fingerprints:
        for index in range(len(self._fingerprints), len(self)):
            beat()
            self._add_fingerprint(self._numbers[index], self._row(index))
        return self._fingerprints

    def _add_fingerprint(self, number: int, row: Row) -> None:
        self._fingerprints.append(self._fingerprint(Task("", row, self.reader.origin(number))))


def _make_distinct(ids: "array[int]") -> None:
    repeats: dict[int, int] = {}
    for index, first in enumerate(ids):
        number = first + repeats.get(first, 0)
        while number in repeats:
            number += 1
        repeats[number], repeats[first] = 1, number - first + 1
        ids[index] = number


@dataclass(frozen=True)
class TaskList(Sequence[Task]):
    """Some rows of a store, as tasks. A task is parsed again each time it is accessed."""

    store: RowStore
    indices: Sequence[int]

    @classmethod
    def whole(cls, store: RowStore) -> "TaskList":
        return cls(store, range(len(store)))

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, index: int) -> Task: ...

    @overload
    def __getitem__(self, index: slice) -> "TaskList": ...

    def __getitem__(self, index: int | slice) -> "Task | TaskList":
        if isinstance(index, slice):
            return TaskList(self.store, self.indices[index])
        return self.store.task(self.indices[index])

    def fingerprints(self) -> Iterator[Fingerprint]:
        return self.store.fingerprints.at(self.indices)

    def without(self, indices: Collection[int]) -> "TaskList":
        """Drops the rows at these indices of the store."""
        kept = (index for index in self.indices if index not in indices)
        return TaskList(self.store, array("q", kept)) if indices else self


def row_tasks(
    config: RowsConfig, fingerprint: Fingerprinter = row_fingerprint
) -> tuple[Sequence[Task], Sequence[Task]]:
    """The training tasks and the evaluation tasks."""
    columns, train = config.expected_columns(), None
    if config.train:
        reader = open_rows(config.rows_of(config.train), columns, config.map, config.image_columns)
        train = RowStore(reader, "train", fingerprint, is_split=not config.eval)
    if config.eval:
        reader = open_rows(config.rows_of(config.eval), columns, config.map, config.image_columns)
        held_out = RowStore(reader, "eval", fingerprint)
        return TaskList.whole(train) if train else (), TaskList.whole(held_out)
    return split_tasks(train, config) if train else ((), ())


def split_tasks(
    store: RowStore, config: RowsConfig, earlier: EarlierSplit = NO_EARLIER_SPLIT
) -> tuple[TaskList, TaskList]:
    """Splits one store into training tasks and held-out tasks."""
    train, held_out = split_rows(store.fingerprints, config.held_out, earlier)
    if not held_out:
        raise InputError(f"{config.train}: {NOTHING_TO_HOLD_OUT}")
    return TaskList(store, train), TaskList(store, held_out)


def max_left_out(rows: int) -> int:
    """How many rows may be left out because their golds cannot be read or, in SFT, because they
    have nothing to learn.

    More than this suggests a wrong column or grader."""
    return min(rows // LEAVE_OUT_ONE_IN, MAX_LEFT_OUT) if rows >= MIN_ROWS_TO_LEAVE_OUT else 0


@dataclass(frozen=True)
class SeedList(Sequence[Task]):
    """Tasks that are generated from seeds. Each row has its `seed`, and the `columns`."""

    seeds: Sequence[int]
    prefix: str = "seed"
    """Starts each task's id."""
    columns: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.seeds)

    @overload
    def __getitem__(self, index: int) -> Task: ...

    @overload
    def __getitem__(self, index: slice) -> "SeedList": ...

    def __getitem__(self, index: int | slice) -> "Task | SeedList":
        if isinstance(index, slice):
            return replace(self, seeds=self.seeds[index])
        name = f"{self.prefix}-{self.seeds[index]}"
        return Task(name, {**self.columns, "seed": self.seeds[index]}, origin=f"task {name}")
