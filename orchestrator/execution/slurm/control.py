"""Ends a run's batch jobs, from any machine that can reach SLURM."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from orchestrator.errors import InputError, RunError
from orchestrator.execution.launch import record_failure
from orchestrator.store import queue
from orchestrator.store.queue import SlurmError
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.submission import open_jobs

POLL_S = 0.5
# How long a network file system may show a file as it was before.
STALE_VIEW_S = 60.0


def stop_jobs(folders: Sequence[RunFolder], timeout_s: float, at_once: bool) -> None:
    """Waits until they have left the queue."""
    deadline = time.monotonic() + timeout_s
    while left := ask_to_stop(folders, at_once):  # again and again, as one may be requeued
        if time.monotonic() > deadline:
            raise RunError(
                f"SLURM job {left[0]} has not ended within {timeout_s:g} s, and may still be "
                "saving; `rlrun stop --now` ends it without a checkpoint"
            )
        time.sleep(POLL_S)
    for folder in folders:
        settle(folder)


def ask_to_stop(folders: Sequence[RunFolder], at_once: bool = False) -> list[str]:
    """The jobs that are still there. A plain `scancel` ends Ray with its ranks, and allows only
    `KillWait` for a checkpoint, so a run at work is told alone."""
    owned = [(folder, job) for folder in folders for job in open_jobs(folder.run(), folder.path)]
    listed = queue.listed(sorted({job["name"] for _, job in owned}), 0) if owned else {}
    for folder in folders:
        if (standing := folder.standing(POLL_S)) and standing.is_live:
            _leave_request(folder)
    orders: dict[tuple[str, ...], list[str]] = {}
    for folder, job in reversed(owned):
        if (entry := listed.get(job["id"])) and entry.state not in queue.ENDED:
            is_at_work = entry.state == "RUNNING" and _has_begun(folder, job)
            signal = ("--full", "--signal=KILL") if at_once else ("--batch", "--signal=USR1")
            orders.setdefault(signal if is_at_work else (), []).append(job["id"])
    for options, jobs in sorted(orders.items()):
        try:
            queue.call("scancel", *options, *jobs)
        except SlurmError as error:  # otherwise one has just ended, and the next look will tell
            if "denied" in str(error):
                raise InputError(str(error)) from None
    return [job for jobs in orders.values() for job in jobs]


def _leave_request(folder: RunFolder) -> None:
    """It keeps a job from requeuing itself, and from beginning."""
    try:
        folder.stop_request.parent.mkdir(parents=True, exist_ok=True)
        folder.stop_request.touch()
    except PermissionError:
        raise InputError(f"{folder.path} is another user's run") from None


def _has_begun(folder: RunFolder, job: dict[str, Any]) -> bool:
    return bool(job.get("starts")) and folder.run()["status"] == "running"


def settle(folder: RunFolder) -> None:
    """Once the jobs have ended, records what the run could not say itself."""
    standing = folder.standing(POLL_S)
    if not standing or standing.is_live:
        return
    deadline = time.monotonic() + STALE_VIEW_S * (standing.state == "COMPLETED")
    while folder.run()["status"] == "running" and time.monotonic() < deadline:
        time.sleep(POLL_S)
    with suppress(InputError):  # someone else is at it
        folder.lock.acquire()
        try:
            if (standing := folder.standing(POLL_S)) and not standing.is_live:
                _record_end(folder, standing.status, standing.words)
        finally:
            folder.lock.release()


def _record_end(folder: RunFolder, status: str, words: str) -> None:
    folder.tidy()
    run = folder.run()
    if folder.stop_request.exists() and run["status"] == "running":
        record_failure(folder, KeyboardInterrupt("stopped on request"))
    elif run["status"] == "running":
        record_failure(folder, (KeyboardInterrupt if status == "interrupted" else RunError)(words))
    folder.update_run(slurm=run["slurm"] | {"has_ended": True})
