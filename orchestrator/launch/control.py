"""Starts a run in the background, and stops one that another process is running."""

import logging
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from orchestrator.errors import InputError, RunError
from orchestrator.launch.rollback import Rollback, raise_if_refused
from orchestrator.launch.slurm.monitor import stop_jobs
from orchestrator.reporting.sweeps import conclude_sweep
from orchestrator.runtime.child_processes import last_lines, quote_last_lines
from orchestrator.store.run_folder import UNFINISHED, RunFolder
from orchestrator.store.sweep_folder import SweepFolder

log = logging.getLogger(__name__)

POLL_S = 0.05
FOLLOWER_DEADLINE_S = 30.0


def start_in_background(
    folder: RunFolder, options: Sequence[str] = (), environment: dict[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Carries the run out in the background. That process inherits the lock, so the run is
    never without an owner."""
    lock = folder.lock.descriptor
    assert lock
    command = [sys.executable, "-P", "-m", "orchestrator", "resume", str(folder.path)]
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
    folder.lock.name_owner(process.pid)
    return process


def wait_for_preflight(process: subprocess.Popen[bytes], retreat: Rollback) -> None:
    """After `hand_over`, so that a resume which is refused in the background is refused here."""
    folder = retreat.folder
    log.info("waiting for preflight")
    try:
        while (retreat.is_open or folder.refusal.exists()) and process.poll() is None:
            time.sleep(POLL_S)
    except KeyboardInterrupt:
        log.info("the run goes on; to end it: rlrun stop %s", shlex.quote(str(folder.path)))
        raise
    is_lost = retreat.is_open and folder.run()["status"] != "interrupted"
    if not is_lost and not folder.refusal.exists():
        return
    folder.lock.name_owner(os.getpid())
    if is_lost:
        with folder.console.open("rb") as console:
            said = quote_last_lines(last_lines(console.fileno()))
        raise retreat.refuse(f"the run's process ended during preflight. {said}")
    retreat.take()  # once more, for what that process printed as it ended
    raise_if_refused(folder)


def stop_run(folder: RunFolder | SweepFolder, timeout_s: float, at_once: bool) -> bool:
    """Waits until the run has ended. False if it was not running."""
    return _stop_batch_jobs(folder, timeout_s, at_once) or _stop_process(folder, timeout_s, at_once)


def _stop_batch_jobs(folder: RunFolder | SweepFolder, timeout_s: float, at_once: bool) -> bool:
    if isinstance(folder, RunFolder):
        was_live = folder.has_live_jobs()
        stop_jobs([folder] * (folder.run()["status"] in UNFINISHED), timeout_s, at_once)
        return was_live
    if runs := folder.submitted_runs():
        folder.stop_request.touch()  # for a command that is following it on any machine
        stop_jobs(runs, timeout_s, at_once)
        deadline = time.monotonic() + FOLLOWER_DEADLINE_S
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
    while folder.lock.owner() == owner and _is_alive(owner.pid):
        if time.monotonic() > deadline:
            raise RunError(
                f"{owner} has not ended within {timeout_s:g} s, and may still be saving; "
                "`rlrun stop --now` ends it without a checkpoint"
            )
        time.sleep(POLL_S)
    if isinstance(folder, RunFolder) and not at_once and folder.lock.try_acquire():
        if folder.run()["status"] == "running":  # it had not got far enough to say so itself
            folder.finish("interrupted", "stopped by SIGTERM")
        folder.lock.release()
    return True


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
