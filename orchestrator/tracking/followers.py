"""Runs each tracker in a process of its own. There it can't crash or hold up the run, nor draw on
the random generators that a seed has fixed."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from orchestrator.config.tracking import TrackingConfig
from orchestrator.errors import describe
from orchestrator.heartbeat import PULSE_S, beat
from orchestrator.store.run_folder import RunFolder
from orchestrator.tracking.requirements import tracking_faults, wanted_trackers

log = logging.getLogger(__name__)


@contextmanager
def tracked(config: TrackingConfig, folder: RunFolder) -> Iterator[None]:
    followers = []
    is_refused = any(tracking_faults(config))  # by preflight, which says why
    for name in () if is_refused else wanted_trackers(config):
        try:
            followers.append(_Follower(name, folder, config.timeout_s))
        except OSError as error:
            log.warning("%s could not be started (%s); the run goes on", name, describe(error))
    try:
        yield
    finally:
        deadline = time.monotonic() + config.timeout_s
        for follower in followers:
            follower.announce_end()
        for follower in followers:
            follower.wait(deadline)


class _Follower:
    def __init__(self, name: str, folder: RunFolder, timeout_s: float) -> None:
        self._name, self._timeout_s = name, timeout_s
        self._log = folder.log.with_name(f"{name}.log")
        command = [sys.executable, "-P", "-m", "orchestrator.tracking.follower"]
        with self._log.open("ab") as output:
            self._process = subprocess.Popen(
                [*command, name, folder.path, str(timeout_s)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                start_new_session=True,  # it has the last steps to send after a Ctrl-C
            )
        self._watcher = threading.Thread(target=self._watch, name=name, daemon=True)
        self._watcher.start()

    def announce_end(self) -> None:
        """By a line, since a fork of this process would keep the pipe open."""
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            pipe.write(b"\n")

    def wait(self, deadline: float) -> None:
        while self._watcher.is_alive() and time.monotonic() < deadline:
            beat()  # this wait has a deadline of its own
            self._watcher.join(PULSE_S)
        self._process.kill()
        self._watcher.join(1)

    def _watch(self) -> None:
        if code := self._process.wait():
            log.warning(
                "%s is given up, and the run is not affected: %s. See %s",
                self._name,
                self._cause(code),
                self._log,
            )

    def _cause(self, code: int) -> str:
        if -code in (signal.SIGALRM, signal.SIGKILL):
            return f"it was killed, or took over tracking.timeout_s ({self._timeout_s:g})"
        with suppress(OSError, IndexError):
            if code > 0:
                return self._log.read_text(errors="replace").splitlines()[-1][:300]
        return f"it ended with code {code}"
