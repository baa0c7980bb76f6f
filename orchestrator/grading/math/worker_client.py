"""Starts the symbolic worker when it is first needed, and puts questions to it in turn."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal

from orchestrator.grading.math.limits import Outcome
from orchestrator.heartbeat import beat
from orchestrator.processes.restarts import ChildLog, Restarts, how_it_ended

# Far beyond any start or question: only a stopped or starved worker takes this long.
_PATIENCE_SECONDS = 60
_EXIT_SECONDS = 5


class WorkerError(Exception):
    """The worker failed, which says nothing about the answer. A new one serves the next call."""


class WorkerClient:
    def __init__(self) -> None:
        self._worker: _Worker | None = None
        self._restarts = Restarts("the math worker")
        self._closed = False
        self._lifecycle = threading.Lock()
        # Waiting questions queue here, and leave the event loop's own threads free.
        self._queue = ThreadPoolExecutor(1, thread_name_prefix="math-worker")

    def ask(
        self, question: Literal["parses", "accepts"], golds: list[str], texts: list[str]
    ) -> Future[Outcome]:
        return self._queue.submit(self._answer, json.dumps([question, golds, texts]))

    def close(self) -> None:
        with self._lifecycle:
            self._closed = True
            if self._worker:
                self._worker.kill()
        self._queue.shutdown()
        if self._worker:
            self._discard(self._worker)

    def _answer(self, line: str) -> Outcome:
        # One fork may be killed from outside. If the next dies too, the question is the cause.
        outcome = self._exchange(line)
        return self._exchange(line) if outcome is Outcome.CRASHED else outcome

    def _exchange(self, line: str) -> Outcome:
        worker = self._running()
        try:
            outcome = Outcome(worker.reply_to(line))
        except TimeoutError:
            raise self._discard(worker, f"gave no reply in {_PATIENCE_SECONDS} s") from None
        except (OSError, ValueError):
            raise self._discard(worker) from None
        beat()
        return outcome

    def _running(self) -> "_Worker":
        if self._worker and self._worker.process.poll() is not None:
            self._discard(self._worker)
        with self._lifecycle:
            if self._closed:
                raise WorkerError("the math grader is closed")
            self._restarts.check()
            self._worker = self._worker or _Worker()
            return self._worker

    def _discard(self, worker: "_Worker", fate: str = "") -> WorkerError:
        with self._lifecycle:
            self._worker = None
        fate = fate or how_it_ended(worker.wait(0.5))  # time to finish its traceback
        said = worker.close()
        if not self._closed:
            self._restarts.record(fate, said)
        last_line = said.rpartition("\n")[2]
        return WorkerError(f"the math worker {fate}: {last_line}".removesuffix(": "))


class _Worker:
    def __init__(self) -> None:
        self._log = ChildLog()
        self._channel, theirs = socket.socketpair()  # unlike a pipe, it takes a deadline
        self._channel.settimeout(_PATIENCE_SECONDS)
        self._replies = self._channel.makefile("rb")
        module = "orchestrator.grading.math.worker"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-Wignore", "-m", module, f"{os.getpid()}"],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._log.fileno(),
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0"},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )

    def reply_to(self, line: str) -> str:
        self._channel.sendall(f"{line}\n".encode())
        return self._replies.readline().decode(errors="replace").strip()

    def wait(self, seconds: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode

    def kill(self) -> None:
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> str:
        """Returns its last lines."""
        self.kill()
        self.wait(_EXIT_SECONDS)
        with self._channel, self._replies, contextlib.closing(self._log):
            return self._log.last_lines()
