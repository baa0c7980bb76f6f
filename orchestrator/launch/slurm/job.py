"""What a batch job does on its node."""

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
from orchestrator.runtime.child_processes import last_lines, quote_last_lines
from orchestrator.runtime.signals import Interrupted, is_stopping
from orchestrator.slurm_client import SlurmError, run_slurm_command, submitted_jobs
from orchestrator.store.run_folder import RunFolder, utc_now
from orchestrator.wording import counted

log = logging.getLogger(__name__)

# A network file system keeps a lost node's lock for a while.
LOCK_PATIENCE_S = 180.0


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
        """For what went wrong in the script, before the run could begin."""
        with self._locked():
            if retreat := Rollback.inherited(self._folder):
                raise retreat.refuse(f"{reason}. {self._last_lines()}")
            output = os.path.normpath(self._folder.path / self._entry["log"])
            record_failure(self._folder, RunError(f"{reason}; see {output}"))

    def _last_lines(self) -> str:
        with suppress(OSError), (self._folder.path / self._entry["log"]).open("rb") as output:
            return quote_last_lines(last_lines(output.fileno()))
        return ""

    def run(self, progress: Progress) -> None:
        signal.signal(signal.SIGUSR1, self._on_notice)
        try:
            with self._locked():
                self._carry_out(progress)
        except (KeyboardInterrupt, RunError):
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # which a requeue brings
            if not self._folder.stop_request.exists() and self._is_being_evicted():
                self._requeue()
            raise
        finally:
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.lock.acquire(patience_s=LOCK_PATIENCE_S)
        try:
            yield
        finally:
            self._folder.lock.release()

    def _carry_out(self, progress: Progress) -> None:
        try:
            run = self._begin()
        except (InputError, RunError, KeyboardInterrupt) as error:
            if isinstance(error, InputError) and (retreat := Rollback.inherited(self._folder)):
                raise retreat.refuse(error) from None
            record_failure(self._folder, error)
            raise
        try:
            execute_run(run, progress)
        except InputError:
            if not self._folder.refusal.exists():  # or the folder no longer lists this job
                self._note(was_refused=True)
            raise
        self._note(is_done=True)

    def _begin(self) -> OpenRun:
        if self._folder.stop_request.exists():
            raise Interrupted(signal.SIGTERM)
        run = reopen_in_batch_job(self._folder)
        reached, earlier = _reached(run), self._entry.get("starts", [])
        self._note(starts=[*earlier, {"at": utc_now(), "reached": reached}])
        in_vain = sum(start["reached"] == reached for start in earlier)
        if in_vain > run.config.compute.max_restarts:
            raise RunError(
                f"SLURM job {self._id} ran {counted(in_vain, 'time')} without saving any progress, "
                "so it is not requeued again; raise compute.slurm.time or compute.slurm.notice_s, "
                "or lower training.checkpoint_every"
            )
        return replace(run, share=tuple(self._entry["jobs"]), is_last_share=self._is_last)

    def _note(self, **fields: Any) -> None:
        record = self._folder.run()["slurm"]
        jobs = [job | fields if job["id"] == self._id else job for job in record["jobs"]]
        self._folder.update_run(slurm=record | {"jobs": jobs})

    def _on_notice(self, number: int, frame: object) -> None:
        """From SLURM or `rlrun stop`. It must never count as a second signal."""
        if not self._has_notice and not is_stopping():
            self._has_notice = True
            signal.raise_signal(signal.SIGTERM)

    def _is_being_evicted(self) -> bool:
        """A job that was cancelled, or that SLURM is requeuing itself, is no longer running."""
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


def _reached(run: OpenRun) -> list[int]:
    """The jobs that are finished, and the steps that are saved."""
    finished = run.folder.finished_jobs().keys() - {"preflight"}
    saved = (run.folder.checkpoints(job.name).steps() for job in run.plan.training_jobs)
    return [len(finished), sum(max(steps, default=0) for steps in saved)]
