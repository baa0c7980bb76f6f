"""The runs of a sweep that are with SLURM."""

import logging
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from orchestrator.execution.launch import Run
from orchestrator.execution.slurm.arrays import submit_arrays
from orchestrator.execution.slurm.control import ask_to_stop, settle
from orchestrator.execution.slurm.following import (
    POLL_S,
    Patience,
    is_hang_up,
    live_standing,
    stop_patiently,
)
from orchestrator.processes.signals import Interrupted
from orchestrator.store import files
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.sweep_folder import SweepFolder

log = logging.getLogger(__name__)


@dataclass
class QueuedWorker:
    folder: RunFolder
    is_stopping: bool = False

    def stop(self) -> None:
        self.is_stopping = True
        ask_to_stop([self.folder])


class QueuedPool:
    """What has been started by the next `pause` is submitted together."""

    def __init__(self, name: str, folder: SweepFolder, at_once: int | None, learns: bool) -> None:
        self._name, self._folder, self._at_once, self._learns = name, folder, at_once, learns
        self._unsubmitted: dict[str, Run] = {}
        self._patience = Patience()
        self.workers: dict[str, QueuedWorker] = {}

    @property
    def free(self) -> bool:
        """A search that learns must wait for results. Otherwise SLURM keeps the limit."""
        under_way = len(self.workers) + len(self._unsubmitted)
        return not (self._learns and self._at_once and under_way >= self._at_once)

    def start(self, name: str, run: Run) -> None:
        self._unsubmitted[name] = run

    def adopt(self, name: str, folder: RunFolder) -> bool:
        """One that an earlier command submitted."""
        if not folder.exists():
            return False
        if is_live := live_standing(folder) is not None:
            self.workers[name] = QueuedWorker(folder)
        else:
            settle(folder)
        return is_live

    @property
    def is_busy(self) -> bool:
        return bool(self.workers or self._unsubmitted)

    def pause(self) -> None:
        if self._folder.stop_request.exists():
            raise Interrupted(signal.SIGTERM)
        if self._unsubmitted:
            runs = list(self._unsubmitted.values())
            submit_arrays(self._name, runs, self._folder.batch_jobs, self._at_once)
            self.workers |= {n: QueuedWorker(run.folder) for n, run in self._unsubmitted.items()}
            self._unsubmitted.clear()
        time.sleep(POLL_S + len(self.workers) / 100)

    def reap(self) -> Iterator[str]:
        """Those that have ended."""
        for name, worker in list(self.workers.items()):
            if standing := live_standing(worker.folder):
                self._patience.check(standing)
            else:
                settle(self.workers.pop(name).folder)
                yield name

    def __enter__(self) -> Self:
        files.remove(self._folder.stop_request)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        """Only a request to stop ends the jobs."""
        for name, run in self._unsubmitted.items():
            if run.folder.standing():  # a signal came while it was being submitted
                self.workers[name] = QueuedWorker(run.folder)
            elif run.is_new:
                run.folder.discard()  # so that a corrected config can take its place
            else:
                run.folder.finish("interrupted", "it was not submitted")
        if isinstance(error, KeyboardInterrupt) and not is_hang_up(error):
            stop_patiently([worker.folder for worker in self.workers.values()])
        elif self.workers:
            log.info("the submitted trials go on")
