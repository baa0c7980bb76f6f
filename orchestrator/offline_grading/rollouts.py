"""Grades a run's saved rollouts again, for `rlrun regrade` and for the preflight of a resume."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from orchestrator.config.algorithm import OverlongPenalty
from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.rollout import DEFAULT_CONCURRENCY
from orchestrator.config.settings import Settings
from orchestrator.data.messages import MessageError, read_messages
from orchestrator.data.prompts import without_started_reply
from orchestrator.environments.base import Environment
from orchestrator.environments.grading import build_environment
from orchestrator.environments.saved_tasks import SavedTaskIndex
from orchestrator.graders.failures import FailureClassifier, grade_all
from orchestrator.heartbeat import beat
from orchestrator.images.files import ImageError, file_content
from orchestrator.images.messages import images_in
from orchestrator.records import (
    OVERLONG_PENALTY,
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
from orchestrator.rollout.grading import EndedGroup, add_group_grades, graded
from orchestrator.rollout.overlong_penalty import penalize_overlong
from orchestrator.rollout.seat import with_turn_rewards
from orchestrator.runtime.concurrency import PausableTimeout
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.seeding import derive_seed
from orchestrator.store.results import Line

GRADED_LIVE = "the environment grades its episodes while they run"
ORIGIN_KEYS = ("set", "stage", "step", "group", "sample", "environment", "task_id")

SavedEpisode = tuple[Rollout, Task, int]
"""A rollout, with its task and the seed of its group."""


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
        self._timeouts = FailureClassifier[SavedEpisode]()

    async def grade(self, batch: dict[int, Line]) -> dict[int, Grade | str]:
        """Returns each rollout's new grade, or the reason why it cannot be graded."""
        graders, wanted = self._environment.graders, list(batch)
        if graders and graders.has_relative and self._settings.is_training:
            batch = batch | self._rest_of_groups(list(batch.values()))
        found = {position: self._episode(saved) for position, saved in batch.items()}
        skipped = {position: each for position, each in found.items() if isinstance(each, str)}
        episodes = {position: each for position, each in found.items() if isinstance(each, tuple)}
        width = self._settings.graded_under.rollout.concurrency or DEFAULT_CONCURRENCY
        grades = await grade_all(self._grade, list(episodes.values()), width)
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

    def _episode(self, saved: Line) -> SavedEpisode | str:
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
        self, batch: dict[int, Line], episodes: dict[int, SavedEpisode]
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

    async def _grade(self, episode: SavedEpisode) -> Grade:
        """As in a run, a reply fails if it keeps reaching the time limit while others do not."""
        grade = await self._grade_in_time(*episode)

        async def fails_again() -> bool:
            nonlocal grade
            return not (grade := await self._grade_in_time(*episode))

        async def works_on(control: SavedEpisode) -> bool:
            return bool(await self._grade_in_time(*control))

        cause = f"over rollout.timeout_s ({self._settings.graded_under.rollout.timeout_s:g})"
        if not grade and await self._timeouts.blames_input(fails_again, works_on, is_timeout=True):
            earned = sum(turn.reward for turn in episode[0].turns)
            return with_turn_rewards(Grade.failed(cause), earned)
        if grade and grade.status == "ok":
            self._timeouts.note_success(episode, grade.reward or 0.0)
        return grade or Grade.error(cause)

    async def _grade_in_time(self, rollout: Rollout, task: Task, group_seed: int) -> Grade | None:
        own = rollout.own_grade or Grade(0.0)
        if not (graders := self._environment.graders):
            return replace(own, is_skipped=False)
        timeout_s = self._settings.graded_under.rollout.timeout_s
        try:
            async with PausableTimeout(timeout_s).running():
                return await graded(graders, task, group_seed, rollout, own)
        except TimeoutError:
            return None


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
