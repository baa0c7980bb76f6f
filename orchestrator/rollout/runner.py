"""Runs groups of episodes on a chat model, for training and for evaluation."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import TypeVar

from orchestrator.environments.base import Environment, Harness
from orchestrator.records import Group, Task, settle_rollouts
from orchestrator.rollout.chat_model import ChatModel, ReplayChatModel
from orchestrator.rollout.episode import (
    Episode,
    EpisodeLimits,
    EpisodeRequest,
    EpisodeResult,
    HarnessEpisode,
    Recorder,
    run_session,
)
from orchestrator.rollout.failure_review import FailureReviewer
from orchestrator.rollout.lockstep import LockstepBarrier
from orchestrator.runtime.concurrency import clean_up, map_concurrently, task_group
from orchestrator.wording import counted

log = logging.getLogger(__name__)

Item = TypeVar("Item")

VARIED_EPISODES = 64


@dataclass(frozen=True, slots=True)
class GroupRequest:
    """A task that is to be played as one group."""

    environment: Environment
    task: Task
    seed: int


@dataclass
class RolloutRunner:
    policy: ChatModel
    concurrency: int
    deterministic: bool = True
    on_rollout: Callable[[], None] = lambda: None
    recorder: Recorder | None = None
    reviewer: FailureReviewer = field(default_factory=FailureReviewer)
    recall: Callable[[Environment, EpisodeLimits], list[EpisodeResult]] = lambda *_: []
    """Gives some of the episodes that the run has saved."""
    _places: dict[str, asyncio.Semaphore] = field(default_factory=dict)
    """For the environments that have a capacity."""

    def __post_init__(self) -> None:
        self._room = asyncio.Semaphore(self.concurrency)

    async def play(
        self,
        draws: Sequence[GroupRequest],
        group_size: int,
        rules: EpisodeLimits,
        retry_delays_s: Sequence[float] = (),
    ) -> list[Group]:
        """After each of the delays, the episodes that met an outage are played again."""
        assignments = [
            EpisodeRequest(draw.environment, draw.task, draw.seed, sample)
            for draw in draws
            for sample in range(group_size)
        ]
        batch = await self._play_all(assignments, group_size, rules)
        self.reviewer.note(batch)
        await self._find_controls(batch, group_size, rules)
        await self.reviewer.review(batch, self._replay, self.concurrency)
        for delay_s in retry_delays_s:
            if lost := [n for n, each in enumerate(batch) if each.rollout.grade.reward is None]:
                log.info("%s got no reward; trying again", counted(len(lost), "rollout"))
                await asyncio.sleep(delay_s)
                again = await self._play_all([assignments[n] for n in lost], 1, rules)
                self.reviewer.note(again)
                await self.reviewer.review(again, self._replay, self.concurrency)
                for position, played in zip(lost, again, strict=True):
                    batch[position] = played
        rollouts = [played.rollout for played in batch]
        settle_rollouts(rollouts)
        return [Group(members) for members in _chunks(rollouts, group_size)]

    async def _find_controls(
        self, batch: list[EpisodeResult], group_size: int, rules: EpisodeLimits
    ) -> None:
        """Where nothing has worked in this process, other replies show whether anything can."""
        for environment in self.reviewer.lacking_controls(batch):  # as after a resume
            earlier = self.recall(environment, rules)
            self.reviewer.note(await map_concurrently(self._replay, earlier, self.concurrency))
        for environment in self.reviewer.lacking_controls(batch):
            if not rules.sampling.temperature:  # greedy replies may all make the same mistake
                varied = replace(rules, sampling=replace(rules.sampling, temperature=1.0))
                own = (p.assignment for p in batch if p.assignment.environment is environment)
                draws = enumerate(islice(cycle(own), VARIED_EPISODES), start=group_size)
                others = [replace(assignment, sample=sample) for sample, assignment in draws]
                self.reviewer.note(await self._play_all(others, 1, varied))

    async def _replay(self, played: EpisodeResult) -> EpisodeResult:
        policy = ReplayChatModel(self.policy, played.replies)
        return await self._play_one(played.assignment, played.rules, LockstepBarrier(1), 0, policy)

    async def _play_all(
        self, assignments: list[EpisodeRequest], group_size: int, rules: EpisodeLimits
    ) -> list[EpisodeResult]:
        capacities = {a.environment.name: a.environment.capacity or 0 for a in assignments}
        for name in filter(capacities.get, capacities):
            self._places.setdefault(name, asyncio.Semaphore(capacities[name]))
        if self.deterministic:
            # A wave waits for all its episodes, so all must be open at once.
            width = min([self.concurrency, *filter(None, capacities.values())])
            # Whole groups where they fit, so that each prompt is prefilled once.
            width = width // group_size * group_size or width
            return await self._play_in_waves(_chunks(assignments, width), rules)
        return await self._play_freely(assignments, rules)

    async def _play_freely(
        self, assignments: list[EpisodeRequest], rules: EpisodeLimits
    ) -> list[EpisodeResult]:
        """Batches that are played at once share the room, and the earlier goes first."""

        async def play(assignment: EpisodeRequest) -> EpisodeResult:
            async with self._room:
                return await self._play_one(assignment, rules, LockstepBarrier(1), position=0)

        return await map_concurrently(play, assignments, len(assignments))

    async def _play_in_waves(
        self, cohorts: Iterable[list[EpisodeRequest]], rules: EpisodeLimits
    ) -> list[EpisodeResult]:
        """A cohort is graded while the next one samples, but not while the one after that does."""
        started: list[list[asyncio.Task[EpisodeResult]]] = []
        async with task_group() as group:
            for cohort in cohorts:
                if len(started) > 1:
                    await asyncio.wait(started[-2])
                waves = LockstepBarrier(len(cohort))
                waves.is_broken = not self.deterministic
                episodes = (self._play_one(each, rules, waves, n) for n, each in enumerate(cohort))
                started.append([group.create_task(episode) for episode in episodes])
                await waves.ended.wait()
                self.deterministic = not waves.is_broken  # or every batch would wait in vain
        return [task.result() for tasks in started for task in tasks]

    async def _play_one(
        self,
        assignment: EpisodeRequest,
        rules: EpisodeLimits,
        waves: LockstepBarrier,
        position: int,
        recorded: ReplayChatModel | None = None,
    ) -> EpisodeResult:
        episode = Episode(assignment, recorded or self.policy, rules, waves, position)
        async with self._places.get(assignment.environment.name) or nullcontext():
            session = assignment.environment.open(
                assignment.task, assignment.group_seed, episode.seed
            )
            try:
                if isinstance(session, Harness):
                    assert self.recorder
                    waves.has_harness = True
                    playing = HarnessEpisode(episode).play(session, self.recorder, self.policy.name)
                else:
                    playing = run_session(episode, session)
                played = await episode.record(playing)
            finally:
                await clean_up(session.close(), "a session")
        if not recorded:
            self.on_rollout()
        return played


def _chunks(items: list[Item], size: int) -> Iterator[list[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))
