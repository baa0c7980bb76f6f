"""Grades given completions, with no model."""

import re
from contextlib import AsyncExitStack
from pathlib import Path

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.run import GradingConfig
from orchestrator.environments.inheritance import require_prompted
from orchestrator.environments.prompts import Prompter
from orchestrator.errors import InputError, did_you_mean
from orchestrator.grading.gold import gold_columns
from orchestrator.grading.rubric import Rubric
from orchestrator.grading.triage import grade_all
from orchestrator.records import Attempt, Grade, Task, settle_failures
from orchestrator.rollout.stops import cut_at_stop
from orchestrator.sandbox.pool import Sandboxes
from orchestrator.store.inputs import input_files
from orchestrator.tables.columns import ABSENT, Row, list_columns
from orchestrator.tables.reader import Table


async def grade_rows(
    config: GradingConfig, rows: Path, environment_name: str | None
) -> list[Grade]:
    """A grade per row, in order. A malformed file is refused before any is graded. A reply that
    fails gets the lower of 0 and the lowest reward in the file."""
    environment = require_prompted(_choose(config, environment_name))
    prompter = Prompter(environment.prompt, environment.system)
    table = Table(rows, ["completion", *prompter.columns, *gold_columns(environment.graders)])
    stop = config.rollout.stop
    attempts = [
        _attempt(Task(str(index), row, table.origin(number)), prompter, table.format == "csv", stop)
        for index, (number, _, row) in enumerate(table)
    ]
    async with AsyncExitStack() as stack:
        sandboxes = Sandboxes(config.sandbox, [rows, *input_files(config)])
        stack.push_async_callback(sandboxes.close)
        rubric = Rubric(environment.graders, sandboxes)
        stack.push_async_callback(rubric.close)
        await rubric.start()
        width = min(len(attempts), config.rollout.concurrency)
        grades = await grade_all(lambda pair: rubric.grade(*pair), attempts, width)
    return settle_failures(grades)


def _choose(config: GradingConfig, name: str | None) -> EnvironmentConfig:
    by_name = {environment.label: environment for environment in config.environment}
    if not by_name:
        raise InputError("the config has no environment, so no graders; add an `[environment]`")
    if name is None and len(by_name) == 1:
        return config.environment[0]
    if name not in by_name:
        raise InputError(
            f"--environment must name an environment{did_you_mean(name or '', by_name)}"
        )
    return by_name[name]


def _attempt(
    given: Task, prompter: Prompter, is_csv: bool, stop: list[str]
) -> tuple[Task, Attempt]:
    row = Row(given.row)
    completion, tokens = row.pop("completion", ABSENT), row.pop("completion_tokens", None)
    if completion is None and is_csv:  # which has no other way to write an empty reply
        completion = ""
    if isinstance(tokens, str) and re.fullmatch(r"\s*\d{1,18}\s*", tokens):
        tokens = int(tokens)
    if not isinstance(completion, str):
        raise InputError(
            f"{given.origin}: needs the reply as text in `completion`; "
            f"the row has {list_columns(given.row)}"
        )
    if tokens is not None and (type(tokens) is not int or tokens < 0):
        raise InputError(f"{given.origin}: `completion_tokens` must be a count, not {tokens!r:.80}")
    completion = cut_at_stop(completion, stop, kept=stop)
    task = Task(given.id, row, given.origin)
    try:
        messages = prompter.messages(task)
    except InputError:  # most graders need no prompt, so a row may leave its columns out
        messages = []
    reply = {"role": "assistant", "content": completion}
    return task, Attempt(completion, [*messages, reply], tokens, seed=int(given.id))
