"""Starts and watches a sweep's trials, as local processes or as SLURM jobs."""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from orchestrator.launch.control import start_in_background
from orchestrator.launch.run import OpenRun
from orchestrator.launch.slurm.monitor import (
    LOG_POLL_S,
    UnreachableTimer,
    is_hang_up,
    live_job_state,
    record_jobs_ended,
    request_stop,
    stop_gracefully,
)
from orchestrator.launch.slurm.submit import submit_arrays
from orchestrator.runtime.signals import STOP_DEADLINE_S, Interrupted, uninterrupted
from orchestrator.store import files
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.sweep_folder import SweepFolder
from orchestrator.sweeps.slots import TrialSlot

log = logging.getLogger(__name__)

PROCESS_POLL_S = 0.1


@dataclass
class LocalTrial:
    folder: RunFolder
    slot: TrialSlot
    process: subprocess.Popen[bytes]
    is_stopping: bool = False

    def stop(self) -> None:
        """Signals only once, since a second signal would stop it from saving a checkpoint."""
        if not self.is_stopping:
            self.is_stopping = True
            self.process.terminate()


class LocalPool:
    """Runs each trial in a process of its own, in one of the slots."""

    def __init__(self, slots: list[TrialSlot]) -> None:
        self.free = list(slots)
        self.trials: dict[str, LocalTrial] = {}

    def start(self, name: str, run: OpenRun) -> None:
        """The caller must hold the lock of the run's folder."""
        with uninterrupted():
            slot = self.free[0]
            process = start_in_background(run.folder, [f"--parent={os.getpid()}"], slot.environment)
            self.trials[name] = LocalTrial(run.folder, self.free.pop(0), process)

    def adopt(self, name: str, folder: RunFolder) -> bool:
        """There is never a trial to adopt, since no process outlives the command that started
        it."""
        return False

    @property
    def is_busy(self) -> bool:
        return bool(self.trials)

    def pause(self) -> None:
        time.sleep(PROCESS_POLL_S)

    def reap(self) -> Iterator[str]:
        """Yields the names of the trials that have ended."""
        for name, trial in list(self.trials.items()):
            if trial.process.poll() is not None:
                self.free.append(self.trials.pop(name).slot)
                yield name

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        """Stops the trials. Each has time to save a checkpoint, unless a second signal comes."""
        deadline = time.monotonic() + STOP_DEADLINE_S
        try:
            for trial in self.trials.values():
                trial.stop()
            for trial in self.trials.values():
                with suppress(subprocess.TimeoutExpired):
                    trial.process.wait(max(0, deadline - time.monotonic()))
        finally:
            for trial in self.trials.values():
                trial.process.kill()
                trial.process.wait()


@dataclass
class SlurmTrial:
    folder: RunFolder
    is_stopping: bool = False

    def stop(self) -> None:
        self.is_stopping = True
        request_stop([self.folder])


class SlurmPool:
    """Runs trials as SLURM jobs. Those started since the last `pause` are submitted together."""

    def __init__(
        self, name: str, folder: SweepFolder, at_once: int | None, is_adaptive: bool
    ) -> None:
        self._name, self._folder = name, folder
        self._at_once, self._is_adaptive = at_once, is_adaptive
        self._unsubmitted: dict[str, OpenRun] = {}
        self._patience = UnreachableTimer()
        self.trials: dict[str, SlurmTrial] = {}

    @property
    def free(self) -> bool:
        """An adaptive search must wait for results. Otherwise, SLURM itself enforces the limit."""
        running = len(self.trials) + len(self._unsubmitted)
        return not (self._is_adaptive and self._at_once and running >= self._at_once)

    def start(self, name: str, run: OpenRun) -> None:
        self._unsubmitted[name] = run

    def adopt(self, name: str, folder: RunFolder) -> bool:
        """Watches a trial that an earlier command submitted, if it is still queued or running."""
        if not folder.exists():
            return False
        if is_live := live_job_state(folder) is not None:
            self.trials[name] = SlurmTrial(folder)
        else:
            record_jobs_ended(folder)
        return is_live

    @property
    def is_busy(self) -> bool:
        return bool(self.trials or self._unsubmitted)

    def pause(self) -> None:
        if self._folder.stop_request.exists():
            raise Interrupted(signal.SIGTERM)
        if self._unsubmitted:
            runs = list(self._unsubmitted.values())
            submit_arrays(self._name, runs, self._folder.batch_jobs, self._at_once)
            self.trials |= {n: SlurmTrial(run.folder) for n, run in self._unsubmitted.items()}
            self._unsubmitted.clear()
        time.sleep(LOG_POLL_S + len(self.trials) / 100)

    def reap(self) -> Iterator[str]:
        """Yields the names of the trials that have ended."""
        for name, trial in list(self.trials.items()):
            if standing := live_job_state(trial.folder):
                self._patience.check(standing)
            else:
                record_jobs_ended(self.trials.pop(name).folder)
                yield name

    def __enter__(self) -> Self:
        files.remove(self._folder.stop_request)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        """Leaves the jobs running, unless the user has asked the sweep to stop."""
        for name, run in self._unsubmitted.items():
            if run.folder.job_state():  # a signal came while it was being submitted
                self.trials[name] = SlurmTrial(run.folder)
            elif run.is_new:
                run.folder.discard()  # so that a corrected config can take its place
            else:
                run.folder.finish("interrupted", "it was not submitted")
        if isinstance(error, KeyboardInterrupt) and not is_hang_up(error):
            stop_gracefully([trial.folder for trial in self.trials.values()])
        elif self.trials:
            log.info("the submitted trials go on")
