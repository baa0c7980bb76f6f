"""Puts every row of a run through the tokenizer and the graders."""

import logging
import math
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import TypedDict

from orchestrator.data.tasks import LEFT_OUT_RULE, RowStore, TaskList, max_left_out
from orchestrator.environments.base import Environment, InitialObservation
from orchestrator.environments.prompted import PromptedEnvironment
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.planning.plan import Job
from orchestrator.records import Task
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.runtime.concurrency import PausableTimeout, map_concurrently
from orchestrator.stages.resources import Resources
from orchestrator.stages.sft import SftStage
from orchestrator.validation.prompt_fit import prompt_check, require_known
from orchestrator.wording import counted

log = logging.getLogger(__name__)

MAX_FAULTS = 10


class LeftOut(TypedDict):
    """A row whose gold can't be read, as `run.json` lists it."""

    environment: str
    task_id: str
    origin: str
    reason: str
    row: str
    """A hash of the row, by which a resume knows it."""


class RowChecks:
    def __init__(self, earlier: Sequence[LeftOut] = ()) -> None:
        """What was left out `earlier` is left out again untried, so that a gold which passes only
        now and then can't change the tasks of a resumed run."""
        self.faults: list[str] = []
        self._earlier = {(each["environment"], each["row"]): each for each in earlier}
        self._left_out: dict[RowStore, dict[int, LeftOut]] = defaultdict(dict)
        self._checked: set[object] = set()
        self._evaluated: set[str] = set()

    async def check(self, job: Job, resources: Resources) -> None:
        for environment in resources.environments if job.kind == "rl" else ():
            rules = resources.episode_limits(resources.config.rollout)
            tasks = environment.train_tasks
            unreadable = await self._tasks(resources, environment, tasks, rules)
            if isinstance(tasks, TaskList):
                tasks = environment.train_tasks = tasks.without(unreadable)
                self._checked.add(_work(resources, environment, tasks, rules))
            log.info("%s: %s to train on", environment.name, counted(len(tasks), "task"))
        if job.trains and isinstance(resources.stage, SftStage):
            data = resources.sft_dataset(resources.stage)
            await self._demonstrations(resources, data.train)
            await self._demonstrations(resources, data.validation)
            rows = counted(len(data.train), "row")
            log.info("%s: %s to train on, %d to validate on", job.name, rows, len(data.validation))
        for held_out in resources.eval_sets if job.sets else ():
            if (name := job.sets.get(held_out.name)) and name not in self._evaluated:
                rules, tasks = resources.episode_limits(held_out.measurement), held_out.tasks
                if not tasks:
                    raise InputError(f"`skip` leaves no task of `{name}` to evaluate on; lower it")
                held_out.left_out.update(
                    await self._tasks(resources, held_out.environment, tasks, rules)
                )
                self._evaluated.add(name)
                log.info("%s: %s to evaluate on", name, counted(len(held_out.tasks), "task"))

    def report_left_out(self, notices: Sequence[str]) -> list[LeftOut]:
        """Returns all, and logs the first few that validation's `notices` have not named."""
        found = [own[index] for own in self._left_out.values() for index in sorted(own)]
        found = list({(each["environment"], each["origin"]): each for each in found}.values())
        for each in found[:MAX_FAULTS]:
            if not any(f" {Path(each['origin']).name} is left out" in said for said in notices):
                log.warning("%s is left out: %s", each["origin"], each["reason"])
        if len(found) > MAX_FAULTS:
            log.warning("%d rows are left out in all; run.json lists them", len(found))
        return found

    async def _tasks(
        self,
        resources: Resources,
        environment: Environment,
        tasks: Sequence[Task],
        rules: EpisodeLimits,
    ) -> set[int]:
        """Returns the rows to leave out, by their index in the file."""
        if (work := _work(resources, environment, tasks, rules)) in self._checked:
            return set()  # stages often share their tasks
        self._checked.add(work)
        fitting, unreadable = prompt_check(resources, rules), set[int]()

        async def check(position: int) -> None:
            task = tasks[position]
            if isinstance(tasks, TaskList) and (opening := _known_opening(environment, task)):
                fitting(opening, task)
                index = tasks.indices[position]
                if not await self._is_readable(environment, task, tasks.store, index):
                    unreadable.add(index)
            elif opening := environment.check(task):
                fitting(opening, task)
                await environment.rehearse(task)
            else:
                await _rehearse_in_time(environment, task, rules.timeout_s)
                if opening := environment.check(task):  # which a rehearsal may have shown
                    fitting(opening, task)

        await environment.start()
        width = min(resources.sandboxes.concurrency, environment.capacity or sys.maxsize)
        await self._each(check, len(tasks[: environment.tasks_to_check]), width)
        if isinstance(tasks, TaskList) and 2 * len(unreadable) > len(tasks):
            self._refuse(tasks.store, f"those are most of the tasks of `{environment.name}`")
        return unreadable

    async def _is_readable(
        self, environment: Environment, task: Task, store: RowStore, index: int
    ) -> bool:
        row = f"{store.split}-{store.content_ids[index]:012x}"
        if known := self._earlier.get((environment.name, row)):
            reason = known["reason"]
        else:
            try:
                environment.check(task)
                await environment.rehearse(task)
            except InputError as error:
                if not max_left_out(len(store)):
                    raise
                reason = str(error).removeprefix(f"{task.origin}: ")
            else:
                return True
        self._left_out[store][index] = LeftOut(
            environment=environment.name,
            task_id=task.id,
            origin=task.origin,
            reason=reason,
            row=row,
        )
        return False

    def _refuse(self, store: RowStore, why: str) -> None:
        own = self._left_out[store]
        lines = [f"{own[n]['origin']}: {own[n]['reason']}" for n in sorted(own)[:MAX_FAULTS]]
        count = counted(len(own), "row")
        advice = f"{count} can't be graded, and {why}; check the gold's column and the grader"
        raise InputError("\n".join([*dict.fromkeys(self.faults), *lines, advice]))

    async def _demonstrations(self, resources: Resources, rows: Sequence[Task]) -> None:
        stage = resources.stage
        assert isinstance(stage, SftStage)
        limit = min(stage.max_tokens or math.inf, resources.context_length)
        what = "the stage's max_tokens" if limit == stage.max_tokens else "the model's context"

        async def check(position: int) -> None:
            row = rows[position]
            for segment in stage.encode(row, resources.renderer).segments:
                parts = segment.prompt, segment.response
                ids = [token for part in parts for token in part.text_token_ids("the trainer")]
                require_known(ids, resources.vocabulary_size, row)
                if len(ids) > limit:
                    raise InputError(
                        f"{row.origin}: the row has {len(ids)} tokens, more than {what} ({limit})"
                    )

        await self._each(check, len(rows), width=1)

    async def _each(self, check: Callable[[int], Awaitable[None]], count: int, width: int) -> None:
        async def noting_faults(position: int) -> None:
            beat()
            try:
                await check(position)
            except InputError as error:
                self.faults.append(str(error))

        def may_go_on(_: int) -> bool:
            return len(self.faults) < MAX_FAULTS and not self._files_past_limit()

        await map_concurrently(noting_faults, takewhile(may_go_on, range(count)), width)
        for store in self._files_past_limit():
            self._refuse(store, f"there may be more: {LEFT_OUT_RULE}")
        if len(self.faults) >= MAX_FAULTS:
            lines = [*dict.fromkeys(self.faults), "(the rows after these were not checked)"]
            raise InputError("\n".join(lines))

    def _files_past_limit(self) -> list[RowStore]:
        return [s for s, own in self._left_out.items() if len(own) > max_left_out(len(s))]


def _work(
    resources: Resources, environment: Environment, tasks: Sequence[Task], rules: EpisodeLimits
) -> object:
    return id(environment), tasks[0].id, len(tasks), prompt_check(resources, rules)


def _known_opening(environment: Environment, task: Task) -> InitialObservation | None:
    """Without looking at the gold. A user's own environment has neither before it is played."""
    if isinstance(environment, PromptedEnvironment):
        return environment.opening(task)
    return environment.check(task) if environment.tasks_to_check is None else None


async def _rehearse_in_time(environment: Environment, task: Task, timeout_s: float) -> None:
    try:
        async with PausableTimeout(timeout_s).running():
            await environment.rehearse(task)
    except TimeoutError:
        late = f"rollout.timeout_s ({timeout_s:g})"
        raise InputError(
            f"{task.origin}: `{environment.name}` did not open within {late}"
        ) from None
