"""Plays groups of episodes on a policy, for training and for evaluation."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

from orchestrator.environments.protocol import Environment, Harness
from orchestrator.processes.cleanup import clean_up
from orchestrator.processes.tasks import map_concurrently, task_group
from orchestrator.records import Group, Rollout, Task
from orchestrator.rollout.episode import Assignment, Episode, Rules, play_session
from orchestrator.rollout.harnessed import HarnessedEpisode, Recorder
from orchestrator.rollout.policy import Policy
from orchestrator.rollout.waves import Waves

Item = TypeVar("Item")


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
    _places: dict[str, asyncio.Semaphore] = field(default_factory=dict)
    """For the environments that have a capacity."""

    def __post_init__(self) -> None:
        self._room = asyncio.Semaphore(self.concurrency)

    async def play(self, draws: Sequence[Draw], group_size: int, rules: Rules) -> list[Group]:
        assignments = [
            Assignment(draw.environment, draw.task, draw.seed, sample)
            for draw in draws
            for sample in range(group_size)
        ]
        capacities = {d.environment.name: d.environment.capacity or 0 for d in draws}
        for name in filter(capacities.get, capacities):
            self._places.setdefault(name, asyncio.Semaphore(capacities[name]))
        if self.deterministic:
            # A wave waits for all its episodes, so all must be open at once.
            width = min([self.concurrency, *filter(None, capacities.values())])
            # Whole groups where they fit, so that each prompt is prefilled once.
            width = width // group_size * group_size or width
            rollouts = await self._play_in_waves(_chunks(assignments, width), rules)
        else:
            rollouts = await self._play_freely(assignments, rules)
        return [Group(members) for members in _chunks(rollouts, group_size)]

    async def _play_freely(self, assignments: list[Assignment], rules: Rules) -> list[Rollout]:
        """Batches that are played at once share the room, and the earlier goes first."""

        async def play(assignment: Assignment) -> Rollout:
            async with self._room:
                return await self._play_one(assignment, rules, Waves(1), position=0)

        return await map_concurrently(play, assignments, len(assignments))

    async def _play_in_waves(
        self, cohorts: Iterable[list[Assignment]], rules: Rules
    ) -> list[Rollout]:
        """A cohort is graded while the next one samples, but not while the one after that does."""
        started: list[list[asyncio.Task[Rollout]]] = []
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
        self, assignment: Assignment, rules: Rules, waves: Waves, position: int
    ) -> Rollout:
        episode = Episode(assignment, self.policy, rules, waves, position)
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
                rollout = await episode.record(playing)
            finally:
                await clean_up(session.close(), "a session")
        self.on_rollout()
        return rollout


def _chunks(items: list[Item], size: int) -> Iterator[list[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))
