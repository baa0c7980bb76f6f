"""Runs each tracker in its own process, where it cannot crash, block or reseed the run."""

import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec

from orchestrator.config.tracking import TrackingConfig, WandbConfig
from orchestrator.errors import InputError, describe_error, missing_extra
from orchestrator.heartbeat import PULSE_S, beat
from orchestrator.runtime.child_processes import python_module
from orchestrator.runtime.http import read_api_key
from orchestrator.store.run_folder import RunFolder

log = logging.getLogger(__name__)


@contextmanager
def tracked(config: TrackingConfig, folder: RunFolder) -> Iterator[None]:
    """Runs the trackers during the block, and then gives them `timeout_s` to catch up."""
    processes = []
    is_refused = any(missing_tracker_requirements(config))  # preflight will refuse the run
    for name in () if is_refused else wanted_trackers(config):
        try:
            processes.append(_TrackerProcess(name, folder, config.timeout_s))
        except OSError as error:
            log.warning(
                "%s could not be started (%s); the run continues", name, describe_error(error)
            )
    try:
        yield
    finally:
        deadline = time.monotonic() + config.timeout_s
        for process in processes:
            process.announce_end()
        for process in processes:
            process.wait(deadline)


class _TrackerProcess:
    def __init__(self, name: str, folder: RunFolder, timeout_s: float) -> None:
        self._name, self._timeout_s = name, timeout_s
        self._log = folder.log.with_name(f"{name}.log")
        command = python_module("orchestrator.tracking.worker", name, str(folder.path))
        with self._log.open("ab") as output:
            self._process = subprocess.Popen(
                [*command, str(timeout_s)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                start_new_session=True,  # it must survive Ctrl-C, to send the last steps
            )
        self._watcher = threading.Thread(target=self._watch, name=name, daemon=True)
        self._watcher.start()

    def announce_end(self) -> None:
        """Sends a line. Closing the pipe is not enough, since a fork of this process may hold it
        open."""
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
                "%s has stopped tracking, and the run is not affected: %s. See %s",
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


def wanted_trackers(config: TrackingConfig) -> list[str]:
    """Each tracker's name is also that of its library, and of the extra that installs it."""
    return [name for name in ("tensorboard", "wandb") if getattr(config, name)]


def wandb_mode(config: WandbConfig) -> str:
    return config.mode or os.environ.get("WANDB_MODE") or "online"


def missing_tracker_requirements(config: TrackingConfig) -> Iterator[str]:
    for name in wanted_trackers(config):
        if find_spec(name) is None:
            yield f"tracking.{name}: {missing_extra(name, extra=name)}"
    if config.wandb and wandb_mode(config.wandb) == "online":
        try:
            read_api_key(config.wandb.api_key_env)
        except InputError as error:
            yield f'tracking.wandb needs a key, and {error}. Or set mode = "offline"'
