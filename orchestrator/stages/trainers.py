"""Starts the trainers of a job where its placement puts them, and connects them to an engine."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial

from orchestrator.config.training import TrainingConfig
from orchestrator.inference.engine import Engine
from orchestrator.planning.placement import samples_in_driver, trains_in_driver
from orchestrator.planning.plan import Job
from orchestrator.stages.devices import assign_devices
from orchestrator.stages.resources import Resources
from orchestrator.training.spec import TrainerSpec
from orchestrator.training.trainer import Trainer, distributed_trainers, local_trainers
from orchestrator.training.weight_sync import WeightSync


@asynccontextmanager
async def start_trainers(
    resources: Resources, job: Job, training: TrainingConfig, has_reference: bool = False
) -> AsyncIterator[Mapping[str, Trainer]]:
    config = resources.config
    policy = TrainerSpec(
        config.model, training, resources.initial_weights(job), (config.seed, job.name)
    )
    specs = {"policy": policy}
    if has_reference:
        specs["reference"] = replace(policy, frozen=True)
    resources.progress.begin_activity("loading weights")
    await resources.make_room_for_training()
    if trains_in_driver(config):
        yield local_trainers(specs, resources.device)
        return
    assigned = assign_devices(config, resources.run.cluster)
    devices = {"policy": assigned.trainers, "reference": assigned.reference}
    async with distributed_trainers(specs, devices, config.compute, resources.folder.logs) as own:
        yield own


def weight_sync(resources: Resources, job: Job, policy: Trainer) -> WeightSync:
    return WeightSync(
        policy,
        resources.folder.published,
        len(resources.plan.before(job)),
        shares_model=samples_in_driver(resources.config),
        colocated=resources.config.topology.type == "colocated",
    )


async def current_engine(resources: Resources, sync: WeightSync, version: int) -> Engine:
    """Returns an engine that samples from the policy's current weights."""
    if sync.shared_model:
        return resources.builtin_engine(sync.shared_model, version)
    return await resources.server_engine(await sync.write(version), version)


def profiled_if_due(
    resources: Resources, job: Job, policy: Trainer, step: int
) -> AbstractAsyncContextManager[None]:
    if step != resources.config.training.profile_step:
        return nullcontext()
    on_writing = partial(resources.progress.begin_activity, "writing the profile")
    return policy.profiled(step, resources.folder.logs / f"profile-{job.name}-{step}", on_writing)
