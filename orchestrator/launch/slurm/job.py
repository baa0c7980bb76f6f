"""Executes a run inside a SLURM batch job, and requeues the job when its time runs out."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, RunError
from orchestrator.launch.resume import reopen_in_batch_job
from orchestrator.launch.rollback import Rollback
from orchestrator.launch.run import OpenRun, execute_run, record_failure
from orchestrator.progress import Progress
from orchestrator.runtime.child_processes import quote_last_lines, read_last_lines
from orchestrator.runtime.signals import Interrupted, is_stopping
from orchestrator.slurm_client import SlurmError, run_slurm_command, submitted_jobs
from orchestrator.store.run_folder import RunFolder, utc_now
from orchestrator.wording import counted

log = logging.getLogger(__name__)

# A network file system keeps a lost node's lock for a while.
LOCK_WAIT_S = 180.0


class BatchJob:
    def __init__(self, path: Path) -> None:
        get = os.environ.get
        array, task = get("SLURM_ARRAY_JOB_ID"), get("SLURM_ARRAY_TASK_ID")
        self._id = f"{array}_{task}" if array else get("SLURM_JOB_ID", "")
        self._folder, self._has_notice = RunFolder.open(path), False
        jobs = submitted_jobs(self._folder.run(), self._folder.path)
        if not (own := [job for job in jobs if job["id"] == self._id]):
            raise InputError(f"{path} is not waiting for this job; submit it with `rlrun resume`")
        self._entry, self._is_last = own[0], own[0] == jobs[-1]

    def fail(self, reason: str) -> None:
        """Records an error of the batch script, from before the run could begin."""
        output = Path(os.path.normpath(self._folder.path / self._entry["log"]))
        with self._locked():
            if rollback := Rollback.inherited(self._folder):
                raise rollback.refuse(f"{reason}. {quote_last_lines(read_last_lines(output))}")
            record_failure(self._folder, RunError(f"{reason}; see {output}"))

    def run(self, progress: Progress) -> None:
        signal.signal(signal.SIGUSR1, self._on_notice)
        try:
            with self._locked():
                self._execute(progress)
        except (KeyboardInterrupt, RunError):
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # SLURM sends it when it requeues the job
            if not self._folder.stop_request.exists() and self._is_being_evicted():
                self._requeue()
            raise
        finally:
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.lock.acquire(wait_s=LOCK_WAIT_S)
        try:
            yield
        finally:
            self._folder.lock.release()

    def _execute(self, progress: Progress) -> None:
        try:
            run = self._begin()
        except (InputError, RunError, KeyboardInterrupt) as error:
            if isinstance(error, InputError) and (rollback := Rollback.inherited(self._folder)):
                raise rollback.refuse(error) from None
            record_failure(self._folder, error)
            raise
        try:
            execute_run(run, progress)
        except InputError:
            if not self._folder.refusal.exists():  # a folder that was rolled back lacks this job
                self._update_entry(was_refused=True)
            raise
        self._update_entry(is_done=True)

    def _begin(self) -> OpenRun:
        if self._folder.stop_request.exists():
            raise Interrupted(signal.SIGTERM)
        run = reopen_in_batch_job(self._folder)
        reached, earlier = _saved_progress(run), self._entry.get("starts", [])
        self._update_entry(starts=[*earlier, {"at": utc_now(), "reached": reached}])
        fruitless_starts = sum(start["reached"] == reached for start in earlier)
        if fruitless_starts > run.config.compute.max_restarts:
            raise RunError(
                f"SLURM job {self._id} ran {counted(fruitless_starts, 'time')} without saving any "
                "progress, so it is not requeued again; raise compute.slurm.time or "
                "compute.slurm.notice_s, or lower training.checkpoint_every"
            )
        return replace(
            run, assigned_jobs=tuple(self._entry["jobs"]), is_last_batch_job=self._is_last
        )

    def _update_entry(self, **fields: Any) -> None:
        record = self._folder.run()["slurm"]
        jobs = [job | fields if job["id"] == self._id else job for job in record["jobs"]]
        self._folder.update_run(slurm=record | {"jobs": jobs})

    def _on_notice(self, number: int, frame: object) -> None:
        """Handles SIGUSR1, which SLURM sends before the time limit and `rlrun stop` sends too. It
        must never count as a second signal."""
        if not self._has_notice and not is_stopping():
            self._has_notice = True
            signal.raise_signal(signal.SIGTERM)

    def _is_being_evicted(self) -> bool:
        """Whether the job is losing its node to the time limit or to preemption. A job that was
        cancelled, or that SLURM is requeuing itself, is no longer in the RUNNING state."""
        fields = "--Format=State:|,Reason:|,PreemptTime:"
        with suppress(SlurmError, ValueError):
            answer = run_slurm_command(
                "squeue", "--noheader", "--all", f"--jobs={self._id}", fields
            )
            state, reason, preempted_at = answer.strip().split("|")
            is_due = self._has_notice or preempted_at[:1].isdigit()
            return (state == "RUNNING" and is_due) or reason == "TimeLimit"
        return False

    def _requeue(self) -> None:
        self._folder.finish("interrupted", f"SLURM job {self._id} ran out of time on its node")
        log.info("SLURM job %s goes back to the queue", self._id)
        try:
            run_slurm_command("scontrol", "requeue", self._id)
        except SlurmError as error:
            reason = f"SLURM job {self._id} ran out of time, and could not be requeued: {error}"
            record_failure(self._folder, RunError(reason))


def _saved_progress(run: OpenRun) -> list[int]:
    """The number of finished jobs, and that of the steps in checkpoints and the saved chunks of
    samples."""
    finished = run.folder.finished_jobs().keys() - {"preflight"}
    saved = (run.folder.checkpoints(job.name).steps() for job in run.plan.training_jobs)
    chunks = len(run.folder.results.sample_chunks())
    return [len(finished), chunks + sum(max(steps, default=0) for steps in saved)]
