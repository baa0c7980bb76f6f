"""Sends the trainer's weights to the inference engine.

The built-in engine in the trainer's process shares the model itself, so nothing is copied. Any
other engine loads each version from a folder that the trainer writes.
"""

from pathlib import Path

from orchestrator.inference.engine import Engine
from orchestrator.models.loading import trained_weights
from orchestrator.models.source import ModelSource
from orchestrator.store import files
from orchestrator.store.layout import VERSIONS_KEPT, step_name
from orchestrator.training.trainer import Trainer


class WeightSync:
    def __init__(
        self, trainer: Trainer, folder: Path, job_index: int, *, shares_model: bool, colocated: bool
    ) -> None:
        """`job_index` is the job's position in the plan, which orders the versions in `folder`
        across jobs. `colocated` says that the engine runs on the trainer's GPUs."""
        self._trainer, self._folder, self._job_index = trainer, folder, job_index
        self._colocated = colocated
        self.shared_model = trainer.local_model if shares_model else None
        """The model to build the engine on, if the engine runs in this process."""

    async def push(self, engine: Engine, version: int) -> None:
        """Makes the engine sample from the trainer's current weights."""
        if self.shared_model:
            await engine.update_weights(trained_weights(self.shared_model), version)
        else:
            await engine.update_weights(Path((await self.write(version)).location), version)

    async def write(self, version: int) -> ModelSource:
        """Writes the current weights for inference servers, and removes the oldest versions. The
        files are neither fsynced nor checksummed, because no resume reads them."""
        target = self._folder / f"{self._job_index:03d}-{step_name(version)}"
        target.mkdir(parents=True)
        for old in sorted(self._folder.iterdir())[:-VERSIONS_KEPT]:
            files.remove(old)
        await self._trainer.save_weights(target)
        if self._colocated:
            await self._trainer.empty_cache()
        return ModelSource(str(target), adapted=self._trainer.spec.weights.base)
