"""Tasks from a user's files."""

import json
import random
from pathlib import Path

from orchestrator.config.environment import DatasetConfig
from orchestrator.environments.jsonl import read_rows
from orchestrator.environments.prompts import Prompter
from orchestrator.errors import InputError
from orchestrator.records import Task
from orchestrator.seeding import derive_seed

ID_COLUMNS = ("task_id", "id")
SPLIT_SEED = 0


def dataset_tasks(config: DatasetConfig, prompter: Prompter) -> tuple[list[Task], list[Task]]:
    """The tasks to train on and those to evaluate on."""
    train = _read_tasks(config.train, "train") if config.train else []
    if config.eval:
        return train, _read_tasks(config.eval, "eval")
    return _hold_out(train, config, prompter) if train else ([], [])


def _read_tasks(file: str, split: str) -> list[Task]:
    placed = read_rows(Path(file))
    ids = [f"{split}-{index}" for index in range(len(placed))]
    for column in ID_COLUMNS:
        own = [str(row[column]) for _, row in placed if isinstance(row.get(column), str | int)]
        if len(set(own)) == len(placed):
            ids = own
            break
    return [Task(id_, row, origin) for id_, (origin, row) in zip(ids, placed, strict=True)]


def _hold_out(
    tasks: list[Task], config: DatasetConfig, prompter: Prompter
) -> tuple[list[Task], list[Task]]:
    """Rows with the same prompt stay on one side. The split has a seed of its own, so that
    runs of different seeds are measured on the same tasks."""
    prompts = [derive_seed(json.dumps(prompter.messages(task))) for task in tasks]
    distinct = list(dict.fromkeys(prompts))
    if len(distinct) < 2:
        raise InputError(
            f"{config.train}: every row gives the same prompt, so none can be held out; "
            "add rows, check `prompt`, or name an `eval` file"
        )
    random.Random(SPLIT_SEED).shuffle(distinct)
    count = min(config.held_out or max(1, len(distinct) // 10), len(distinct) // 2)
    held_out: dict[int, list[Task]] = {prompt: [] for prompt in distinct[:count]}
    train: list[Task] = []
    for prompt, task in zip(prompts, tasks, strict=True):
        held_out.get(prompt, train).append(task)
    return train, [repeats[0] for repeats in held_out.values()]
