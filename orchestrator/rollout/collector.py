"""Collects the groups of rollouts that each training step learns from."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from orchestrator.config.settings import Settings
from orchestrator.environments.base import Environment, task_stream
from orchestrator.progress import Progress
from orchestrator.records import Group, Rollout, TrainerState, settle_rollouts
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.overlong_penalty import penalize_overlong
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.seeding import derive_seed
from orchestrator.wording import counted

log = logging.getLogger(__name__)

_DrawCounts = Counter[tuple[str, str]]
"""How often a step has drawn each task, by environment and task id."""


@dataclass(frozen=True)
class RolloutBatch:
    sampled: list[Group]
    """Every group that was sampled for the step. These are saved, and count in its metrics."""
    kept: list[Group]
    """What is left to train on, after dynamic sampling and without rollouts that are too stale."""
    stale_dropped: int = 0


class _PendingBatch(NamedTuple):
    tasks_before: int
    batch: asyncio.Task[RolloutBatch]


class RolloutCollector:
    """Samples up to `rollout.max_staleness` steps ahead of training. At 0, it is on-policy."""

    def __init__(
        self,
        stage: str,
        settings: Settings,
        environments: Sequence[Environment],
        runner: RolloutRunner,
        limits: EpisodeLimits,
        progress: Progress,
        tasks_drawn: int = 0,
        has_signal: Callable[[Group], bool] | None = None,
    ) -> None:
        """A resumed stage skips the first `tasks_drawn` tasks."""
        self._stage, self._settings = stage, settings
        self._runner, self._limits, self._progress = runner, limits, progress
        weights = [environment.weight for environment in settings.environment]
        seed = derive_seed(settings.seed, stage)
        self._tasks = task_stream(environments, weights, seed, skip=tasks_drawn)
        self._drawn = tasks_drawn
        self._has_signal = has_signal or (lambda group: group.has_signal)
        self._pending: dict[int, _PendingBatch] = {}

    @property
    def tasks_drawn(self) -> int:
        """Counts the tasks of the batches that were taken. A resume samples the others again."""
        return min((each.tasks_before for each in self._pending.values()), default=self._drawn)

    async def take(self, step: int) -> RolloutBatch:
        """Waits for the step's batch. The sampler must have the weights of the step before."""
        staleness = self._settings.rollout.max_staleness
        for later in range(step, min(step + staleness, self._settings.training.steps) + 1):
            if later not in self._pending:
                self._pending[later] = self._start(later)
        self._progress.begin_activity("sampling")
        batch = await self._pending[step].batch
        del self._pending[step]
        return _without_stale(batch, oldest_version=step - 1 - staleness)

    async def aclose(self) -> None:
        batches = [each.batch for each in self._pending.values()]
        for batch in batches:
            batch.cancel()
        await asyncio.gather(*batches, return_exceptions=True)

    def _start(self, step: int) -> _PendingBatch:
        tasks_before, counts = self._drawn, _DrawCounts()
        # The tasks are drawn before anything runs concurrently, so the steps get them in order.
        first = self._draw(step, counts)
        return _PendingBatch(tasks_before, asyncio.create_task(self._collect(step, first, counts)))

    async def _collect(
        self, step: int, first: list[GroupRequest], counts: _DrawCounts
    ) -> RolloutBatch:
        batch = await self._sample(step, first, counts)
        rollouts = [rollout for group in batch.sampled for rollout in group.rollouts]
        # The penalty comes after dynamic sampling, which must not keep a group for lengths alone.
        if penalty := self._settings.algorithm.overlong_penalty:
            for rollout in rollouts:
                penalize_overlong(rollout, penalty, self._settings.rollout.max_new_tokens)
        settle_rollouts(rollouts)
        return batch

    async def _sample(
        self, step: int, first: list[GroupRequest], counts: _DrawCounts
    ) -> RolloutBatch:
        """Dynamic sampling draws more tasks until enough groups have signal."""
        algorithm, wanted = self._settings.algorithm, self._settings.rollout.prompts_per_step
        sampled = await self._run(first)
        if not algorithm.dynamic_sampling:
            return RolloutBatch(sampled, sampled)
        for _ in range(algorithm.max_sampling_rounds - 1):
            if sum(map(self._has_signal, sampled)) >= wanted:
                break
            sampled += await self._run(self._draw(step, counts))
        kept = list(filter(self._has_signal, sampled))[:wanted]
        if len(kept) < wanted:
            log.warning(
                "step %d: only %d of %d groups have signal after algorithm.max_sampling_rounds",
                step,
                len(kept),
                wanted,
            )
        return RolloutBatch(sampled, kept)

    def _draw(self, step: int, counts: _DrawCounts) -> list[GroupRequest]:
        requests, state = [], TrainerState(step - 1, self._settings.training.steps)
        for environment, task in islice(self._tasks, self._settings.rollout.prompts_per_step):
            key = (environment.name, task.id)
            counts[key] += 1  # a task that comes twice in a step must not repeat its samples
            seed = derive_seed(self._settings.seed, self._stage, step, *key, counts[key])
            requests.append(GroupRequest(environment, task, seed, state))
        self._drawn += len(requests)
        return requests

    async def _run(self, requests: list[GroupRequest]) -> list[Group]:
        rollout = self._settings.rollout
        if not rollout.max_staleness:  # otherwise the count would mix the rollouts of several steps
            self._progress.begin_activity("sampling", rollout.batch_size)
        return await self._runner.run(requests, rollout.group_size, self._limits)


def _without_stale(batch: RolloutBatch, oldest_version: int) -> RolloutBatch:
    def is_fresh(rollout: Rollout) -> bool:
        return not rollout.turns or rollout.weights_version >= oldest_version

    kept = [Group(list(filter(is_fresh, group.rollouts))) for group in batch.kept]
    dropped = sum(not is_fresh(rollout) for group in batch.kept for rollout in group.rollouts)
    if dropped:
        log.warning("%s older than rollout.max_staleness were dropped", counted(dropped, "rollout"))
    return RolloutBatch(batch.sampled, kept, dropped)
