"""Collects the groups of rollouts that each training step learns from."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

from orchestrator.config.settings import Settings
from orchestrator.environments.base import Environment
from orchestrator.progress import Progress
from orchestrator.records import Group, Rollout, TrainerState, settle_rollouts
from orchestrator.rollout.curriculum import Curriculum, Draw
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.overlong_penalty import penalize_overlong
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.rollout.shuffled_rewards import shuffle_rewards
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
    draws: list[Draw]
    """As many as the step may need. They are sampled in order."""
    batch: asyncio.Task[tuple[RolloutBatch, list[bool]]]
    """With whether each sampled group had signal."""


class RolloutCollector:
    """Samples up to `rollout.max_staleness` steps ahead of training. At 0, it is on-policy.

    Only `take` draws tasks and records results, so the order in which episodes end cannot change
    which tasks are drawn."""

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
        state: dict[str, Any] | None = None,
        is_control: bool = False,
    ) -> None:
        """A resumed stage continues from `state`, or else skips the first `tasks_drawn` tasks. A
        control's batches have shuffled rewards."""
        self._stage, self._settings, self._is_control = stage, settings, is_control
        self._runner, self._limits, self._progress = runner, limits, progress
        self._environments = {environment.name: environment for environment in environments}
        self._has_signal = has_signal or (lambda group: group.has_signal)
        rounds = settings.algorithm.max_sampling_rounds
        self._curriculum = Curriculum(
            environments,
            [environment.weight for environment in settings.environment],
            derive_seed(settings.seed, stage),
            settings.rollout.prompts_per_step
            * (rounds if settings.algorithm.dynamic_sampling else 1),
            repeats=settings.rollout.curriculum,
            tasks_drawn=tasks_drawn,
            state=state,
        )
        self._pending: dict[int, _PendingBatch] = {}
        self.tasks_drawn = tasks_drawn
        """Counts the tasks of the batches that were taken. A resume samples the others again."""

    def state(self) -> dict[str, Any]:
        return self._curriculum.state(d for each in self._pending.values() for d in each.draws)

    async def take(self, step: int) -> RolloutBatch:
        """Waits for the step's batch. The sampler must have the weights of the step before."""
        staleness = self._settings.rollout.max_staleness
        for later in range(step, min(step + staleness, self._settings.training.steps) + 1):
            if later not in self._pending:
                draws = self._curriculum.draw()
                collecting = asyncio.create_task(self._collect(later, draws))
                self._pending[later] = _PendingBatch(draws, collecting)
        self._progress.begin_activity("sampling")
        batch, signals = await self._pending[step].batch
        draws = self._pending.pop(step).draws
        for draw, group, has_signal in zip(draws, batch.sampled, signals, strict=False):
            is_known = has_signal or 2 * len(group.scored) > len(group.rollouts)
            self._curriculum.record(draw, has_signal if is_known else None)
        self._curriculum.put_back(draws[len(signals) :])
        self.tasks_drawn += len(signals)
        return _without_stale(batch, oldest_version=step - 1 - staleness)

    async def aclose(self) -> None:
        batches = [each.batch for each in self._pending.values()]
        for batch in batches:
            batch.cancel()
        await asyncio.gather(*batches, return_exceptions=True)

    async def _collect(self, step: int, draws: list[Draw]) -> tuple[RolloutBatch, list[bool]]:
        """Dynamic sampling goes on to more of the draws until enough groups have signal."""
        algorithm, wanted = self._settings.algorithm, self._settings.rollout.prompts_per_step
        sampled, signals, counts = list[Group](), list[bool](), _DrawCounts()
        while len(sampled) < len(draws) and sum(signals) < wanted:
            groups = await self._run(step, draws[len(sampled) :][:wanted], counts)
            sampled += groups
            signals += map(self._has_signal, self._as_trained_on(groups))
        rollouts = [rollout for group in sampled for rollout in group.rollouts]
        # The penalty comes last, since no group must be kept or repeated for its lengths alone.
        if penalty := algorithm.overlong_penalty:
            for rollout in rollouts:
                penalize_overlong(rollout, penalty, self._settings.rollout.max_new_tokens)
        settle_rollouts(rollouts)
        sampled = self._as_trained_on(sampled)
        kept = list(compress(sampled, signals))[:wanted] if algorithm.dynamic_sampling else sampled
        if len(kept) < wanted:
            log.warning(
                "step %d: only %d of %d groups have signal after algorithm.max_sampling_rounds",
                step,
                len(kept),
                wanted,
            )
        return RolloutBatch(sampled, kept), signals

    def _as_trained_on(self, groups: list[Group]) -> list[Group]:
        if not self._is_control:
            return groups
        has_critic = self._settings.algorithm.critic is not None
        return [shuffle_rewards(group, has_critic) for group in groups]

    async def _run(self, step: int, draws: list[Draw], counts: _DrawCounts) -> list[Group]:
        rollout = self._settings.rollout
        requests, state = [], TrainerState(step - 1, self._settings.training.steps)
        for draw in draws:
            environment = self._environments[draw.environment]
            task = environment.train_tasks[draw.row]
            key = (environment.name, task.id)
            counts[key] += 1  # a task that comes twice in a step must not repeat its samples
            seed = derive_seed(self._settings.seed, self._stage, step, *key, counts[key])
            requests.append(GroupRequest(environment, task, seed, state))
        if not rollout.max_staleness:  # otherwise the count would mix the rollouts of several steps
            seats = {each.label: each.policy_seat_count for each in self._settings.environment}
            total = rollout.group_size * sum(seats.get(draw.environment, 1) for draw in draws)
            self._progress.begin_activity("sampling", total)
        groups = await self._runner.run(requests, rollout.group_size, self._limits)
        return [replace(group, weight=d.weight) for group, d in zip(groups, draws, strict=True)]


def _without_stale(batch: RolloutBatch, oldest_version: int) -> RolloutBatch:
    def is_fresh(rollout: Rollout) -> bool:
        return not rollout.turns or rollout.weights_version >= oldest_version

    kept = [Group(list(filter(is_fresh, group.rollouts))) for group in batch.kept]
    dropped = sum(not is_fresh(rollout) for group in batch.kept for rollout in group.rollouts)
    if dropped:
        log.warning("%s older than rollout.max_staleness were dropped", counted(dropped, "rollout"))
    return RolloutBatch(batch.sampled, kept, dropped)
