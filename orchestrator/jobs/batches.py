"""The groups that each training step learns from."""

import logging
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from orchestrator.environments.stream import task_stream
from orchestrator.jobs.workspace import Workspace
from orchestrator.records import Group
from orchestrator.rollout.player import Draw, Player
from orchestrator.seeding import derive_seed
from orchestrator.training.algorithms.overlong import penalize_overlong

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    sampled: list[Group]
    kept: list[Group]


class Batches:
    def __init__(self, workspace: Workspace, player: Player, stage: str, tasks_drawn: int) -> None:
        self.tasks_drawn = tasks_drawn
        self._workspace = workspace
        self._config = config = workspace.config
        self._player = player
        self._stage = stage
        weights = [environment.weight for environment in config.environment]
        seed = derive_seed(config.seed, stage)
        self._tasks = task_stream(workspace.environments, weights, seed, skip=tasks_drawn)

    async def collect(self, step: int) -> Batch:
        # The penalty comes last: a difference in length alone must not keep a group in.
        batch = await self._sample(step)
        if penalty := self._config.algorithm.overlong_penalty:
            for group in batch.sampled:
                for rollout in group.rollouts:
                    penalize_overlong(rollout, penalty, self._config.rollout.max_new_tokens)
        return batch

    async def _sample(self, step: int) -> Batch:
        algorithm, wanted = self._config.algorithm, self._config.rollout.prompts_per_step
        seen: Counter[tuple[str, str]] = Counter()
        sampled = await self._round(step, seen)
        if not algorithm.dynamic_sampling:
            return Batch(sampled, sampled)
        for _ in range(algorithm.max_sampling_rounds - 1):
            if sum(group.has_signal for group in sampled) >= wanted:
                break
            sampled += await self._round(step, seen)
        kept = [group for group in sampled if group.has_signal][:wanted]
        if len(kept) < wanted:
            log.warning(
                "step %d: only %d of %d groups have signal after algorithm.max_sampling_rounds",
                step,
                len(kept),
                wanted,
            )
        return Batch(sampled, kept)

    async def _round(self, step: int, seen: Counter[tuple[str, str]]) -> list[Group]:
        rollout = self._config.rollout
        draws = []
        for environment, task in islice(self._tasks, rollout.prompts_per_step):
            key = (environment.name, task.id)
            seen[key] += 1  # a task that comes twice in a step must not repeat its samples
            seed = derive_seed(self._config.seed, self._stage, step, *key, seen[key])
            draws.append(Draw(environment, task, seed))
        self.tasks_drawn += len(draws)
        self._workspace.progress.begin_activity("sampling", rollout.batch_size)
        return await self._player.play(draws, rollout.group_size, self._workspace.rules(rollout))
