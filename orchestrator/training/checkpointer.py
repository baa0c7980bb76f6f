"""Saves and restores checkpoints."""

import asyncio
import json
import logging
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from orchestrator.errors import InputError, describe_error
from orchestrator.heartbeat import writing_to
from orchestrator.planning.plan import Job
from orchestrator.reporting.history import stage_histories
from orchestrator.runtime.signals import uninterrupted
from orchestrator.stages.outputs import new_output
from orchestrator.stages.resources import Resources
from orchestrator.store import files
from orchestrator.store.layout import superseded_path
from orchestrator.store.run_folder import TrainProgress
from orchestrator.training.trainer import Trainer

log = logging.getLogger(__name__)

DEFAULT_INTERVAL_S = 600.0
HISTORY_FILE = "history.json"


class Checkpointer:
    def __init__(self, resources: Resources, job: Job, trainer: Trainer) -> None:
        self._resources = resources
        self._job = job
        self._trainer = trainer
        self._training = resources.config.training
        self._checkpoints = resources.folder.checkpoints(job.name)
        self._reached = self._saved = TrainProgress()
        self._updates_when_reached = 0
        self._saved_at = time.monotonic()

    async def restore(self, steps: int) -> TrainProgress:
        """Takes the model, the optimiser and the folder back to the newest whole checkpoint."""
        results, progress = self._resources.folder.results, self._resources.progress
        progress.begin_activity("loading weights")
        recorded = results.metrics(self._job.name)
        if recorded and (done := recorded[-1]["step"]) > steps:
            raise InputError(
                f"`{self._job.name}` has done {done} steps, and would now have {steps}"
            )
        start = self._reached = self._saved = self._checkpoints.newest_whole()
        if start.step:
            checkpoint = self._checkpoints.path(start.step)
            log.info("going on from %s", checkpoint)
            await self._trainer.load(checkpoint)
            lines = json.loads((checkpoint / HISTORY_FILE).read_bytes())
            results.replace_stage(self._job.name, lines, self._resources.plan.before(self._job))
        elif recorded:
            log.warning("%s has no whole checkpoint, so it starts again", self._job.name)
        if start.step < steps:
            self._rewind(start.step)
        progress.begin_stage(self._job.name, steps, start.step)
        return start

    async def updates(self) -> int:
        return await self._trainer.update_count()

    def reach(self, position: TrainProgress, was_wasted: bool, updates: int) -> None:
        """A step is done and recorded. One that an outage wasted, a resume tries again."""
        if not was_wasted or updates != self._updates_when_reached:
            self._reached, self._updates_when_reached = position, updates

    async def save_if_due(self, step: int) -> None:
        every = self._training.checkpoint_every
        is_late = time.monotonic() - self._saved_at > DEFAULT_INTERVAL_S
        if step % every == 0 if every else is_late:
            await self._save_and_prune()

    async def save_if_best(self, step: int) -> None:
        if self._best_step() == step:
            await self._save_and_prune()

    @asynccontextmanager
    async def keeping(self) -> AsyncIterator[None]:
        """However training ends, what it learned is kept."""
        try:
            yield
        except BaseException:
            await self._rescue()
            raise
        await self._save_and_prune()  # so that the stage can be extended
        self._resources.progress.begin_activity("saving the weights")
        with new_output(self._job, self._resources.plan, self._resources.folder) as draft:
            await self._trainer.save_weights(draft, merge=not self._job.saves_adapter)
            self._resources.renderer.tokenizer.save_pretrained(draft)

    def _rewind(self, step: int) -> None:
        folder, later = self._resources.folder, self._resources.plan.after(self._job)
        if begun := [job.name for job in later if folder.checkpoints(job.name).steps()]:
            raise InputError(
                f"the last weights of `{self._job.name}` and their checkpoint are lost, and "
                f"`{begun[0]}` builds on them. Put them back, or to train both again, remove "
                f"{folder.checkpoints(begun[0]).folder}"
            )
        folder.forget_jobs(job.name for job in (self._job, *later))
        # The later checkpoints were passed over as damaged, but their weights may be whole.
        for damaged in (self._checkpoints.path(n) for n in self._checkpoints.steps() if n > step):
            kept = shutil.move(damaged, superseded_path(folder.path, damaged))
            log.warning("the damaged checkpoint is kept as %s", kept)
        folder.results.rewind(self._job.name, step, [job.name for job in later])

    async def _rescue(self) -> None:
        """No older checkpoint is dropped for this one, whose weights may be what went wrong."""
        progress = self._resources.progress
        activity = progress.activity
        try:
            with uninterrupted():
                if await self.updates() != self._updates_when_reached:
                    return  # the weights hold part of a step
                await self._save()
            if self._saved.step:
                log.info("the run so far is in %s", self._checkpoints.path(self._saved.step))
        except Exception as error:
            log.warning("the run so far could not be saved: %s", describe_error(error))
        progress.begin_activity(activity)  # what failed is told by it

    async def _save_and_prune(self) -> None:
        with uninterrupted():
            await self._save()
            self._checkpoints.prune(self._training.keep_checkpoints, self._best_step())

    async def _save(self) -> None:
        if self._reached == self._saved:
            return
        self._resources.progress.begin_activity("saving a checkpoint")
        seed = self._resources.config.seed
        with ExitStack() as sealing:
            draft = sealing.enter_context(self._checkpoints.new(self._reached, seed))
            sealing.enter_context(writing_to(draft))
            await self._trainer.save(draft)
            self._resources.renderer.tokenizer.save_pretrained(draft)
            lines = self._resources.folder.results.metrics(self._job.name)
            files.write_json(draft / HISTORY_FILE, lines[: self._reached.step])
            await asyncio.to_thread(sealing.close)  # sampling may go on during the checksums
        self._saved, self._saved_at = self._reached, time.monotonic()

    def _best_step(self) -> int | None:
        return stage_histories(self._resources.folder)[self._job.name].best_step
