"""Grades the completions in a file of rows, for `rlrun grade`."""

import copy
import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from orchestrator.config.environment import EnvironmentConfig, RowsConfig
from orchestrator.config.kind import Needs
from orchestrator.config.rollout import DEFAULT_CONCURRENCY
from orchestrator.config.run import Config
from orchestrator.config.section import ImageColumns
from orchestrator.data.image_reader import with_images
from orchestrator.data.mapping import RowMapper
from orchestrator.data.messages import MessageError, read_messages, whole_text
from orchestrator.data.prompts import PROMPT_COLUMNS, PromptBuilder, without_started_reply
from orchestrator.data.readers import ParsedRow, RowReader
from orchestrator.data.row_images import row_images
from orchestrator.data.rows import (
    ABSENT,
    MappedRow,
    Row,
    column_value,
    list_columns,
    parse_row,
    row_to_json,
)
from orchestrator.environments.evaluation_sets import require_graders
from orchestrator.errors import InputError, did_you_mean
from orchestrator.graders.base import TaskAttempt
from orchestrator.graders.failures import grade_all
from orchestrator.graders.gold import gold_columns
from orchestrator.graders.local_models import LocalModels, device_without_policy
from orchestrator.graders.weighted import WeightedGraders
from orchestrator.images.messages import with_pieces
from orchestrator.records import (
    Attempt,
    Grade,
    Message,
    Task,
    TrainerState,
    settle_failures,
)
from orchestrator.rollout.chat_model import cut_at_stop
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.store.inputs import input_files
from orchestrator.store.outputs import require_resolved
from orchestrator.thinking import whole_reply

log = logging.getLogger(__name__)

DROPPED = "the environment's `map` drops this row"
REPLY_COLUMNS = ("completion", "completion_tokens", "completion_ids", "reasoning_content")


async def grade_rows(config: Config, rows: Path, environment_name: str | None) -> list[Grade]:
    """Grades each row's `completion`, for `rlrun grade`. A malformed file is refused before any
    row is graded. A reply that fails gets the lower of 0 and the lowest reward in the file."""
    require_graders(environment := _choose_environment(config, environment_name))
    if environment.has_own_reward:
        log.warning(
            "`%s` gives its own reward only in an episode, so these are its graders' scores alone",
            environment.label,
        )
    require_resolved(Needs.union(each.needs for each in environment.graders))
    prompts = PromptBuilder(*environment.prompt_templates, environment.may_continue_replies)
    table = RowReader(rows, ["completion", *prompts.columns, *gold_columns(environment.graders)])
    tasks = _tasks(table, environment)
    stop, is_csv = config.rollout.stop, table.format == "csv"
    attempts = [_attempt(task, prompts, is_csv, stop) for task in tasks if task]
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(LocalModels(device_without_policy(config.compute)).shared())
        sandboxes = SandboxPool(config.sandbox, [rows, *input_files(config)])
        stack.push_async_callback(sandboxes.close)
        graders = WeightedGraders(environment.graders, sandboxes)
        stack.push_async_callback(graders.close)
        graders.read_columns(lambda: (task for task, _ in attempts))
        await graders.start()
        width = min(len(attempts), config.rollout.concurrency or DEFAULT_CONCURRENCY)
        grades = await grade_all(lambda pair: graders.grade(*pair), attempts, width)
        if graders.grades_groups:
            state = TrainerState.for_evaluation(config.last_rl_stage.settings.training.steps)
            grades = await _with_group_grades(graders, attempts, grades, state)
    settled = iter(settle_failures(grades))
    return [next(settled) if task else Grade.error(DROPPED) for task in tasks]


async def _with_group_grades(
    graders: WeightedGraders, attempts: list[TaskAttempt], grades: list[Grade], state: TrainerState
) -> list[Grade]:
    """Rows that differ only in their replies form a group."""
    groups = defaultdict(list)
    for position, (task, _) in enumerate(attempts):
        columns = {name: value for name, value in task.row.items() if name not in REPLY_COLUMNS}
        groups[json.dumps(columns, sort_keys=True, default=repr)].append(position)
    attempts = [
        (task, replace(attempt, trainer_state=state, grade=grade))
        for (task, attempt), grade in zip(attempts, grades, strict=True)
    ]
    added = await graders.grade_groups([[attempts[n] for n in own] for own in groups.values()])
    by_position = dict(zip(chain(*groups.values()), added, strict=True))
    return [grade.joined(by_position[position]) for position, grade in enumerate(grades)]


def _tasks(table: RowReader, environment: EnvironmentConfig) -> list[Task | None]:
    """None stands for a row that the map drops."""
    rows: list[ParsedRow | None] = list(given := list(table))
    images = ImageColumns.of(None, PROMPT_COLUMNS)
    if isinstance(environment, RowsConfig):
        rows = _mapped(table, given, environment.map) if environment.map else rows
        images = environment.image_columns
    kept = list(filter(None, rows))
    if images.named and all(column_value(each.row, images.named) is ABSENT for each in kept):
        log.warning("%s has no column `%s`, so no grader sees an image", table.source, images.named)
        images = images._replace(named=None)
    images = images._replace(of_messages=(*images.of_messages, "completion"))
    read = iter(list(with_images(_ReadRows(table, kept), images)))
    return [
        Task(str(index), next(read).row, table.origin(each.number)) if each else None
        for index, each in enumerate(rows)
    ]


