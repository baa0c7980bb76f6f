"""Puts every task of a run through the real chat template, the tokenizer and its graders.

`row_scan` has checked what the files alone show. This pass works on the built environments, so it
also covers rows from the hub, seeds and services, and decides which rows the run leaves out.
"""

import logging
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import TypedDict

from orchestrator.config.environment import EnvironmentConfig, PromptedConfig, RowsConfig
from orchestrator.data.tasks import LEFT_OUT_RULE, RowStore, SeedList, TaskList, max_left_out
from orchestrator.environments.base import Environment, InitialObservation
from orchestrator.environments.grading import start_with_graders
from orchestrator.environments.prompted import PromptedEnvironment
from orchestrator.errors import InputError, describe_error
from orchestrator.graders.environment import EnvironmentGraders
from orchestrator.heartbeat import beat
from orchestrator.images.files import has_pillow
from orchestrator.images.messages import images_in
from orchestrator.planning.plan import Job
from orchestrator.records import Image, Task
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.reply_writing import render_prompt
from orchestrator.runtime.concurrency import PausableTimeout, map_concurrently
from orchestrator.stages.resources import Resources
from orchestrator.validation.held_out import samples_tasks
from orchestrator.validation.row_issues import IS_LEFT_OUT
from orchestrator.wording import counted

log = logging.getLogger(__name__)

Tester = Environment | EnvironmentGraders

MAX_ERRORS = 10
NOT_ALL_CHECKED = "(the rows after these were not checked)"


class LeftOut(TypedDict):
    """A row whose gold cannot be read, as `run.json` lists it."""

    environment: str
    task_id: str
    origin: str
    reason: str
    row: str
    """A hash of the row, by which a resume recognizes it."""


@dataclass(frozen=True)
class _PromptLimits:
    renderer: Renderer
    vocabulary_size: int
    max_tokens: int
    reason: str
    """Why a longer prompt is refused."""

    def check(self, observation: InitialObservation, task: Task) -> int:
        """Returns the prompt's length in tokens."""
        try:
            messages, is_started = observation.messages, observation.continue_final_message
            text = render_prompt(self.renderer, messages, observation.tools, is_started)
            prompt = self.renderer.encode_with_images(text, images_in(messages))
        except InputError as error:
            raise InputError(f"{task.origin}: {error}") from error
        except Exception as error:
            problem = f"the chat template or the tokenizer fails: {describe_error(error)}"
            raise InputError(f"{task.origin}: {problem}") from error
        if not (ids := prompt.token_ids):
            problem = "the chat template gives an empty prompt"
        elif max(ids) >= self.vocabulary_size:
            problem = f"the tokenizer gives id {max(ids)}, which the model lacks; "
            problem += "list its token in model.added_tokens"
        elif len(ids) > self.max_tokens:
            problem = f"the prompt has {len(ids)} tokens, but {self.reason}"
            if seen := sum(span.stop - span.start for span in prompt.images):
                problem += f"; its images take {seen}, which model.max_pixels can lower"
        else:
            return len(ids)
        raise InputError(f"{task.origin}: {problem}")


def _prompt_limits(resources: Resources, episode: EpisodeLimits) -> _PromptLimits | None:
    if resources.settings.topology.is_remote:
        return None  # an endpoint has its own tokenizer
    rollout, total = resources.settings.rollout, episode.max_total_tokens
    if limit := rollout.max_prompt_tokens:
        reason = f"the limit is rollout.max_prompt_tokens ({limit})"
    else:
        reply = episode.sampling.max_new_tokens
        room = "rollout.max_total_tokens" if rollout.max_total_tokens else "the model's context"
        limit = total - reply
        reason = f"max_new_tokens ({reply}) must fit beside it in {room} ({total})"
    return _PromptLimits(resources.renderer, resources.vocabulary_size, limit, reason)


