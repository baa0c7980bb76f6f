"""Plays groups of episodes on a policy, for training and for evaluation."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import TypeVar

from orchestrator.environments.protocol import Environment, Harness
from orchestrator.processes.cleanup import clean_up
from orchestrator.processes.tasks import map_concurrently, task_group
from orchestrator.records import Group, Task, settle_rollouts
from orchestrator.rollout.episode import Assignment, Episode, Played, Rules, play_session
from orchestrator.rollout.harnessed import HarnessedEpisode, Recorder
from orchestrator.rollout.policy import Policy
from orchestrator.rollout.replay import RecordedPolicy
from orchestrator.rollout.review import Reviewer
from orchestrator.rollout.waves import Waves
from orchestrator.wording import counted

log = logging.getLogger(__name__)

Item = TypeVar("Item")

VARIED_EPISODES = 64


@dataclass(frozen=True, slots=True)
class Draw:
    """A task that is to be played as one group."""

    environment: Environment
    task: Task
    seed: int


@dataclass
class Player:
    policy: Policy
    concurrency: int
    deterministic: bool = True
    on_rollout: Callable[[], None] = lambda: None
    recorder: Recorder | None = None
    reviewer: Reviewer = field(default_factory=Reviewer)
    recall: Callable[[Environment, Rules], list[Played]] = lambda *_: []
    """Gives some of the episodes that the run has saved."""
    _places: dict[str, asyncio.Semaphore] = field(default_factory=dict)
    """For the environments that have a capacity."""

    def __post_init__(self) -> None:
        self._room = asyncio.Semaphore(self.concurrency)

    async def play(
        self,
        draws: Sequence[Draw],
        group_size: int,
        rules: Rules,
        retry_delays_s: Sequence[float] = (),
    ) -> list[Group]:
        """After each of the delays, the episodes that met an outage are played again."""
        assignments = [
            Assignment(draw.environment, draw.task, draw.seed, sample)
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

    async def _find_controls(self, batch: list[Played], group_size: int, rules: Rules) -> None:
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

    async def _replay(self, played: Played) -> Played:
        policy = RecordedPolicy(self.policy, played.replies)
        return await self._play_one(played.assignment, played.rules, Waves(1), 0, policy)

    async def _play_all(
        self, assignments: list[Assignment], group_size: int, rules: Rules
    ) -> list[Played]:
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

    async def _play_freely(self, assignments: list[Assignment], rules: Rules) -> list[Played]:
        """Batches that are played at once share the room, and the earlier goes first."""

        async def play(assignment: Assignment) -> Played:
            async with self._room:
                return await self._play_one(assignment, rules, Waves(1), position=0)

        return await map_concurrently(play, assignments, len(assignments))

    async def _play_in_waves(
        self, cohorts: Iterable[list[Assignment]], rules: Rules
    ) -> list[Played]:
        """A cohort is graded while the next one samples, but not while the one after that does."""
        started: list[list[asyncio.Task[Played]]] = []
        async with task_group() as group:
            for cohort in cohorts:
                if len(started) > 1:
                    await asyncio.wait(started[-2])
                waves = Waves(len(cohort))
                waves.is_broken = not self.deterministic
                episodes = (self._play_one(each, rules, waves, n) for n, each in enumerate(cohort))
                started.append([group.create_task(episode) for episode in episodes])
                await waves.ended.wait()
                self.deterministic = not waves.is_broken  # or every batch would wait in vain
        return [task.result() for tasks in started for task in tasks]

    async def _play_one(
        self,
        assignment: Assignment,
        rules: Rules,
        waves: Waves,
        position: int,
        recorded: RecordedPolicy | None = None,
    ) -> Played:
        episode = Episode(assignment, recorded or self.policy, rules, waves, position)
        async with self._places.get(assignment.environment.name) or nullcontext():
            session = assignment.environment.open(
                assignment.task, assignment.group_seed, episode.seed
            )
            try:
                if isinstance(session, Harness):
                    assert self.recorder
                    waves.has_harness = True
                    playing = HarnessedEpisode(episode).play(
                        session, self.recorder, self.policy.name
                    )
                else:
                    playing = play_session(episode, session)
                played = await episode.record(playing)
            finally:
                await clean_up(session.close(), "a session")
        if not recorded:
            self.on_rollout()
        return played


def _chunks(items: list[Item], size: int) -> Iterator[list[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))