def _mapped(table: RowReader, given: list[ParsedRow], map_path: str) -> list[ParsedRow | None]:
    """A reply that the file has is graded as it is, even if the map writes a column of that
    name."""
    columns = (column for each in given for column in each.row)
    with RowMapper(map_path, columns, table.source) as mapper:
        texts = [
            mapper.apply(each.text, index, table.origin(each.number))
            for index, each in enumerate(given)
        ]
    if not any(texts):
        raise InputError(f"{table.source}: the map `{mapper.name}` drops every row")

    def parsed(raw: ParsedRow, text: str) -> ParsedRow:
        reply = {name: raw.row[name] for name in REPLY_COLUMNS if name in raw.row}
        row = MappedRow(parse_row(text) | reply, written=frozenset(mapper.written))
        return ParsedRow(raw.number, row_to_json(row), row)

    return [parsed(raw, text) if text else None for raw, text in zip(given, texts, strict=True)]


class _ReadRows(RowReader):
    """Rows that have been read and mapped, for a reader of their images."""

    def __init__(self, table: RowReader, rows: list[ParsedRow]) -> None:
        super().__init__(table.source)
        self.format, self._rows = table.format, rows

    def scan(self) -> Iterator[ParsedRow]:
        return iter(self._rows)


def _choose_environment(config: Config, name: str | None) -> EnvironmentConfig:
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
    given: Task, prompts: PromptBuilder, is_csv: bool, stop: list[str]
) -> tuple[Task, Attempt]:
    row = copy.copy(given.row)
    assert isinstance(row, Row)
    *earlier, reply = _completion_messages(row, given, is_csv)
    ids = _completion_ids(row, given)
    tokens = row.pop("completion_tokens", None if ids is None else len(ids))
    if isinstance(tokens, str) and re.fullmatch(r"\s*\d{1,18}\s*", tokens):
        tokens = int(tokens)
    if tokens is not None and (type(tokens) is not int or tokens < 0):
        raise InputError(f"{given.origin}: `completion_tokens` must be a count, not {tokens!r:.80}")
    task = Task(given.id, row, given.origin)
    try:
        messages = prompts.messages(task)
    except InputError:  # most graders need no prompt, so a row may leave its columns out
        messages = [with_pieces({"role": "user"}, own)] if (own := row_images(row)) else []
    prompt, text = without_started_reply(messages), reply["content"]
    start = whole_text(messages[-1]) if prompt != messages and not earlier else ""
    text = cut_at_stop(text.removeprefix(start), stop, kept=stop, start=start).removeprefix(start)
    completion, thinking = whole_reply(text, reply.get("reasoning_content", ""), start)
    apart = {"reasoning_content": thinking} if thinking else {}
    said = [*prompt, *earlier, reply | {"content": completion} | apart]
    return task, Attempt(
        completion,
        said,
        tokens,
        seed=int(given.id),
        token_ids=ids,
        prompt_length=len(prompt),
        is_conversational=_is_conversational(given, prompts),
    )


def _is_conversational(given: Task, prompts: PromptBuilder) -> bool:
    """In a row without a prompt, the form of the completion decides."""
    try:
        return prompts.is_conversational(given)
    except InputError:
        return isinstance(given.row.get("completion"), list | dict)


def _completion_ids(row: Row, given: Task) -> list[int] | None:
    ids = row.pop("completion_ids", None)
    if isinstance(ids, str) and re.fullmatch(r"\s*\[[\d\s,]*\]\s*", ids):  # as CSV has it
        ids = [int(each) for each in re.findall(r"\d{1,18}", ids)]
    if ids is None or (isinstance(ids, list) and all(type(each) is int for each in ids)):
        return ids
    problem = f"`completion_ids` must be a list of token ids, not {ids!r:.80}"
    raise InputError(f"{given.origin}: {problem}")


def _completion_messages(row: Row, given: Task, is_csv: bool) -> list[Message]:
    """Takes the reply out of a row. It is text, content parts, or messages that end in a reply."""
    value, thinking = row.pop("completion", ABSENT), row.get("reasoning_content")
    if value is None and (is_csv or thinking):  # CSV has no other way to write an empty reply
        value = ""
    if not isinstance(value, str | list | dict):
        raise InputError(
            f"{given.origin}: needs the reply as text in `completion`; "
            f"the row has {list_columns(given.row)}"
        )
    listed: list[Any] = value if isinstance(value, list) else [value]
    if not listed or not all(isinstance(each, dict) and "role" in each for each in listed):
        listed = [{"role": "assistant", "content": value}]
    if thinking:
        listed = [*listed[:-1], listed[-1] | {"reasoning_content": thinking}]
    try:
        messages = read_messages(listed, path="completion")
    except MessageError as error:
        raise InputError(f"{given.origin}: {error}") from None
    if messages[-1]["role"] != "assistant":
        raise InputError(
            f"{given.origin}: the last message of `completion` must be the assistant's"
        )
    return messages