class TaskChecker:
    """Checks the tasks of one job after another, and removes the rows with unreadable golds.

    Rows that were left out `earlier` are left out again without being tried, so that a gold which
    passes only sometimes cannot change the tasks of a resumed run. Without the cluster, nothing is
    started: only prompts and golds are read.
    """

    def __init__(self, earlier: Sequence[LeftOut], has_cluster: bool) -> None:
        self._earlier = {(each["environment"], each["row"]): each for each in earlier}
        self._has_cluster = has_cluster
        self._errors: list[str] = []
        self._left_out: dict[RowStore, dict[int, LeftOut]] = defaultdict(dict)
        self._checked: set[Hashable] = set()
        self._checked_sets: set[str] = set()
        self._longest_prompts: dict[int, int] = defaultdict(int)
        """In tokens, by the environment's `id`."""
        self._images: dict[int, Image] = {}
        """One from each environment's prompts."""

    async def check(self, job: Job, resources: Resources) -> None:
        if not self._has_cluster and not all(map(_builds_anywhere, resources.settings.environment)):
            return
        for environment in resources.environments if samples_tasks(job, resources) else ():
            limits = resources.episode_limits(resources.settings.rollout)
            if not (tasks := environment.train_tasks):
                continue  # an earlier stage will write them
            unreadable = await self._check_tasks(resources, environment, tasks, limits)
            if isinstance(tasks, TaskList):
                tasks = environment.train_tasks = tasks.without(unreadable)
                self._checked.add(_identity(resources, environment, tasks, limits))
            log.info("%s: %s to train on", environment.name, counted(len(tasks), "task"))
            self._record_first_turn(resources, environment, limits)
        for name, each in resources.measured_sets(job).items():
            limits = resources.episode_limits(each.measurement)
            if name not in self._checked_sets:
                if not (tasks := each.tasks):
                    raise InputError(f"`skip` leaves no task of `{name}` to evaluate on; lower it")
                each.left_out.update(
                    await self._check_tasks(resources, each.environment, tasks, limits)
                )
                self._checked_sets.add(name)
                log.info("%s: %s to evaluate on", name, counted(len(each.tasks), "task"))
            self._record_first_turn(resources, each.environment, limits)

    def finish(self, warnings: Sequence[str]) -> list[LeftOut]:
        """Raises `InputError` if any task was invalid. Otherwise returns all the rows that the run
        leaves out, and logs the first few that validation's `warnings` have not named."""
        if self._errors:
            raise InputError("\n".join(dict.fromkeys(self._errors)))
        found = [own[index] for own in self._left_out.values() for index in sorted(own)]
        found = list({(each["environment"], each["origin"]): each for each in found}.values())
        for each in found[:MAX_ERRORS]:
            if not any(f" {Path(each['origin']).name} {IS_LEFT_OUT}" in text for text in warnings):
                log.warning("%s %s: %s", each["origin"], IS_LEFT_OUT, each["reason"])
        if len(found) > MAX_ERRORS:
            log.warning("%d rows are left out in all; run.json lists them", len(found))
        return list((self._earlier | {(e["environment"], e["row"]): e for e in found}).values())

    def _record_first_turn(
        self, resources: Resources, environment: Environment, limits: EpisodeLimits
    ) -> None:
        resources.prompt_image = resources.prompt_image or self._images.get(id(environment))
        if prompt := self._longest_prompts[id(environment)]:
            turn = min(prompt + limits.sampling.max_new_tokens, limits.max_total_tokens)
            resources.longest_first_turn = max(resources.longest_first_turn, turn)

    async def _check_tasks(
        self,
        resources: Resources,
        environment: Environment,
        tasks: Sequence[Task],
        limits: EpisodeLimits,
    ) -> set[int]:
        """Returns the rows to leave out, by their index in the file."""
        if not self._has_cluster and not isinstance(environment, PromptedEnvironment):
            return set()
        if (identity := _identity(resources, environment, tasks, limits)) in self._checked:
            return set()  # stages often share their tasks
        self._checked.add(identity)
        prompt_limits, unreadable = _prompt_limits(resources, limits), set[int]()
        environment.sees_images = has_pillow() and (
            not prompt_limits or prompt_limits.renderer.processor is not None
        )
        blind = environment.graders.refusing_images if environment.graders else {}

        def check_prompt(observation: InitialObservation, task: Task) -> None:
            resources.has_tools |= bool(observation.tools)
            if images := images_in(observation.messages):
                self._images[id(environment)] = images[0]
                for name, reason in blind.items():
                    raise InputError(f"{task.origin}: grader `{name}`: {reason}")
            if prompt_limits:
                length, key = prompt_limits.check(observation, task), id(environment)
                self._longest_prompts[key] = max(self._longest_prompts[key], length)

        async def check_episode(task: Task) -> None:
            if prompt := environment.check_task(task):
                check_prompt(prompt, task)
                await self._self_test(environment, task)
                return
            await _open_in_time(environment, task, limits.timeout_s)  # this shows its prompt
            if prompt := environment.check_task(task):
                check_prompt(prompt, task)
            else:
                resources.has_unseen_prompts = True

        async def check(position: int) -> None:
            task, testers = tasks[position], list[Tester]()
            if isinstance(tasks, TaskList) and (prompt := _prompt_of_row(environment, task)):
                check_prompt(prompt, task)
                testers.append(environment)
            elif position < episodes:
                await check_episode(task)
            testers += filter(None, [environment.graders])
            if not isinstance(tasks, TaskList):
                await self._test_gold(testers, task)
            elif testers:
                index = tasks.indices[position]
                if not await self._has_readable_gold(
                    environment, testers, task, tasks.store, index
                ):
                    unreadable.add(index)

        if self._has_cluster:
            await start_with_graders(environment)
        count = episodes = len(tasks[: environment.tasks_to_check])
        if environment.graders:  # every row has a gold of its own, but seeds are all alike
            count = max(episodes, 1) if isinstance(tasks, SeedList) else len(tasks)
        width = min(resources.sandboxes.concurrency, environment.capacity or sys.maxsize)
        await self._check_each(check, count, width, environment.advice)
        if isinstance(tasks, TaskList) and 2 * len(unreadable) > len(tasks):
            reason = f"those are most of the tasks of `{environment.name}`"
            raise self._too_many_unreadable(tasks.store, f"{reason}; {environment.advice}")
        return unreadable

    async def _self_test(self, tester: Tester, task: Task) -> None:
        if self._has_cluster:  # it may need a sandbox or a service
            await tester.self_test(task)

    async def _test_gold(self, testers: Sequence[Tester], task: Task) -> None:
        for tester in testers:
            tester.check_task(task)
            await self._self_test(tester, task)

    async def _has_readable_gold(
        self,
        environment: Environment,
        testers: Sequence[Tester],
        task: Task,
        store: RowStore,
        index: int,
    ) -> bool:
        row = f"{store.split}-{store.content_ids[index]:012x}"
        if known := self._earlier.get((environment.name, row)):
            reason = known["reason"]
        else:
            try:
                await self._test_gold(testers, task)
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

    async def _check_each(
        self, check: Callable[[int], Awaitable[None]], count: int, width: int, advice: str
    ) -> None:
        """Collects the errors, and stops early once the run is sure to be refused."""

        async def collecting_errors(position: int) -> None:
            beat()
            try:
                await check(position)
            except InputError as error:
                self._errors.append(str(error))

        def should_continue(_: int) -> bool:
            return len(self._errors) < MAX_ERRORS and not self._file_over_the_limit()

        await map_concurrently(collecting_errors, takewhile(should_continue, range(count)), width)
        if store := self._file_over_the_limit():
            raise self._too_many_unreadable(store, f"there may be more: {LEFT_OUT_RULE}; {advice}")
        if len(self._errors) >= MAX_ERRORS:
            raise InputError("\n".join([*dict.fromkeys(self._errors), NOT_ALL_CHECKED]))

    def _file_over_the_limit(self) -> RowStore | None:
        files = self._left_out.items()
        return next((store for store, rows in files if len(rows) > max_left_out(len(store))), None)

    def _too_many_unreadable(self, store: RowStore, reason: str) -> InputError:
        rows = self._left_out[store]
        lines = [f"{rows[n]['origin']}: {rows[n]['reason']}" for n in sorted(rows)[:MAX_ERRORS]]
        count = counted(len(rows), "row")
        advice = f"{count} can't be graded, and {reason}"
        return InputError("\n".join([*dict.fromkeys(self._errors), *lines, advice]))


def _builds_anywhere(config: EnvironmentConfig) -> bool:
    """Whether the environment can be built without what only a compute node may have."""
    return isinstance(config, PromptedConfig | RowsConfig) and not config.uses_sandbox


def _identity(
    resources: Resources, environment: Environment, tasks: Sequence[Task], limits: EpisodeLimits
) -> Hashable:
    """Is equal for two checks that would have the same result."""
    return id(environment), tasks[0].id, len(tasks), _prompt_limits(resources, limits)


def _prompt_of_row(environment: Environment, task: Task) -> InitialObservation | None:
    """Returns a row's prompt without reading its gold, unless only an episode can show it."""
    return environment.check_task(task) if environment.tasks_to_check is None else None


async def _open_in_time(environment: Environment, task: Task, timeout_s: float) -> None:
    try:
        async with PausableTimeout(timeout_s).running():
            await environment.self_test(task)
    except TimeoutError:
        limit = f"rollout.timeout_s ({timeout_s:g})"
        raise InputError(
            f"{task.origin}: `{environment.name}` did not open within {limit}"
        ) from None
