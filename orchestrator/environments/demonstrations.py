"""The rows of a supervised stage, and the order in which it meets them."""

import random
from array import array
from collections.abc import Sequence
from functools import lru_cache

from orchestrator.config.data import HubData
from orchestrator.config.stages import SftStage
from orchestrator.environments.prompts import demonstration, fingerprint, opening_of
from orchestrator.environments.split import hold_out_demonstrations
from orchestrator.environments.task_list import RowStore, TaskList
from orchestrator.records import Task
from orchestrator.seeding import derive_seed
from orchestrator.tables.reader import Table


class Demonstrations:
    def __init__(self, stage: SftStage) -> None:
        assert stage.data
        store, prompts = _read(stage.data)
        kept, held_out = hold_out_demonstrations(prompts, stage)
        self.train, self.validation = TaskList(store, kept), TaskList(store, held_out)
        if stage.validation_data:
            store, _ = _read(stage.validation_data)
            self.validation = TaskList(store, range(len(store)))
        self.steps_per_epoch = stage.steps_per_epoch(len(self.train))
        self._batch_size = stage.batch_size

    def batch(self, step: int, seed: int) -> list[Task]:
        """An epoch has each row once, so its last batch may be smaller."""
        epoch, number = divmod(step - 1, self.steps_per_epoch)
        order, start = _order(len(self.train), derive_seed(seed, epoch)), number * self._batch_size
        return [self.train[index] for index in order[start : start + self._batch_size]]


@lru_cache(maxsize=1)
def _order(rows: int, seed: int) -> Sequence[int]:
    return array("q", random.Random(seed).sample(range(rows), rows))


def _read(source: str | HubData) -> tuple[RowStore, Sequence[int]]:
    table = Table(source, ["messages"])
    store, prompts = RowStore(table, "sft"), array("q")
    for record in table:
        store.add(record)
        messages = demonstration(Task("", record.row, table.origin(record.number)))
        prompts.append(fingerprint(opening_of(messages)))
    return store, prompts
