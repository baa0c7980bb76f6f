"""Grades replies without a model: those in a file, or those that a run has saved."""

import copy
import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from orchestrator.config.algorithm import OverlongPenalty
from orchestrator.config.environment import EnvironmentConfig, RowsConfig
from orchestrator.config.kind import Needs
from orchestrator.config.rollout import DEFAULT_CONCURRENCY
from orchestrator.config.run import Config
from orchestrator.config.section import ImageColumns
from orchestrator.config.settings import Settings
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
from orchestrator.environments.base import Environment
from orchestrator.environments.evaluation_sets import require_graders
from orchestrator.environments.grading import build_environment
from orchestrator.environments.prompted import SavedTaskIndex
from orchestrator.errors import InputError, did_you_mean
from orchestrator.graders.base import TaskAttempt
from orchestrator.graders.failures import grade_all
from orchestrator.graders.gold import gold_columns
from orchestrator.graders.local_models import LocalModels, device_without_policy
from orchestrator.graders.weighted import WeightedGraders
from orchestrator.heartbeat import beat
from orchestrator.images.files import ImageError, file_content
from orchestrator.images.messages import images_in, with_pieces
from orchestrator.records import (
    OVERLONG_PENALTY,
    Attempt,
    Grade,
    Image,
    Message,
    Rollout,
    Segment,
    Task,
    TrainerState,
    rounded_sum,
    settle_failures,
)
from orchestrator.reporting.rollouts import Regraded
from orchestrator.rollout.chat_model import cut_at_stop
from orchestrator.rollout.grading import EndedGroup, add_group_grades, graded
from orchestrator.rollout.overlong_penalty import penalize_overlong
from orchestrator.runtime.concurrency import PausableTimeout
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.seeding import derive_seed
from orchestrator.store.inputs import input_files
from orchestrator.store.outputs import require_resolved
from orchestrator.store.results import Line
from orchestrator.thinking import whole_reply

log = logging.getLogger(__name__)

GRADED_LIVE = "the environment grades its episodes while they run"
DROPPED = "the environment's `map` drops this row"
REPLY_COLUMNS = ("completion", "completion_tokens", "completion_ids", "reasoning_content")
ORIGIN_KEYS = ("set", "stage", "step", "group", "sample", "environment", "task_id")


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


@dataclass(frozen=True)
class RegradeSettings:
    """How to regrade the rollouts of one environment, in one stage or evaluation set."""

    environment: EnvironmentConfig
    """The run's tasks with the new graders. No episode is opened."""
    is_training: bool
    sampled_under: Settings
    graded_under: Settings
    penalty: OverlongPenalty | None
    max_steps: int
    """The length of the rollouts' stage or, for an evaluation, of the last RL stage."""
    read_step: Callable[[Line], Iterable[Line]] = lambda _: ()
    """Gives all the saved rollouts of a rollout's step."""


async def regrade_rollouts(
    rollouts: Iterator[Line],
    settings_of: Callable[[Line], RegradeSettings | None],
    hidden: Sequence[Path],
    report: Callable[[Regraded], None],
) -> None:
    """Grades saved rollouts again, and reports each in order. `settings_of` returns None for those
    that cannot be regraded. `hidden` lists the paths that sandboxes must not see."""
    regraders: dict[tuple[str | None, ...], _Regrader | None] = {}

    async with _Environments(hidden) as environments:
        # A failed reply gets the lowest score of its step or evaluation, so each is one batch.
        for _, lines in groupby(rollouts, itemgetter("set", "stage", "step")):
            batch, results = list(lines), dict[int, Grade | str]()
            for source in dict.fromkeys(map(_source, batch)):
                own = {n: saved for n, saved in enumerate(batch) if _source(saved) == source}
                if source not in regraders:
                    settings = settings_of(next(iter(own.values())))
                    regraders[source] = (
                        _Regrader(settings, await environments.started(settings))
                        if settings
                        else None
                    )
                regrader = regraders[source]
                results |= (
                    await regrader.grade(own) if regrader else dict.fromkeys(own, GRADED_LIVE)
                )
            for position, saved in enumerate(batch):
                origin, old = {key: saved[key] for key in ORIGIN_KEYS}, Grade(**saved["grade"])
                origin["seat"] = saved.get("seat")
                if isinstance(result := results[position], str):
                    report(Regraded(**origin, old=old, new=None, skipped=result))
                else:
                    report(Regraded(**origin, old=old, new=result))


