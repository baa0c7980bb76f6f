"""Plays groups of episodes on an engine, for training and for evaluation."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from orchestrator.environments.protocol import Environment
from orchestrator.inference.protocol import Engine, Sample, SamplingParams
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
            rollouts = []
            for cohort in _chunks(assignments, width):
                rollouts += await self._play_in_waves(cohort, rules)
        else:
            slots = asyncio.Semaphore(self.concurrency)
            rollouts = await _together(self._play_freely(a, rules, slots) for a in assignments)
        return [Group(members) for members in _chunks(rollouts, group_size)]

    async def _play_in_waves(self, cohort: list[Assignment], rules: Rules) -> list[Rollout]:
        waves = Waves(len(cohort))
        return await _together(
            self._play_one(assignment, rules, waves, position)
            for position, assignment in enumerate(cohort)
        )

    async def _play_freely(
        self, assignment: Assignment, rules: Rules, slots: asyncio.Semaphore
    ) -> Rollout:
        async with slots:
            return await self._play_one(assignment, rules, Waves(1), position=0)

    async def _play_one(
        self, assignment: Assignment, rules: Rules, waves: Waves, position: int
    ) -> Rollout:
        async def sample(prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
            await waves.join(position)
            return await self.engine.sample(prompt_ids, params, str(assignment.group_seed))

        rollout = await Episode(assignment, self.chat, rules).play(sample, waves.leave)
        self.on_rollout()
        return rollout


async def _together(episodes: Iterable[Coroutine[Any, Any, Rollout]]) -> list[Rollout]:
    """If one raises, the others are cancelled and closed before it is raised on."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(episode) for episode in episodes]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def _chunks(items: list[Item], size: int) -> Iterator[list[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))
