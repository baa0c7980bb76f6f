"""Sends the trainer's weights to the inference engine."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from orchestrator.config.training import TrainingConfig
from orchestrator.inference.engine import Engine, NewWeights
from orchestrator.jobs.profiling import profile_folder
from orchestrator.jobs.randomness import seed_global_generators
from orchestrator.models.loading import Model, trained_weights
from orchestrator.models.profiling import Stopwatch
from orchestrator.models.source import ModelSource
from orchestrator.planning.placement import samples_in_driver, trains_in_driver
from orchestrator.planning.plan import Job
from orchestrator.rollout.collector import RolloutBatch
from orchestrator.runtime.signals import abort_with
from orchestrator.seeding import derive_seed
from orchestrator.stages.devices import assign_devices
from orchestrator.stages.resources import Resources
from orchestrator.store import files
from orchestrator.store.layout import VERSIONS_KEPT, step_name
from orchestrator.training.learner import InProcess, Learner, Learners, Metrics
from orchestrator.training.ranks.group import RankGroup
from orchestrator.training.scorer import Scorer
from orchestrator.training.spec import TrainerSpec


class Crew:
    learners: Learners

    def __init__(self, workspace: Resources, job: Job, training: TrainingConfig) -> None:
        self._workspace, self._job = workspace, job
        config, kind = workspace.config, job.kind
        assert kind in ("rl", "sft")
        seed = derive_seed(config.seed, job.name, "lora")
        self._recipe = TrainerSpec(kind, config, training, workspace.initial_weights(job), seed)
        self._shared_model: Model | None = None
        self._reference: RankGroup[Scorer] | None = None
        self._ending = AsyncExitStack()
        self.stopwatch = Stopwatch(workspace.device)

    async def __aenter__(self) -> Self:
        workspace = self._workspace
        workspace.progress.begin_activity("loading weights")
        await workspace.make_room_for_training()
        if trains_in_driver(workspace.config):
            learner = Learner(self._recipe, workspace.device)
            self.learners = InProcess(learner)
            self._shared_model = learner.model if samples_in_driver(workspace.config) else None
            return self
        async with AsyncExitStack() as ending:
            await self._start_ranks(ending)
            self._ending = ending.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._ending.aclose()

    async def engine(self, version: int) -> Engine:
        """It samples from the trainer's weights as they are now."""
        if self._shared_model:
            return self._workspace.builtin_engine(self._shared_model, version)
        weights = ModelSource(str(await self._save(version)), adapted=self._recipe.weights.base)
        return await self._workspace.server_engine(weights, version)

    async def weights(self, version: int) -> NewWeights:
        if self._shared_model:
            return trained_weights(self._shared_model)
        with self.stopwatch.phase("publishing"):
            return await self._save(version)

    async def reinforce(self, batch: RolloutBatch, step: int) -> Metrics:
        """Sets each rollout's advantage too."""
        started = time.perf_counter()
        scores = await self._reference.call(Scorer.score, batch.kept) if self._reference else None
        scoring = time.perf_counter() - started if self._reference else 0.0
        if isinstance(self.learners, RankGroup):
            await self.learners.call(_seed, self._recipe.config.seed, self._job.name, step)
        probe = batch.sampled[0]
        update = await self.learners.call(Learner.reinforce, batch.kept, probe, step, scores)
        for group, advantages in zip(batch.kept, update.advantages, strict=True):
            for rollout, advantage in zip(group.rollouts, advantages, strict=True):
                rollout.advantage = advantage
        return update.metrics | {
            "scoring_seconds": scoring + (update.metrics["scoring_seconds"] or 0)
        }

    async def _start_ranks(self, ending: AsyncExitStack) -> None:
        workspace, compute = self._workspace, self._workspace.config.compute
        places = assign_devices(workspace.config, workspace.run.cluster)
        recipe = replace(
            self._recipe,
            is_reference_apart=bool(places.reference) and self._job.kind == "rl",
            profile=profile_folder(workspace, self._job.name),
        )
        self.learners = trainer = RankGroup[Learner](
            "trainer", workspace.folder.logs, on_loss=abort_with
        )
        ending.push_async_callback(trainer.close)
        starts = [trainer.start(places.trainers, compute, partial(Learner, recipe))]
        if recipe.is_reference_apart:
            self._reference = RankGroup[Scorer](
                "reference", workspace.folder.logs, on_loss=abort_with
            )
            ending.push_async_callback(self._reference.close)
            starts.append(self._reference.start(places.reference, compute, partial(Scorer, recipe)))
        tasks = [asyncio.create_task(start) for start in starts]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _save(self, version: int) -> Path:
        """Neither synced nor checksummed, since no resume reads it."""
        published = self._workspace.folder.published
        folder = (
            published / f"{len(self._workspace.plan.before(self._job)):03d}-{step_name(version)}"
        )
        folder.mkdir(parents=True)
        for old in sorted(published.iterdir())[:-VERSIONS_KEPT]:
            files.remove(old)
        await self.learners.call(Learner.save, folder)
        if self._workspace.config.topology.type == "colocated":
            await self.learners.call(Learner.make_room)
        return folder


def _seed(_: Learner, *names: int | str) -> None:
    """Alike on every rank, since each computes the advantages, perhaps with a user's code."""
    seed_global_generators(*names)
