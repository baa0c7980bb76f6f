"""Starts a run in the background, and stops one that another process is running."""

import logging
import os
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from orchestrator.errors import InputError, RunError
from orchestrator.launch.rollback import Rollback, raise_if_refused
from orchestrator.launch.slurm.monitor import stop_jobs
from orchestrator.reporting.sweeps import conclude_sweep
from orchestrator.runtime.child_processes import python_module, quote_last_lines, read_last_lines
from orchestrator.store.run_folder import UNFINISHED, RunFolder
from orchestrator.store.sweep_folder import SweepFolder

log = logging.getLogger(__name__)

POLL_S = 0.05
SWEEP_EXIT_DEADLINE_S = 30.0


def start_in_background(
    folder: RunFolder, options: Sequence[str] = (), environment: dict[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Starts a process that executes the run. It inherits the lock, so the run always has an
    owner."""
    lock = folder.lock.descriptor
    assert lock
    command = python_module("orchestrator", "resume", str(folder.path))
    folder.console.parent.mkdir(exist_ok=True)
    with folder.console.open("ab") as console:
        process = subprocess.Popen(
            [*command, f"--lock-fd={lock}", *options],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            pass_fds=[lock],
            start_new_session=True,
        )
    folder.lock.record_owner(process.pid)
    return process


def wait_for_preflight(process: subprocess.Popen[bytes], rollback: Rollback) -> None:
    """Waits for the background process of a resume, and raises `InputError` if it refuses."""
    folder = rollback.folder
    log.info("waiting for preflight")
    try:
        while (rollback.is_pending or folder.refusal.exists()) and process.poll() is None:
            time.sleep(POLL_S)
    except KeyboardInterrupt:
        log.info("the run continues; to stop it: rlrun stop %s", shlex.quote(str(folder.path)))
        raise
    has_died = rollback.is_pending and folder.run()["status"] != "interrupted"
    if not has_died and not folder.refusal.exists():
        return
    folder.lock.record_owner(os.getpid())
    if has_died:
        output = quote_last_lines(read_last_lines(folder.console))
        raise rollback.refuse(f"the run's process ended during preflight. {output}")
    rollback.restore()  # again, to drop what that process printed as it exited
    raise_if_refused(folder)


def stop_run(folder: RunFolder | SweepFolder, timeout_s: float, at_once: bool) -> bool:
    """Stops a run or a sweep, and waits until it has ended. Returns False if it was not running."""
    return _stop_batch_jobs(folder, timeout_s, at_once) or _stop_process(folder, timeout_s, at_once)


def _stop_batch_jobs(folder: RunFolder | SweepFolder, timeout_s: float, at_once: bool) -> bool:
    if isinstance(folder, RunFolder):
        was_live = folder.has_live_jobs()
        stop_jobs([folder] * (folder.run()["status"] in UNFINISHED), timeout_s, at_once)
        return was_live
    if runs := folder.submitted_runs():
        folder.stop_request.touch()  # the command that runs the sweep may be on another machine
        stop_jobs(runs, timeout_s, at_once)
        deadline = time.monotonic() + SWEEP_EXIT_DEADLINE_S
        while folder.lock.owner() and time.monotonic() < deadline:
            time.sleep(POLL_S)
        if folder.record()["status"] == "running":
            conclude_sweep(folder, "interrupted")
    return bool(runs)


def _stop_process(folder: RunFolder | SweepFolder, timeout_s: float, at_once: bool) -> bool:
    if folder.status() != "running" or (owner := folder.lock.owner()) is None:
        return False
    if owner.pid is None or owner.host != socket.gethostname():
        raise InputError(f"{folder.path} is run by {owner}; stop it on that machine")
    try:
        with suppress(ProcessLookupError):
            os.kill(owner.pid, signal.SIGKILL if at_once else signal.SIGTERM)
    except PermissionError:
        raise InputError(f"{folder.path} is run by {owner}, which is another user's") from None
    deadline = time.monotonic() + timeout_s
    while folder.lock.owner() == owner and psutil.pid_exists(owner.pid):
        if time.monotonic() > deadline:
            raise RunError(
                f"{owner} has not ended within {timeout_s:g} s, and may still be saving; "
                "`rlrun stop --now` ends it without a checkpoint"
            )
        time.sleep(POLL_S)
    if isinstance(folder, RunFolder) and not at_once:
        try:
            folder.lock.acquire()  # it waits out a reader that is only asking for the owner
        except InputError:
            return True
        if folder.run()["status"] == "running":  # it ended before it could record that itself
            folder.finish("interrupted", "stopped by SIGTERM")
        folder.lock.release()
    return True
