"""Tasks from a user's files and data sets."""

from collections.abc import Sequence

from orchestrator.config.environments.prompted import DatasetConfig
from orchestrator.data.fingerprints import (
    Fingerprint,
    prompt_fingerprint,
    row_fingerprint,
)
from orchestrator.data.prompts import PromptBuilder, RowError
from orchestrator.data.tasks import row_tasks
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
