"""Starts the models of a training job where the plan places them: a trainer for each role, and a
sampler that follows the policy's weights."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Self

import torch

from orchestrator.config.stages import POLICY
from orchestrator.inference.engine import Engine, TimedEngine
from orchestrator.models.profiling import Stopwatch
from orchestrator.planning.placement import samples_in_driver, syncs_in_memory, trains_in_driver
from orchestrator.planning.plan import Job
from orchestrator.rollout.runner import RolloutRunner
from orchestrator.stages.devices import assign_devices
from orchestrator.stages.resources import Resources
from orchestrator.training.spec import TrainerSpec
from orchestrator.training.trainer import Trainer, distributed_trainers, local_trainers
from orchestrator.training.weight_sync import WeightSync


@asynccontextmanager
async def start_trainers(
    specs: Mapping[str, TrainerSpec], resources: Resources
) -> AsyncIterator[Mapping[str, Trainer]]:
    """Trained models share the policy's devices. Frozen ones use the reference's, if it has any."""
    settings = resources.settings
    resources.progress.begin_activity("loading weights")
    await resources.make_room_for_training()
    if trains_in_driver(settings):
        yield local_trainers(specs, resources.device)
        return
    assigned = assign_devices(resources.resolved, resources.run.cluster)
    devices = {role: assigned.reference for role, spec in specs.items() if spec.frozen}
    devices[POLICY.name] = assigned.trainers
    async with distributed_trainers(
        specs, devices, settings.compute, resources.folder.logs
    ) as each:
        yield each


class Sampler:
    """An engine with the policy's weights, and the runner of its rollouts."""

    def __init__(
        self,
        engine: Engine,
        runner: RolloutRunner,
        sync: WeightSync,
        stopwatch: Stopwatch,
        version: int,
    ) -> None:
        self.engine, self.runner = engine, runner
        self._sync, self._stopwatch, self._version = sync, stopwatch, version

    @classmethod
    async def start(
        cls, policy: Trainer, version: int, job: Job, resources: Resources, stopwatch: Stopwatch
    ) -> Self:
        """`version` labels the policy's current weights. It is the number of steps done."""
        settings = resources.settings
        sync = WeightSync(
            policy,
            resources.run.published,
            len(resources.plan.before(job)),
            parameter_bytes=(torch.float32 if settings.model.lora else resources.dtype).itemsize,
            shares_model=samples_in_driver(settings),
            is_local=syncs_in_memory(settings),
            colocated=settings.topology.type == "colocated",
        )
        if sync.shared_model:
            engine = resources.builtin_engine(sync.shared_model, version)
        else:
            engine = await resources.server_engine(await sync.write(version), version)
        timed = TimedEngine(engine, stopwatch.phase)
        return cls(timed, resources.runner(timed), sync, stopwatch, version)

    async def sleep(self) -> None:
        """Frees the engine's memory, if it shares its devices with the trainer."""
        await self.engine.sleep()

    async def wake(self, version: int) -> None:
        """Sends the engine the policy's current weights unless it has this version, and lets it
        sample again."""
        if version != self._version:
            with self._stopwatch.phase("publishing"):
                await self._sync.push(self.engine, version)
            self._version = version
        await self.engine.wake()
