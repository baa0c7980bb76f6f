"""Collects the groups of rollouts that each training step learns from."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from orchestrator.environments.base import task_stream
from orchestrator.records import Group, Rollout, settle_rollouts
from orchestrator.rollout.overlong_penalty import penalize_overlong
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.seeding import derive_seed
from orchestrator.stages.resources import Resources
from orchestrator.store.run_folder import TrainProgress
from orchestrator.wording import counted

log = logging.getLogger(__name__)

_DrawCounts = Counter[tuple[str, str]]


@dataclass(frozen=True)
class RolloutBatch:
    sampled: list[Group]
    kept: list[Group]
    stale_dropped: int = 0


class _PendingBatch(NamedTuple):
    tasks_before: int
    batch: asyncio.Task[RolloutBatch]


class RolloutCollector:
    """Samples as many steps ahead of training as `rollout.max_staleness` allows."""

    def __init__(
        self, resources: Resources, player: RolloutRunner, stage: str, start: TrainProgress
    ) -> None:
        self._resources = resources
        self._config = config = resources.config
        self._player = player
        self._stage = stage
        weights = [environment.weight for environment in config.environment]
        seed = derive_seed(config.seed, stage)
        self._tasks = task_stream(resources.environments, weights, seed, skip=start.tasks_drawn)
        self._drawn = start.tasks_drawn
        self._ahead: dict[int, _PendingBatch] = {}

    @property
    def tasks_drawn(self) -> int:
        """Where a resumed run would go on, which samples the batches ahead anew."""
        return min((each.tasks_before for each in self._ahead.values()), default=self._drawn)

    async def take(self, step: int) -> RolloutBatch:
        """Once the sampler has the weights of the step before."""
        staleness = self._config.rollout.max_staleness
        for later in range(step, min(step + staleness, self._config.training.steps) + 1):
            if later not in self._ahead:
                self._ahead[later] = self._begin(later)
        self._resources.progress.begin_activity("sampling")
        batch = await self._ahead[step].batch
        del self._ahead[step]
        return _without_stale(batch, oldest_version=step - 1 - staleness)

    async def aclose(self) -> None:
        batches = [each.batch for each in self._ahead.values()]
        for batch in batches:
            batch.cancel()
        await asyncio.gather(*batches, return_exceptions=True)

    def _begin(self, step: int) -> _PendingBatch:
        tasks_before, seen = self._drawn, _DrawCounts()
        first = self._draw(step, seen)  # here, so that the steps get their tasks in order
        return _PendingBatch(tasks_before, asyncio.create_task(self._collect(step, first, seen)))

    async def _collect(
        self, step: int, first: list[GroupRequest], seen: _DrawCounts
    ) -> RolloutBatch:
        # The penalty comes last: a difference in length alone must not keep a group in.
        batch = await self._sample(step, first, seen)
        if penalty := self._config.algorithm.overlong_penalty:
            for group in batch.sampled:
                for rollout in group.rollouts:
                    penalize_overlong(rollout, penalty, self._config.rollout.max_new_tokens)
        settle_rollouts([rollout for group in batch.sampled for rollout in group.rollouts])
        return batch

    async def _sample(
        self, step: int, first: list[GroupRequest], seen: _DrawCounts
    ) -> RolloutBatch:
        algorithm, wanted = self._config.algorithm, self._config.rollout.prompts_per_step
        sampled = await self._play(first)
        if not algorithm.dynamic_sampling:
            return RolloutBatch(sampled, sampled)
        for _ in range(algorithm.max_sampling_rounds - 1):
            if sum(group.has_signal for group in sampled) >= wanted:
                break
            sampled += await self._play(self._draw(step, seen))
        kept = [group for group in sampled if group.has_signal][:wanted]
        if len(kept) < wanted:
            log.warning(
                "step %d: only %d of %d groups have signal after algorithm.max_sampling_rounds",
                step,
                len(kept),
                wanted,
            )
        return RolloutBatch(sampled, kept)

    def _draw(self, step: int, seen: _DrawCounts) -> list[GroupRequest]:
        draws = []
        for environment, task in islice(self._tasks, self._config.rollout.prompts_per_step):
            key = (environment.name, task.id)
            seen[key] += 1  # a task that comes twice in a step must not repeat its samples
            seed = derive_seed(self._config.seed, self._stage, step, *key, seen[key])
            draws.append(GroupRequest(environment, task, seed))
        self._drawn += len(draws)
        return draws

    async def _play(self, draws: list[GroupRequest]) -> list[Group]:
        rollout = self._config.rollout
        if not rollout.max_staleness:  # or the rollouts of several steps would be counted
            self._resources.progress.begin_activity("sampling", rollout.batch_size)
        rules = self._resources.episode_limits(rollout)
        return await self._player.run(draws, rollout.group_size, rules)


def _without_stale(batch: RolloutBatch, oldest_version: int) -> RolloutBatch:
    def is_fresh(rollout: Rollout) -> bool:
        return not rollout.turns or rollout.weights_version >= oldest_version

    kept = [Group(list(filter(is_fresh, group.rollouts))) for group in batch.kept]
    dropped = sum(not is_fresh(rollout) for group in batch.kept for rollout in group.rollouts)
    if dropped:
        log.warning("%s older than rollout.max_staleness were dropped", counted(dropped, "rollout"))
    return RolloutBatch(batch.sampled, kept, dropped)
