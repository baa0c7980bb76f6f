"""Starts the symbolic worker when it is first needed, and puts questions to it in turn."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal

from orchestrator.grading.math.limits import Outcome

# Far beyond any start or question: only a stopped or starved worker takes this long.
_PATIENCE_SECONDS = 60


class WorkerError(Exception):
    """The worker failed, which says nothing about the answer. A new one serves the next call."""


class WorkerClient:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._lifecycle = threading.Lock()
        # Waiting questions queue here, and leave the event loop's own threads free.
        self._queue = ThreadPoolExecutor(1, thread_name_prefix="math-worker")

    def ask(
        self, question: Literal["parses", "accepts"], gold: str, texts: list[str]
    ) -> Future[Outcome]:
        return self._queue.submit(self._exchange, json.dumps([question, gold, texts]))

    def close(self) -> None:
        with self._lifecycle:
            self._closed = True
            if self._process:
                _kill(self._process)
        self._queue.shutdown()
        self._discard()

    def _exchange(self, line: str) -> Outcome:
        process = self._running()
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(f"{line}\n".encode())
        if not select.select([process.stdout], [], [], _PATIENCE_SECONDS)[0]:
            self._discard()
            raise WorkerError(f"the math worker gave no reply in {_PATIENCE_SECONDS} s")
        reply = process.stdout.readline().decode(errors="replace")
        try:
            outcome = Outcome(reply.strip())
        except ValueError:
            last_words = (reply + self._discard()).strip().rpartition("\n")[2]
            raise WorkerError(f"the math worker stopped: {last_words or 'no message'}") from None
        if outcome is Outcome.CRASHED:
            raise WorkerError("the math worker's comparison was killed")
        return outcome

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process and self._process.poll() is not None:
            self._discard()
        with self._lifecycle:
            if self._closed:
                raise WorkerError("the math grader is closed")
            self._process = self._process or _start()
            return self._process

    def _discard(self) -> str:
        """Ends the worker, and returns what it had still to say."""
        with self._lifecycle:
            process, self._process = self._process, None
        if process is None:
            return ""
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.5)  # time for a failing worker to finish its traceback
        _kill(process)
        return process.communicate()[0].decode(errors="replace")


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [
            sys.executable,
            "-P",
            "-Wignore",
            "-m",
            "orchestrator.grading.math.worker",
            f"{os.getpid()}",
        ],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0"},
        start_new_session=True,  # out of reach of the terminal's Ctrl-C
    )


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
