"""Runs groups of episodes on a chat model, for training and for evaluation."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import TypeVar

from orchestrator.environments.base import Environment, Harness
from orchestrator.records import Group, Task, TrainerState, settle_rollouts
from orchestrator.rollout.chat_model import ChatModel, ReplayChatModel, Reply
from orchestrator.rollout.episode import (
    Episode,
    EpisodeLimits,
    EpisodeRequest,
    EpisodeResult,
    run_session,
)
from orchestrator.rollout.failure_review import FailureReviewer, review_unanswered_call
from orchestrator.rollout.fixed_seats import Players
from orchestrator.rollout.grading import EndedGroup, add_grades, add_group_grades
from orchestrator.rollout.harness import HarnessEpisode, Recorder
from orchestrator.rollout.lockstep import LockstepBarrier
from orchestrator.rollout.seat import SeatName
from orchestrator.runtime.concurrency import clean_up, map_concurrently, task_group
from orchestrator.wording import counted

log = logging.getLogger(__name__)

Item = TypeVar("Item")

VARIED_EPISODES = 64
"""How many sampled episodes are tried when every greedy episode has failed."""


@dataclass(frozen=True, slots=True)
class GroupRequest:
    """A task for which one group of rollouts is wanted."""

    environment: Environment
    task: Task
    seed: int
    trainer_state: TrainerState = field(default_factory=TrainerState)
    is_evaluation: bool = False
    """Whether the policy meets the environment's opponent, and relative graders are left out."""
    only: Collection[int] | None = field(default=None, kw_only=True)
    """The numbers of the episodes to run, if not all of them."""

    def episodes(self, samples: int) -> list[EpisodeRequest]:
        """Against an opponent, each sample is played once from each of the policy's seats."""
        seating = self.environment.seating
        seats: Sequence[str | None] = [None]
        if self.is_evaluation and seating and seating.evaluation_opponent:
            seats = seating.trained_seats
        return [
            EpisodeRequest(self.environment, self.task, self.seed, number, seat)
            for number, seat in enumerate([*seats] * samples)
            if self.only is None or number in self.only
        ]


