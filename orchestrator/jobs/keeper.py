"""Gets the weights that are being trained onto disk."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import describe
from orchestrator.jobs.workspace import Workspace
from orchestrator.models.loading import Model, save_model
from orchestrator.store.files import atomically

log = logging.getLogger(__name__)


class Keeper:
    def __init__(self, workspace: Workspace, model: Model, stage: str) -> None:
        self._workspace = workspace
        self._model = model
        self._stage = stage
        self._saved_step = 0

    def save_checkpoint(self, step: int) -> None:
        self._checkpoint(step)
        keep = self._workspace.config.training.keep_checkpoints
        self._workspace.folder.prune_checkpoints(self._stage, keep)

    def save_final(self) -> None:
        with atomically(self._workspace.folder.model) as draft:
            self._write(draft)

    @contextmanager
    def rescuing(self) -> Iterator[None]:
        """However training ends, what it learned is kept. No older checkpoint is dropped for
        this one, whose weights may be what went wrong."""
        try:
            yield
        except BaseException:
            if (step := self._workspace.progress.step) > self._saved_step:
                try:
                    log.info("the weights so far are in %s", self._checkpoint(step))
                except Exception as error:
                    log.warning("the weights so far could not be saved: %s", describe(error))
            raise

    def _checkpoint(self, step: int) -> Path:
        folder = self._workspace.folder
        with folder.new_checkpoint(self._stage, step) as draft:
            self._write(draft)
        self._saved_step = step
        return folder.checkpoint(self._stage, step)

    def _write(self, folder: Path) -> None:
        save_model(self._model, folder)
        self._workspace.chat.tokenizer.save_pretrained(folder)