def _source(saved: Line) -> tuple[str | None, ...]:
    return saved["set"], None if saved["set"] else saved["stage"], saved["environment"]


def _group_of(saved: Line) -> tuple[int, str | None]:
    """Each seat's rollouts are a group of their own."""
    return saved["group"], saved.get("seat")


def _starts_with(saved: list[Message], prompt: list[Message]) -> bool:
    """An older run saved its prompts as their rows had them."""
    try:
        return read_messages(saved[: len(prompt)]) == prompt
    except MessageError:
        return False


class _Environments(AsyncExitStack):
    """Builds each distinct environment and sandbox pool once, and closes them on exit."""

    def __init__(self, hidden: Sequence[Path]) -> None:
        super().__init__()
        self._hidden = hidden
        self._sandbox_pools: dict[str, SandboxPool] = {}
        self._built: dict[str, Environment] = {}

    async def started(self, settings: RegradeSettings) -> Environment:
        config, sandbox = settings.environment, settings.graded_under.sandbox
        if (pool := repr(sandbox)) not in self._sandbox_pools:
            self._sandbox_pools[pool] = SandboxPool(sandbox, self._hidden)
            self.push_async_callback(self._sandbox_pools[pool].close)
        if (key := repr((config, sandbox))) not in self._built:
            self._built[key] = environment = build_environment(config, self._sandbox_pools[pool])
            self.push_async_callback(environment.close)
            if not (environment.train_tasks or environment.eval_tasks):  # it has yet to load them
                await environment.start()
            if environment.graders:
                self.push_async_callback(environment.graders.close)
                await environment.graders.start()
        return self._built[key]