@dataclass
class RolloutRunner:
    """Runs episodes concurrently, and reviews those that failed."""

    model: ChatModel
    concurrency: int
    in_lockstep: bool = True
    """Whether episodes sample in fixed batches, which makes a seeded run repeatable."""
    on_rollout: Callable[[], None] = lambda: None
    recorder: Recorder | None = None
    """Gives a harness its chat URL. Only environments with a harness need it."""
    reviewer: FailureReviewer = field(default_factory=FailureReviewer)
    recall: Callable[[Environment, EpisodeLimits], list[EpisodeResult]] = lambda *_: []
    """Returns some of the episodes that the run has saved, for use as controls."""
    players: Players | None = None
    """Only environments with a fixed seat or an opponent need them."""
    on_episode: Callable[[EpisodeResult], None] = lambda _: None
    """Is called as each episode ends, before the graders that see its group."""
    model_of: Callable[[EpisodeRequest], ChatModel] | None = None
    """Gives each episode a model of its own, such as a script, in place of `model`."""
    _capacities: dict[str, asyncio.Semaphore] = field(default_factory=dict)
    """Limits the open sessions of each environment that has a capacity."""

    def __post_init__(self) -> None:
        self._concurrency_limit = asyncio.Semaphore(self.concurrency)

    async def run(
        self,
        groups: Sequence[GroupRequest],
        group_size: int,
        limits: EpisodeLimits,
        retry_delays_s: Sequence[float] = (),
    ) -> list[Group]:
        """Returns a group for each request. Episodes that met an outage are run again after each of
        the delays."""
        by_group = [group.episodes(group_size) for group in groups]
        requests = [request for own in by_group for request in own]
        batch = await self._run_all(requests, group_size, limits)
        self.reviewer.record(batch)
        await self._find_controls(batch, max(map(len, by_group), default=0), limits)
        await self.reviewer.review(batch, self._replay, self.concurrency)
        for delay_s in retry_delays_s:
            if lost := [n for n, each in enumerate(batch) if not each.is_scored]:
                log.info("%s got no reward; trying again", counted(len(lost), "rollout"))
                await asyncio.sleep(delay_s)
                again = await self._run_all([requests[n] for n in lost], 1, limits)
                self.reviewer.record(again)
                await self.reviewer.review(again, self._replay, self.concurrency)
                for position, result in zip(lost, again, strict=True):
                    batch[position] = result
        if self.players:
            await self.players.release()
        results = iter(batch)
        ended = [
            (group, Group([r for result in islice(results, len(own)) for r in result.rollouts]))
            for group, own in zip(groups, by_group, strict=True)
        ]
        for environment in {id(group.environment): group.environment for group in groups}.values():
            own = [
                EndedGroup(
                    group.task, group.seed, group.trainer_state, seat.rollouts, group.is_evaluation
                )
                for group, members in ended
                if group.environment is environment
                for seat in members.by_seat()
            ]
            await add_group_grades(environment, own, retry_delays_s)
        rollouts = [rollout for result in batch for rollout in result.rollouts]
        settle_rollouts(rollouts)
        self.reviewer.log_new_tracebacks(rollouts)
        return [members for _, members in ended]

    async def _find_controls(
        self, batch: list[EpisodeResult], group_size: int, limits: EpisodeLimits
    ) -> None:
        """Looks for episodes that work, where none has yet in this process. Without such a control,
        a bad reply cannot be told from a broken environment."""
        for environment in self.reviewer.lacking_controls(batch):  # typically after a resume
            earlier = self.recall(environment, limits)
            self.reviewer.record(await map_concurrently(self._replay, earlier, self.concurrency))
        for environment in self.reviewer.lacking_controls(batch):
            if not limits.sampling.temperature:  # greedy replies may all make the same mistake
                varied = replace(limits, sampling=replace(limits.sampling, temperature=1.0))
                own = (each.request for each in batch if each.request.environment is environment)
                numbered = enumerate(islice(cycle(own), VARIED_EPISODES), start=group_size)
                others = [replace(request, sample=sample) for sample, request in numbered]
                self.reviewer.record(await self._run_all(others, 1, varied))

    async def _replay(self, result: EpisodeResult) -> EpisodeResult:
        barrier = LockstepBarrier(1)
        return await self._run_one(result.request, result.limits, barrier, 0, result.replies)

    def _models(
        self, request: EpisodeRequest, recorded: dict[SeatName, list[Reply]]
    ) -> dict[SeatName, ChatModel]:
        """A function is the user's code, so a replay must show whether that works too."""
        models = {}
        for name, fixed in request.seats.items():
            model = self.model_of(request) if self.model_of else self.model
            if fixed:
                assert self.players
                model = self.players.chat_model(fixed, request.task)
            if name in recorded:
                model = ReplayChatModel(model, recorded[name], bool(fixed and fixed.function))
            models[name] = model
        return models

    async def _run_all(
        self, requests: list[EpisodeRequest], group_size: int, limits: EpisodeLimits
    ) -> list[EpisodeResult]:
        capacities = {each.environment.name: each.environment.capacity or 0 for each in requests}
        for name in filter(capacities.get, capacities):
            self._capacities.setdefault(name, asyncio.Semaphore(capacities[name]))
        if self.in_lockstep:
            # The barrier waits for all of a batch's episodes, so all must be open at once.
            width = min([self.concurrency, *filter(None, capacities.values())])
            # Keep groups whole where they fit, so that each prompt is prefilled once.
            width = width // group_size * group_size or width
            return await self._run_in_lockstep(_chunks(requests, width), limits)
        return await self._run_freely(requests, limits)

    async def _run_freely(
        self, requests: list[EpisodeRequest], limits: EpisodeLimits
    ) -> list[EpisodeResult]:
        """Concurrent calls share one limit, and the earlier call's episodes go first."""

        async def run(request: EpisodeRequest) -> EpisodeResult:
            async with self._concurrency_limit:
                return await self._run_one(request, limits, LockstepBarrier(1), position=0)

        return await map_concurrently(run, requests, len(requests))

    async def _run_in_lockstep(
        self, batches: Iterable[list[EpisodeRequest]], limits: EpisodeLimits
    ) -> list[EpisodeResult]:
        """A batch may be graded while the next one samples, but must finish before a third
        starts."""
        started: list[list[asyncio.Task[EpisodeResult]]] = []
        async with task_group() as group:
            for batch in batches:
                if len(started) > 1:
                    await asyncio.wait(started[-2])
                barrier = LockstepBarrier(len(batch))
                barrier.is_abandoned = not self.in_lockstep
                episodes = (self._run_one(each, limits, barrier, n) for n, each in enumerate(batch))
                started.append([group.create_task(episode) for episode in episodes])
                await barrier.ended.wait()
                self.in_lockstep = not barrier.is_abandoned  # or each batch would time out again
        return [task.result() for tasks in started for task in tasks]

    async def _run_one(
        self,
        request: EpisodeRequest,
        limits: EpisodeLimits,
        barrier: LockstepBarrier,
        position: int,
        recorded: dict[SeatName, list[Reply]] | None = None,
    ) -> EpisodeResult:
        episode = Episode(request, self._models(request, recorded or {}), limits, barrier, position)
        async with self._capacities.get(request.environment.name) or nullcontext():
            session = request.environment.open(request.task, request.group_seed, episode.seed)
            try:
                if isinstance(session, Harness):
                    assert self.recorder
                    barrier.has_harness = True
                    running = HarnessEpisode(episode).run(session, self.recorder, self.model.name)
                else:
                    running = run_session(episode, session)
                result = await episode.record(running)
            finally:
                await clean_up(session.close(), "a session")
        if episode.unanswered_call and not (recorded or result.error):
            await review_unanswered_call(result, episode.unanswered_call, self._replay)
        await add_grades(episode, result, session.gives_reward)
        if not recorded:
            self.on_episode(result)
            for _ in result.rollouts:
                self.on_rollout()
        return result


def _chunks(items: list[Item], size: int) -> Iterator[list[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))
