"""Saves and restores checkpoints.

A checkpoint holds the weights and optimizer state of each trained model, the tokenizer, the
method's own state, and the stage's metrics so far. The policy's files are at its top level, so that
it loads as a model. Any other trained model has a subfolder named after its role.
"""

import asyncio
import json
import logging
import shutil
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from orchestrator.config.stages import POLICY
from orchestrator.config.training import TrainingConfig
from orchestrator.errors import InputError, describe_error
from orchestrator.heartbeat import writing_to
from orchestrator.progress import Progress
from orchestrator.runtime.signals import uninterrupted
from orchestrator.store import files
from orchestrator.store.layout import superseded_path
from orchestrator.store.run_folder import RunFolder, TrainProgress
from orchestrator.training.trainer import Trainer

log = logging.getLogger(__name__)

DEFAULT_INTERVAL_S = 600.0
HISTORY_FILE = "history.json"


class Checkpointer:
    def __init__(
        self,
        stage: str,
        trainers: Mapping[str, Trainer],
        save_tokenizer: Callable[[Path], object],
        folder: RunFolder,
        progress: Progress,
        *,
        training: TrainingConfig,
        seed: int,
        best_steps: Callable[[], Collection[int]],
    ) -> None:
        """`trainers` is by role. `best_steps` names the checkpoints that are never pruned."""
        self._stage, self._save_tokenizer = stage, save_tokenizer
        self._trainers = {role: each for role, each in trainers.items() if not each.spec.frozen}
        self._folder, self._progress = folder, progress
        self._training, self._seed, self._best_steps = training, seed, best_steps
        self._checkpoints = folder.checkpoints(stage)
        self._reached = self._saved = TrainProgress()
        self._updates_when_reached = 0
        self._saved_at = time.monotonic()

    async def restore(
        self, earlier_jobs: Sequence[str], later_jobs: Sequence[str]
    ) -> TrainProgress:
        """Loads the newest undamaged checkpoint, if there is one, and rewinds the run's results
        to it. Returns where training continues."""
        results, steps = self._folder.results, self._training.steps
        self._progress.begin_activity("loading weights")
        recorded = results.metrics(self._stage)
        if recorded and (done := recorded[-1]["step"]) > steps:
            raise InputError(f"`{self._stage}` has done {done} steps, and would now have {steps}")
        start = self._reached = self._saved = self._checkpoints.newest_intact()
        if start.step:
            checkpoint = self._checkpoints.path(start.step)
            log.info("resuming from %s", checkpoint)
            for role, trainer in self._trainers.items():
                await trainer.load(_role_folder(checkpoint, role))
            lines = json.loads((checkpoint / HISTORY_FILE).read_bytes())
            results.replace_stage(self._stage, lines, earlier_jobs)
        elif recorded:
            log.warning("%s has no undamaged checkpoint, so it starts again", self._stage)
        if start.step < steps:
            self._rewind(start.step, later_jobs)
        self._progress.begin_stage(self._stage, steps, start.step)
        return start

    async def update_count(self) -> int:
        """Counts the optimizer updates of all models. It shows whether any weights have changed."""
        return sum([await trainer.update_count() for trainer in self._trainers.values()])

    def note_step(self, reached: TrainProgress, update_count: int, is_wasted: bool) -> None:
        """Makes a recorded step the one that the next checkpoint holds. A wasted step that changed
        no weights is skipped, so that a resume tries it again."""
        if not is_wasted or update_count != self._updates_when_reached:
            self._reached, self._updates_when_reached = reached, update_count

    async def save_if_due(self, step: int) -> None:
        every = self._training.checkpoint_every
        is_late = time.monotonic() - self._saved_at > DEFAULT_INTERVAL_S
        if step % every == 0 if every else is_late:
            await self._save_and_prune()

    async def save_if_best(self, step: int) -> None:
        if step in self._best_steps():
            await self._save_and_prune()

    @asynccontextmanager
    async def saving_on_exit(self) -> AsyncIterator[None]:
        """Saves the last completed step, whether the block finishes, fails or is interrupted."""
        try:
            yield
        except BaseException:
            await self._save_after_failure()
            raise
        await self._save_and_prune()  # so that a resume can add steps

    def _rewind(self, step: int, later_jobs: Sequence[str]) -> None:
        """Discards the results after `step`, and those of the jobs that depend on them."""
        folder = self._folder
        if begun := [job for job in later_jobs if folder.checkpoints(job).steps()]:
            raise InputError(
                f"the last weights of `{self._stage}` and their checkpoint are lost, and "
                f"`{begun[0]}` builds on them. Put them back, or to train both again, remove "
                f"{folder.checkpoints(begun[0]).folder}"
            )
        folder.forget_jobs([self._stage, *later_jobs])
        # Any later checkpoint was skipped as damaged, but its weights may still be of use.
        for damaged in (self._checkpoints.path(n) for n in self._checkpoints.steps() if n > step):
            kept = shutil.move(damaged, superseded_path(folder.path, damaged))
            log.warning("the damaged checkpoint is kept as %s", kept)
        folder.results.rewind(self._stage, step, later_jobs)

    async def _save_after_failure(self) -> None:
        """Prunes nothing, because the newest weights may be what went wrong."""
        activity = self._progress.activity
        try:
            with uninterrupted():
                if await self.update_count() != self._updates_when_reached:
                    return  # the weights hold part of a step
                await self._save()
            if self._saved.step:
                log.info("the run so far is in %s", self._checkpoints.path(self._saved.step))
        except Exception as error:
            log.warning("the run so far could not be saved: %s", describe_error(error))
        self._progress.begin_activity(activity)  # the error message names the activity that failed

    async def _save_and_prune(self) -> None:
        with uninterrupted():
            await self._save()
            self._checkpoints.prune(self._training.keep_checkpoints, self._best_steps())

    async def _save(self) -> None:
        if self._reached == self._saved:
            return
        self._progress.begin_activity("saving a checkpoint")
        with ExitStack() as commit:
            draft = commit.enter_context(self._checkpoints.new(self._reached, self._seed))
            commit.enter_context(writing_to(draft))
            for role, trainer in self._trainers.items():
                _role_folder(draft, role).mkdir(parents=True, exist_ok=True)
                await trainer.save(_role_folder(draft, role))
            self._save_tokenizer(draft)
            lines = self._folder.results.metrics(self._stage)
            files.write_json(draft / HISTORY_FILE, lines[: self._reached.step])
            await asyncio.to_thread(commit.close)  # sampling may go on during the checksums
        self._saved, self._saved_at = self._reached, time.monotonic()


def _role_folder(checkpoint: Path, role: str) -> Path:
    return checkpoint if role == POLICY.name else checkpoint / role
