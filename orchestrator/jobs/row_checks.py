"""Puts every row of a run through the tokenizer and the graders."""

import logging
import math
import sys
from collections.abc import Awaitable, Callable, Sequence
from itertools import takewhile

from orchestrator.environments.fingerprints import row_fingerprint
from orchestrator.environments.protocol import Environment
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.jobs.players import episode_rules
from orchestrator.jobs.prompt_fit import require_known
from orchestrator.jobs.subjects import subject_of
from orchestrator.jobs.workspace import Workspace
from orchestrator.planning.plan import Job
from orchestrator.processes.clock import Allowance
from orchestrator.processes.tasks import map_concurrently
from orchestrator.records import Task
from orchestrator.rollout.demonstration import encode_demonstration
from orchestrator.rollout.episode import Rules
from orchestrator.wording import counted

log = logging.getLogger(__name__)

MAX_FAULTS = 10

Prompts = list[int]
"""A hash of each prompt's ids."""


class RowChecks:
    def __init__(self) -> None:
        self.faults: list[str] = []
        self._trained_on: set[int] = set()
        self._evaluated: dict[str, Prompts] = {}
        self._checked: dict[object, Prompts] = {}

    async def check(self, job: Job, workspace: Workspace) -> None:
        for environment in workspace.environments if job.kind == "rl" else ():
            rules = episode_rules(workspace, workspace.config.rollout)
            tasks = environment.train_tasks
            self._trained_on.update(await self._tasks(workspace, environment, tasks, rules))
            log.info("%s: %s to train on", environment.name, counted(len(tasks), "task"))
        if job.kind == "sft":
            data = workspace.demonstrations
            self._trained_on.update(await self._demonstrations(workspace, data.train))
            await self._demonstrations(workspace, data.validation)
            rows = counted(len(data.train), "row")
            log.info("%s: %s to train on, %d to validate on", job.name, rows, len(data.validation))
        for held_out in workspace.held_out_sets if job.sets else ():
            if (name := job.sets.get(held_out.name)) and name not in self._evaluated:
                rules, tasks = episode_rules(workspace, held_out.measurement), held_out.tasks
                if not tasks:
                    raise InputError(f"`skip` leaves no task of `{name}` to evaluate on; lower it")
                prompts = await self._tasks(workspace, held_out.environment, tasks, rules)
                self._evaluated[name] = prompts
                log.info("%s: %s to evaluate on", name, counted(len(tasks), "task"))

    def warn_of_leaks(self) -> None:
        for name, prompts in self._evaluated.items():
            if leaked := sum(prompt in self._trained_on for prompt in prompts):
                log.warning("%d prompts of %s are also trained on, so not held out", leaked, name)

    async def _tasks(
        self, workspace: Workspace, environment: Environment, tasks: Sequence[Task], rules: Rules
    ) -> Prompts:
        fitting = subject_of(workspace).prompt_check(rules)

        async def check(task: Task) -> int:
            if not (opening := environment.check(task)):
                await _rehearse_in_time(environment, task, rules.timeout_s)
                opening = environment.check(task)  # which a rehearsal may have shown
                ids = fitting(opening, task) if opening else []
            else:
                ids = fitting(opening, task)
                await environment.rehearse(task)
            return row_fingerprint(task.row) if environment.has_hidden_state else hash(tuple(ids))

        key = id(environment), tasks[0].id, len(tasks), fitting
        if key not in self._checked:  # stages often share their tasks
            await environment.start()
            self._checked[key] = await self._each(
                check,
                tasks[: environment.tasks_to_check],
                min(workspace.sandboxes.concurrency, environment.capacity or sys.maxsize),
            )
        return self._checked[key]

    async def _demonstrations(self, workspace: Workspace, rows: Sequence[Task]) -> Prompts:
        ((_, stage),) = workspace.config.sft_stages
        limit = min(stage.max_tokens or math.inf, workspace.context_length)
        what = "the stage's max_tokens" if limit == stage.max_tokens else "the model's context"

        async def check(row: Task) -> int:
            segments = encode_demonstration(workspace.chat, row).segments
            for ids in (segment.token_ids for segment in segments):
                require_known(ids, workspace.vocabulary_size, row)
                if len(ids) > limit:
                    raise InputError(
                        f"{row.origin}: the row has {len(ids)} tokens, more than {what} ({limit})"
                    )
            return hash(tuple(segments[0].prompt_token_ids))

        return await self._each(check, rows, width=1)

    async def _each(
        self, check: Callable[[Task], Awaitable[int]], tasks: Sequence[Task], width: int
    ) -> Prompts:
        async def noting_faults(task: Task) -> int | None:
            beat()
            try:
                return await check(task)
            except InputError as error:
                self.faults.append(str(error))
                return None

        unchecked = takewhile(lambda _: len(self.faults) < MAX_FAULTS, tasks)
        prompts = await map_concurrently(noting_faults, unchecked, width)
        if len(self.faults) >= MAX_FAULTS:
            lines = [*dict.fromkeys(self.faults), "(the rows after these were not checked)"]
            raise InputError("\n".join(lines))
        return [prompt for prompt in prompts if prompt is not None]


async def _rehearse_in_time(environment: Environment, task: Task, timeout_s: float) -> None:
    try:
        async with Allowance(timeout_s).running():
            await environment.rehearse(task)
    except TimeoutError:
        late = f"rollout.timeout_s ({timeout_s:g})"
        raise InputError(
            f"{task.origin}: `{environment.name}` did not open within {late}"
        ) from None