class _Regrader:
    def __init__(self, settings: RegradeSettings, environment: Environment) -> None:
        self._settings = settings
        self._environment = environment
        self._tasks = SavedTaskIndex(environment, settings.is_training)
        self._is_readable = cache(_is_readable)

    async def grade(self, batch: dict[int, Line]) -> dict[int, Grade | str]:
        """Returns each rollout's new grade, or the reason why it cannot be graded."""
        graders, wanted = self._environment.graders, list(batch)
        if graders and graders.has_relative and self._settings.is_training:
            batch = batch | self._rest_of_groups(list(batch.values()))
        found = {position: self._episode(saved) for position, saved in batch.items()}
        skipped = {position: each for position, each in found.items() if isinstance(each, str)}
        episodes = {position: each for position, each in found.items() if isinstance(each, tuple)}
        width = self._settings.graded_under.rollout.concurrency or DEFAULT_CONCURRENCY
        grades = await grade_all(lambda each: self._grade(*each), list(episodes.values()), width)
        rollouts = [rollout for rollout, _, _ in episodes.values()]
        for rollout, grade in zip(rollouts, grades, strict=True):
            rollout.grade = grade
        await add_group_grades(self._environment, self._groups(batch, episodes))
        if penalty := self._settings.penalty:
            limit = self._settings.sampled_under.rollout.max_new_tokens
            for rollout in rollouts:
                penalize_overlong(rollout, penalty, limit)
        grades = [rollout.grade for rollout in rollouts]
        results: dict[int, Grade | str] = {
            **skipped,
            **dict(zip(episodes, settle_failures(grades), strict=True)),
        }
        return {position: results[position] for position in wanted}

    def _rest_of_groups(self, selected: list[Line]) -> dict[int, Line]:
        """A relative score needs the whole group, whichever of its rollouts were asked for."""
        groups = set(map(_group_of, selected))
        known = {(_group_of(each), each["sample"]) for each in selected}
        mates = (e for e in self._settings.read_step(selected[0]) if _group_of(e) in groups)
        rest = (each for each in mates if (_group_of(each), each["sample"]) not in known)
        return {-number: each for number, each in enumerate(rest, 1)}

    def _episode(self, saved: Line) -> tuple[Rollout, Task, int] | str:
        beat()
        if not saved["turns"]:
            return "there is no reply"
        if saved.get("failed_operation") not in (None, "grade"):
            return "the episode was interrupted"
        if not all(map(self._is_readable, images_in(saved["messages"]))):
            return "an image is missing from the run folder, or damaged"
        if not (task := self._tasks.find(saved["task_id"], saved["messages"])):
            return "the task is no longer in the data"
        environment, rollout = self._environment, Rollout.from_saved(saved)
        initial = None
        if not self._settings.environment.has_own_reward:
            initial = environment.check_task(task)
        elif saved.get("failed_operation") and not rollout.own_grade:
            return "the environment gave no reward of its own"
        else:
            rollout.own_grade = rollout.own_grade or _ungraded(rollout)
        if environment.graders:
            environment.graders.check_task(task)
        if initial and not _starts_with(saved["messages"], without_started_reply(initial.messages)):
            return "the task's row no longer gives the same prompt"
        if (group_seed := self._group_seed(saved)) is None:
            return "the run had another seed at the time"
        return rollout, task, group_seed

    def _groups(
        self, batch: dict[int, Line], episodes: dict[int, tuple[Rollout, Task, int]]
    ) -> list[EndedGroup]:
        members, groups = defaultdict[tuple[int, str | None], list[Rollout]](list), {}
        for position in sorted(episodes, key=lambda n: (batch[n]["group"], batch[n]["sample"])):
            rollout, task, seed = episodes[position]
            saved = batch[position]
            rollout.segments = [Segment(**each | {"images": []}) for each in saved["segments"]]
            (own := members[key := _group_of(saved)]).append(rollout)
            groups[key] = EndedGroup(
                task, seed, self._trainer_state(saved), own, not self._settings.is_training
            )
        return list(groups.values())

    def _trainer_state(self, saved: Line) -> TrainerState:
        if not self._settings.is_training:
            return TrainerState.for_evaluation(self._settings.max_steps)
        is_generated = "replies" in saved  # its `step` only numbers a chunk of samples
        return TrainerState(0 if is_generated else saved["step"] - 1, self._settings.max_steps)

    def _group_seed(self, saved: Line) -> int | None:
        """Finds the seed of the rollout's group, which is not saved. The right candidate is the one
        from which the rollout's own seed derives."""
        seed, task = self._settings.sampled_under.seed, (saved["environment"], saved["task_id"])
        names: list[tuple[int | str, ...]]
        if self._settings.is_training:
            repeats = range(1, saved["group"] + 2)  # a task may come several times in a step
            names = [(saved["stage"], saved["step"], *task, n) for n in repeats]
            names.append((saved["stage"], *task))  # a stage that generates takes each task once
        else:
            names = [("eval", *task)]
        seeds = (derive_seed(own, *each) for each in names for own in (seed, 0))  # 0 if greedy
        return next((s for s in seeds if derive_seed(s, saved["sample"]) == saved["seed"]), None)

    async def _grade(self, rollout: Rollout, task: Task, group_seed: int) -> Grade:
        own = rollout.own_grade or Grade(0.0)
        if not (graders := self._environment.graders):
            return replace(own, is_skipped=False)
        timeout_s = self._settings.graded_under.rollout.timeout_s
        try:
            async with PausableTimeout(timeout_s).running():
                return await graded(graders, task, group_seed, rollout, own)
        except TimeoutError:
            return Grade.error(f"over rollout.timeout_s ({timeout_s:g})")


def _is_readable(image: Image) -> bool:
    try:
        return bool(file_content(image))
    except ImageError:
        return False


def _ungraded(rollout: Rollout) -> Grade:
    """The environment's own grade of a rollout that had no graders. The saved one may include the
    overlong penalty, or be the lowest of its batch."""
    grade, parts = rollout.grade, dict(rollout.grade.components)
    penalty = parts.pop(OVERLONG_PENALTY, 0.0)
    if grade.status == "failed":
        earned = sum(turn.reward for turn in rollout.turns)
        return replace(grade, reward=min(earned, 0.0), components={})
    reward = None if grade.reward is None else rounded_sum([grade.reward, -penalty])
    return replace(grade, reward=reward, components=parts)
