"""Tasks from a user's files and data sets."""

from collections.abc import Sequence

from orchestrator.config.environment import RowsConfig
from orchestrator.config.environments.prompted import DatasetConfig
from orchestrator.data.fingerprints import (
    Fingerprint,
    Fingerprinter,
    prompt_fingerprint,
    row_fingerprint,
)
from orchestrator.data.prompts import PromptBuilder, RowError
from orchestrator.data.readers import RowReader
from orchestrator.data.splits import NO_EARLIER_SPLIT, NOTHING_TO_HOLD_OUT, EarlierSplit, split_rows
from orchestrator.data.tasks import RowStore, TaskList
from orchestrator.errors import InputError
from orchestrator.graders.gold import gold_columns
from orchestrator.records import Task


def dataset_tasks(
    config: DatasetConfig, prompter: PromptBuilder
) -> tuple[Sequence[Task], Sequence[Task]]:
    def identify(task: Task) -> Fingerprint:
        try:
            return prompt_fingerprint(task, prompter)
        except RowError:
            if not config.eval:  # the split takes every row's prompt
                raise
            return row_fingerprint(task)  # preflight names the row, if the run uses it

    return row_tasks(config, [*prompter.columns, *gold_columns(config.graders)], identify)


def row_tasks(
    config: RowsConfig, columns: Sequence[str] = (), identify: Fingerprinter = row_fingerprint
) -> tuple[Sequence[Task], Sequence[Task]]:
    """The tasks to train on and those to evaluate on. `columns` are those that will be read."""
    train = None
    if config.train:
        train = RowStore(
            RowReader(config.train, columns), "train", identify, is_split=not config.eval
        )
    if config.eval:
        held_out = RowStore(RowReader(config.eval, columns), "eval", identify)
        return TaskList.whole(train) if train else (), TaskList.whole(held_out)
    return split_tasks(train, config) if train else ((), ())


def split_tasks(
    store: RowStore, config: RowsConfig, earlier: EarlierSplit = NO_EARLIER_SPLIT
) -> tuple[TaskList, TaskList]:
    train, held_out = split_rows(store.fingerprints, config.held_out, earlier)
    if not held_out:
        raise InputError(f"{config.train}: {NOTHING_TO_HOLD_OUT}")
    return TaskList(store, train), TaskList(store, held_out)
