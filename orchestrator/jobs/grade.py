"""Grades given completions, with no model."""

import asyncio
from contextlib import closing
from pathlib import Path

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.run import GradingConfig
from orchestrator.environments.jsonl import read_rows
from orchestrator.environments.prompts import Prompter
from orchestrator.errors import InputError, did_you_mean
from orchestrator.grading.gold import list_columns
from orchestrator.grading.rubric import Rubric
from orchestrator.records import Attempt, Grade, Task


async def grade_rows(
    config: GradingConfig, rows: Path, environment_name: str | None
) -> list[Grade]:
    """A grade per row, in order. A malformed file is refused before any is graded."""
    environment = _choose(config, environment_name)
    prompter = Prompter(environment.prompt, environment.system)
    attempts = [
        _attempt(Task(str(index), row, origin), prompter)
        for index, (origin, row) in enumerate(read_rows(rows))
    ]
    grades: list[Grade] = []
    width = config.rollout.concurrency
    with closing(Rubric(environment.graders)) as rubric:
        for start in range(0, len(attempts), width):
            pending = (rubric.grade(*pair) for pair in attempts[start : start + width])
            grades += await asyncio.gather(*pending)
    return grades


def _choose(config: GradingConfig, name: str | None) -> EnvironmentConfig:
    by_name = {environment.label: environment for environment in config.environment}
    if name is None and len(by_name) == 1:
        return config.environment[0]
    if name not in by_name:
        raise InputError(
            f"--environment must name an environment{did_you_mean(name or '', by_name)}"
        )
    return by_name[name]


def _attempt(given: Task, prompter: Prompter) -> tuple[Task, Attempt]:
    row = dict(given.row)
    completion, tokens = row.pop("completion", None), row.pop("completion_tokens", None)
    if not isinstance(completion, str):
        raise InputError(
            f"{given.origin}: needs the reply as text in `completion`; "
            f"the row has {list_columns(given.row)}"
        )
    if tokens is not None and (type(tokens) is not int or tokens < 0):
        raise InputError(f"{given.origin}: `completion_tokens` must be a count, not {tokens!r:.80}")
    task = Task(given.id, row, given.origin)
    try:
        messages = prompter.messages(task)
    except InputError:  # most graders need no prompt, so a row may leave its columns out
        messages = []
    reply = {"role": "assistant", "content": completion}
    return task, Attempt(completion, [*messages, reply], tokens)
