"""Tasks from a user's files and data sets."""

from array import array
from collections.abc import Sequence

from orchestrator.config.environment import DatasetConfig
from orchestrator.environments.prompts import Prompter, fingerprint
from orchestrator.environments.split import NOTHING_TO_HOLD_OUT, hold_out
from orchestrator.environments.task_list import RowStore, TaskList
from orchestrator.errors import InputError
from orchestrator.grading.gold import gold_columns
from orchestrator.records import Task
from orchestrator.tables.reader import Table

ID_COLUMNS = ("task_id", "id")


def dataset_tasks(
    config: DatasetConfig, prompter: Prompter
) -> tuple[Sequence[Task], Sequence[Task]]:
    """The tasks to train on and those to evaluate on."""
    columns = [*prompter.columns, *gold_columns(config.graders)]
    if config.eval:
        train = _read(Table(config.train, columns), "train")[0] if config.train else ()
        return train, _read(Table(config.eval, columns), "eval")[0]
    if not config.train:
        return (), ()
    tasks, prompts = _read(Table(config.train, columns), "train", prompter)
    kept, held_out = hold_out(prompts, config.held_out)
    if not held_out:
        raise InputError(f"{config.train}: {NOTHING_TO_HOLD_OUT}")
    return TaskList(tasks.store, kept), TaskList(tasks.store, held_out)


def _read(
    table: Table, split: str, prompter: Prompter | None = None
) -> tuple[TaskList, Sequence[int]]:
    """The tasks and, given a prompter, the fingerprints of their prompts."""
    store, prompts = RowStore(table, split), array("q")
    ids = {column: array("q") for column in ID_COLUMNS}
    for record in table:
        store.add(record)
        for column in tuple(ids):
            if isinstance(own := record.row.get(column), str | int):
                ids[column].append(hash(str(own)))
            else:
                del ids[column]
        if prompter:
            task = Task("", record.row, table.origin(record.number))
            prompts.append(fingerprint(prompter.messages(task)))
    store.id_column = next((name for name in ids if len(set(ids[name])) == len(store)), None)
    return TaskList(store, range(len(store))), prompts
