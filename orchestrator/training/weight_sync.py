"""Sends the trainer's weights to the inference engine.

The built-in engine in the trainer's process shares the model itself, so nothing is copied. Any
other engine loads each version from a folder that the trainer writes, in shared memory if it can.
"""

import logging
from collections import deque
from contextlib import suppress
from pathlib import Path

from orchestrator.inference.engine import Engine
from orchestrator.models.loading import trained_weights
from orchestrator.models.source import ModelSource
from orchestrator.runtime.shared_memory import SHARED_MEMORY, SharedMemoryFolder
from orchestrator.store import files
from orchestrator.store.layout import VERSIONS_KEPT, step_name
from orchestrator.training.trainer import Trainer
from orchestrator.wording import size as describe_size

log = logging.getLogger(__name__)


class PublishedWeights:
    """The folders of the newest versions. They outlast a job, as its inference servers do."""

    def __init__(self, on_disk: Path) -> None:
        self._on_disk, self._in_memory = on_disk, SharedMemoryFolder()
        self._versions: deque[Path] = deque()
        self._has_fallen_back = False

    def new_folder(self, name: str, size: int, is_local: bool) -> Path:
        """Removes the oldest version, and creates a folder for one of `size` bytes. `is_local` says
        that the trainer and all servers share this machine's memory."""
        while len(self._versions) >= VERSIONS_KEPT:
            with suppress(FileNotFoundError):
                files.remove(self._versions.popleft())
        parent = self._in_memory.with_room_for(size) if is_local else None
        if is_local and not parent and not self._has_fallen_back:
            self._has_fallen_back = True
            log.info(
                "%s has no room to spare for %s of weights, so they go through the run folder, "
                "which is slower. In Docker, raise --shm-size",
                SHARED_MEMORY,
                describe_size(size),
            )
        folder = (parent or self._on_disk) / name
        folder.mkdir(parents=True)
        self._versions.append(folder)
        return folder

    async def close(self) -> None:
        """The launcher removes the folder on disk."""
        self._in_memory.close()


class WeightSync:
    def __init__(
        self,
        trainer: Trainer,
        published: PublishedWeights,
        job_index: int,
        *,
        parameter_bytes: int,
        shares_model: bool,
        is_local: bool,
        colocated: bool,
    ) -> None:
        """`job_index` is the job's position in the plan, which tells the versions of jobs apart.
        `colocated` says that the engine runs on the trainer's GPUs."""
        self._trainer, self._published, self._job_index = trainer, published, job_index
        self._parameter_bytes = parameter_bytes
        self._is_local, self._colocated = is_local, colocated
        self.shared_model = trainer.local_model if shares_model else None
        """The model to build the engine on, if the engine runs in this process."""

    async def push(self, engine: Engine, version: int) -> None:
        """Makes the engine sample from the trainer's current weights."""
        if self.shared_model:
            await engine.update_weights(trained_weights(self.shared_model), version)
        else:
            await engine.update_weights(Path((await self.write(version)).location), version)

    async def write(self, version: int) -> ModelSource:
        """Writes the current weights for inference servers. The files are neither fsynced nor
        checksummed, because no resume reads them."""
        name = f"{self._job_index:03d}-{step_name(version)}"
        size = self._parameter_bytes * await self._trainer.trained_parameters()
        target = self._published.new_folder(name, size, self._is_local)
        await self._trainer.save_weights(target)
        if self._colocated:
            await self._trainer.empty_cache()
        return ModelSource(str(target), adapted=self._trainer.spec.weights.base)
