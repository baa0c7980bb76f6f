"""Tasks that a number stands for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload

from orchestrator.records import Task


@dataclass(frozen=True)
class SeedList(Sequence[Task]):
    """Each row has its `seed`, and the `columns`."""

    seeds: Sequence[int]
    prefix: str = "seed"
    """Of the tasks' ids."""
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
