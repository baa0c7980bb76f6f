"""The trainer of one model, as a stage uses it.

A `Trainer` knows nothing about any algorithm: it takes `Datum`s and a loss. The computation is
done by a `Worker`, either in this process or on each of the ranks that torchrun starts.
"""

import asyncio
import logging
import math
import pickle
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import torch

from orchestrator.cluster.base import DeviceAssignment
from orchestrator.config.compute import ComputeConfig
from orchestrator.config.stages import POLICY
from orchestrator.errors import InputError, describe_error
from orchestrator.models.device import device_kind
from orchestrator.models.profiling import profiled
from orchestrator.models.text_model import Model
from orchestrator.runtime.signals import abort_with
from orchestrator.training.datum import Datum, Loss, Output, Totals, with_image_bytes
from orchestrator.training.distributed import world_size
from orchestrator.training.peak_memory import PeakMemory
from orchestrator.training.ranks.group import RankGroup
from orchestrator.training.spec import TrainerSpec
from orchestrator.training.worker import UpdateResult, Worker

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Trainer:
    """Runs and trains the model of one role, such as the policy or the reference."""

    def __init__(self, role: str, spec: TrainerSpec, workers: Worker | RankGroup[Worker]) -> None:
        self.role, self.spec, self.workers = role, spec, workers

    @property
    def world_size(self) -> int:
        """The number of processes that hold the model between them."""
        return world_size() if isinstance(self.workers, Worker) else self.workers.size

    @property
    def is_on_gpu(self) -> bool:
        if isinstance(self.workers, Worker):
            return device_kind(self.workers.device) == "gpu"
        return self.workers.is_on_gpu

    @property
    def local_model(self) -> Model | None:
        """The model itself, if it is in this process."""
        return self.workers.model(self.role) if isinstance(self.workers, Worker) else None

    async def forward(self, data: Sequence[Datum], temperature: float = 1.0) -> list[Output]:
        """Computes each datum's logprobs, without gradients. The data are packed exactly as
        `update` would pack them, so the two round alike."""
        return await self._call(Worker.forward, self._sent(data), temperature) if data else []

    async def update(
        self,
        data: Sequence[Datum],
        loss: Loss,
        step: int,
        totals: Totals | None = None,
        temperature: float = 1.0,
    ) -> UpdateResult:
        """Accumulates the gradient of `loss` over the data, and applies one optimizer update at
        the learning rate of `step`. By default, `totals` counts the data."""
        self._check_update(data, loss)
        totals = totals or Totals(len(data), sum(datum.token_count for datum in data))
        result = await self._call(Worker.update, self._sent(data), loss, step, totals, temperature)
        if not math.isfinite(result.grad_norm):
            log.warning("step %d: the gradient is not finite, so an update was skipped", step)
        return result

    async def update_count(self) -> int:
        """Counts the updates that have begun to change the weights since the trainer started."""
        return await self._call(Worker.update_count)

    async def move_weights(self, rate: float) -> None:
        """For a trial: moves the weights as the latest update would have at this rate."""
        await self._call(Worker.move_weights, rate)

    async def dither_weights(self) -> None:
        """For a trial: keeps bfloat16 from rounding away a small move."""
        await self._call(Worker.dither_weights)

    async def reset_peak_memory(self) -> None:
        await self._call(Worker.reset_peak_memory)

    async def peak_memory(self) -> list[PeakMemory]:
        """Returns the peak of each rank."""
        return await self._call(Worker.peak_memory)

    async def trained_parameters(self) -> int:
        """Counts the numbers that `save_weights` writes."""
        return await self._call(Worker.trained_parameters)

    async def save(self, folder: Path) -> None:
        """Writes the weights and the optimizer's state. Any number of ranks can load them."""
        await self._call(Worker.save, folder)

    async def load(self, folder: Path) -> None:
        """Restores what `save` wrote."""
        await self._call(Worker.load, folder)

    async def save_weights(self, folder: Path, merge: bool = False) -> None:
        """Writes the model, or with LoRA its adapter. `merge` writes the model with the adapter
        merged in, after which the trainer cannot be used."""
        await self._call(Worker.save_weights, folder, merge)

    async def empty_cache(self) -> None:
        """Frees the GPU memory that torch has cached, for an inference server on the same GPUs."""
        if isinstance(self.workers, Worker):
            self.workers.empty_cache()
        else:
            await self.workers.call(Worker.empty_cache)

    @asynccontextmanager
    async def profiled(
        self, step: int, folder: Path, on_writing: Callable[[], object] = lambda: None
    ) -> AsyncIterator[None]:
        """Profiles the process that holds the model, or the first rank, during the block."""
        if isinstance(self.workers, Worker):
            with profiled(step, folder, self.workers.device, on_writing):
                yield
        else:
            await self.workers.call(Worker.start_profile, step, folder)
            yield
            on_writing()
            await self.workers.call(Worker.finish_profile)

    async def _call(
        self,
        method: Callable[Concatenate[Worker, str, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        if isinstance(self.workers, Worker):
            return method(self.workers, self.role, *arguments, **keywords)
        return await self.workers.call(method, self.role, *arguments, **keywords)

    def _sent(self, data: Sequence[Datum]) -> Sequence[Datum]:
        return data if isinstance(self.workers, Worker) else with_image_bytes(data)

    def _check_update(self, data: Sequence[Datum], loss: Loss) -> None:
        if self.spec.frozen:
            raise ValueError(f"the {self.role} model is frozen, and cannot be updated")
        if not data:
            raise ValueError("an update needs at least one datum")
        if any(datum.fields.keys() != data[0].fields.keys() for datum in data):
            raise ValueError("all data of an update must have the same fields")
        if not isinstance(self.workers, Worker):
            try:
                pickle.dumps(loss)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise InputError(
                    f"the loss cannot be sent to the trainer's ranks ({describe_error(error)}); "
                    "define it as a function or a class at the top level of its file"
                ) from error


def local_trainers(specs: Mapping[str, TrainerSpec], device: torch.device) -> dict[str, Trainer]:
    """Loads the model of each role into this process."""
    worker = Worker(specs, device)
    return {role: Trainer(role, spec, worker) for role, spec in specs.items()}


@asynccontextmanager
async def distributed_trainers(
    specs: Mapping[str, TrainerSpec],
    devices: Mapping[str, Sequence[DeviceAssignment]],
    compute: ComputeConfig,
    logs: Path,
) -> AsyncIterator[dict[str, Trainer]]:
    """Starts ranks on each role's devices, and stops them at the end of the block. A role without
    devices shares the policy's ranks."""
    hosts = {role: role if devices.get(role) else POLICY.name for role in specs}
    groups: dict[str, RankGroup[Worker]] = {}
    async with AsyncExitStack() as stack:
        starts = []
        for host in dict.fromkeys(hosts.values()):
            name = "trainer" if host == POLICY.name else host
            group = groups[host] = RankGroup(name, logs, on_death=abort_with)
            stack.push_async_callback(group.close)
            hosted = {role: spec for role, spec in specs.items() if hosts[role] == host}
            build = partial(Worker, hosted, seeds_steps=True)
            starts.append(asyncio.create_task(group.start(devices[host], compute, build)))
        try:
            await asyncio.gather(*starts)
        finally:
            for start in starts:
                start.cancel()
            await asyncio.wait(starts)
        yield {role: Trainer(role, spec, groups[hosts[role]]) for role, spec in specs.items()}
