"""The processes of the runs that are under way."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from orchestrator.execution.control import hand_over
from orchestrator.execution.launch import Run
from orchestrator.processes.signals import uninterrupted
from orchestrator.store.run_folder import RunFolder
from orchestrator.sweeps.slots import Slot

POLL_S = 0.1
STOP_DEADLINE_S = 600.0


@dataclass
class Worker:
    folder: RunFolder
    slot: Slot
    process: subprocess.Popen[bytes]
    is_stopping: bool = False

    def stop(self) -> None:
        """Only once, since a second signal would cost it its checkpoint."""
        if not self.is_stopping:
            self.is_stopping = True
            self.process.terminate()


class Pool:
    def __init__(self, slots: list[Slot]) -> None:
        self.free = list(slots)
        self.workers: dict[str, Worker] = {}

    def start(self, name: str, run: Run) -> None:
        """The caller holds the folder's lock."""
        with uninterrupted():
            slot = self.free[0]
            process = hand_over(run.folder, [f"--parent={os.getpid()}"], slot.environment)
            self.workers[name] = Worker(run.folder, self.free.pop(0), process)

    def adopt(self, name: str, folder: RunFolder) -> bool:
        """No process outlives the command that started it."""
        return False

    @property
    def is_busy(self) -> bool:
        return bool(self.workers)

    def pause(self) -> None:
        time.sleep(POLL_S)

    def reap(self) -> Iterator[str]:
        """Those that have ended."""
        for name, worker in list(self.workers.items()):
            if worker.process.poll() is not None:
                self.free.append(self.workers.pop(name).slot)
                yield name

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        """Each may save a checkpoint, unless a second signal comes."""
        deadline = time.monotonic() + STOP_DEADLINE_S
        try:
            for worker in self.workers.values():
                worker.stop()
            for worker in self.workers.values():
                with suppress(subprocess.TimeoutExpired):
                    worker.process.wait(max(0, deadline - time.monotonic()))
        finally:
            for worker in self.workers.values():
                worker.process.kill()
                worker.process.wait()
