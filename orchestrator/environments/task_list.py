"""Tasks that take little more memory than their file."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

from orchestrator.records import Task
from orchestrator.tables.reader import Record, Table
from orchestrator.tables.values import parse_row


class RowStore:
    """Keeps the rows' texts end to end in one buffer. An object for each doubles the memory."""

    def __init__(self, table: Table, split: str) -> None:
        self.id_column: str | None = None
        self._table, self._split = table, split
        self._texts = bytearray()
        self._bounds = array("q", [0])
        self._numbers = array("q")

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, record: Record) -> None:
        self._texts += record.text.encode(errors="surrogatepass")
        self._bounds.append(len(self._texts))
        self._numbers.append(record.number)

    def task(self, index: int) -> Task:
        text = self._texts[self._bounds[index] : self._bounds[index + 1]]
        row = parse_row(text.decode(errors="surrogatepass"))
        task_id = str(row[self.id_column]) if self.id_column else f"{self._split}-{index}"
        return Task(task_id, row, self._table.origin(self._numbers[index]))


@dataclass(frozen=True)
class TaskList(Sequence[Task]):
    """Some rows of a store. A task is parsed anew each time it is asked for."""

    store: RowStore
    indices: Sequence[int]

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
