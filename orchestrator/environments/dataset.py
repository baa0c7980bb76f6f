"""Tasks from a user's files and data sets."""

from array import array
from collections.abc import Callable, Sequence

from orchestrator.config.environments.base import RowsConfig
from orchestrator.config.environments.prompted import DatasetConfig
from orchestrator.environments.fingerprints import ID_COLUMNS, fingerprint, row_fingerprint
from orchestrator.environments.prompts import Prompter
from orchestrator.environments.split import NOTHING_TO_HOLD_OUT, hold_out
from orchestrator.environments.task_list import RowStore, TaskList
from orchestrator.errors import InputError
from orchestrator.grading.gold import gold_columns
from orchestrator.records import Task
from orchestrator.tables.reader import Table

Identify = Callable[[Task], int]


def dataset_tasks(
    config: DatasetConfig, prompter: Prompter
) -> tuple[Sequence[Task], Sequence[Task]]:
    columns = [*prompter.columns, *gold_columns(config.graders)]
    return row_tasks(config, columns, lambda task: fingerprint(prompter.messages(task)))


def row_tasks(
    config: RowsConfig,
    columns: Sequence[str] = (),
    identify: Identify = lambda task: row_fingerprint(task.row),
) -> tuple[Sequence[Task], Sequence[Task]]:
    """The tasks to train on and those to evaluate on. `columns` are those that will be read."""
    if config.eval:
        train = _read(Table(config.train, columns), "train")[0] if config.train else ()
        return train, _read(Table(config.eval, columns), "eval")[0]
    if not config.train:
        return (), ()
    tasks, prompts = _read(Table(config.train, columns), "train", identify)
    kept, held_out = hold_out(prompts, config.held_out)
    if not held_out:
        raise InputError(f"{config.train}: {NOTHING_TO_HOLD_OUT}")
    return TaskList(tasks.store, kept), TaskList(tasks.store, held_out)


def _read(
    table: Table, split: str, identify: Identify | None = None
) -> tuple[TaskList, Sequence[int]]:
    """The tasks and, if asked, their fingerprints."""
    store, prompts = RowStore(table, split), array("q")
    ids = {column: array("q") for column in ID_COLUMNS}
    for record in table:
        store.add(record)
        for column in tuple(ids):
            if isinstance(own := record.row.get(column), str | int):
                ids[column].append(hash(str(own)))
            else:
                del ids[column]
        if identify:
            prompts.append(identify(Task("", record.row, table.origin(record.number))))
    store.id_column = next((name for name in ids if len(set(ids[name])) == len(store)), None)
    return TaskList(store, range(len(store))), prompts
