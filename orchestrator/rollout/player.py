"""Plays groups of episodes on an engine, for training and for evaluation."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from orchestrator.environments.protocol import Environment
from orchestrator.inference.protocol import Engine, Sample, SamplingParams
from orchestrator.processes.tasks import map_concurrently, task_group
from orchestrator.records import Group, Rollout, Task
from orchestrator.rollout.chat import Chat
from orchestrator.rollout.episode import Assignment, Episode, Rules
from orchestrator.rollout.waves import Waves

Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class Draw:
    """A task that is to be played as one group."""

    environment: Environment
    task: Task
    seed: int


@dataclass(frozen=True)
class Player:
    engine: Engine
    chat: Chat
    concurrency: int
    deterministic: bool = True
    on_rollout: Callable[[], None] = lambda: None

    async def play(self, draws: Sequence[Draw], group_size: int, rules: Rules) -> list[Group]:
        assignments = [
            Assignment(draw.environment, draw.task, draw.seed, sample)
            for draw in draws
            for sample in range(group_size)
        ]
        if self.deterministic:
            # Whole groups where they fit, so that each prompt is prefilled once.
            width = self.concurrency // group_size * group_size or self.concurrency
            rollouts = await self._play_in_waves(_chunks(assignments, width), rules)
        else:
            width = min(self.concurrency, len(assignments))
            rollouts = await map_concurrently(
                lambda assignment: self._play_one(assignment, rules, Waves(1), position=0),
                assignments,
                width,
            )
        return [Group(members) for members in _chunks(rollouts, group_size)]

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
                episodes = (self._play_one(each, rules, waves, n) for n, each in enumerate(cohort))
                started.append([group.create_task(episode) for episode in episodes])
                await waves.ended.wait()
        return [task.result() for tasks in started for task in tasks]

    async def _play_one(
        self, assignment: Assignment, rules: Rules, waves: Waves, position: int
    ) -> Rollout:
        async def sample(prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
            await waves.join(position)
            return await self.engine.sample(prompt_ids, params, str(assignment.group_seed))

        rollout = await Episode(assignment, self.chat, rules).play(sample, waves.leave)
        self.on_rollout()
        return rollout


def _chunks(items: list[Item], size: int) -> Iterator[list[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))
