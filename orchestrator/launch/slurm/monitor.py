"""Follows and stops a submitted run, from any machine that can reach SLURM."""

import logging
import re
import shlex
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from orchestrator.errors import InputError, RunError
from orchestrator.launch.rollback import raise_if_refused
from orchestrator.launch.run import (
    OpenRun,
    discard_if_unused,
    record_failure,
    resume_command,
    run_failed,
)
from orchestrator.progress import Progress
from orchestrator.reporting.summary import summarize
from orchestrator.runtime.signals import STOP_DEADLINE_S, Interrupted
from orchestrator.slurm_client import (
    ENDED_STATES,
    QUEUE_CACHE_S,
    JobState,
    SlurmError,
    list_queue,
    run_slurm_command,
    submitted_jobs,
)
from orchestrator.store.log import LogReader
from orchestrator.store.run_folder import RunFolder

log = logging.getLogger(__name__)

QUEUE_POLL_S = 0.5
# How long a network file system may keep showing a file's old content.
STALE_VIEW_S = 60.0

LOG_POLL_S = 0.3
UNREACHABLE_DEADLINE_S = 1800.0
LOG_LINE = re.compile(r"[\d-]+ [\d:,]+ (?P<level>INFO|WARNING) (?P<message>.*)")


def follow_run(run: OpenRun, lines: LogReader, progress: Progress) -> dict[str, Any]:
    """Shows a submitted run's log as if it ran here. It returns the summary, or raises what the run
    would have raised."""
    folder = run.folder
    try:
        _watch(folder, lines, progress)
    except KeyboardInterrupt as stop:
        if is_hang_up(stop):
            log.info("the run continues: rlrun logs --follow %s", shlex.quote(str(folder.path)))
        else:
            stop_gracefully([folder])
            _relay_log(lines)
            log.info("to continue: %s", resume_command(folder))
        raise
    raise_if_refused(folder)
    record_jobs_ended(folder)
    _relay_log(lines)
    return _result_of(run)


def _watch(folder: RunFolder, lines: LogReader, progress: Progress) -> None:
    timer, shown = UnreachableTimer(), ""
    while job_state := live_job_state(folder):
        timer.check(job_state)
        if job_state.description != shown and job_state.state != "COMPLETING":
            log.info("%s", shown := job_state.description)
        if message := _relay_log(lines):
            progress.stage = message
        elif job_state.status != "running":
            progress.stage = job_state.description
        time.sleep(LOG_POLL_S)


def _relay_log(lines: LogReader) -> str | None:
    """Logs the run's new messages here, and returns the last. Tracebacks stay in the file."""
    message = None
    for match in filter(None, map(LOG_LINE.fullmatch, lines.new_lines())):
        if not match["message"].startswith("run folder: "):
            message = match["message"]
            log.log(logging.getLevelNamesMapping()[match["level"]], "%s", message)
    return message


def _result_of(run: OpenRun) -> dict[str, Any]:
    folder, record = run.folder, run.folder.run()
    if record["status"] == "succeeded":
        return summarize(folder)
    if record["status"] == "interrupted":
        log.info("%s; to continue: %s", record["error"], resume_command(folder))
        raise Interrupted(signal.SIGTERM)
    reason = record.get("error") or "the run was taken over by another command"
    if any(job.get("was_refused") for job in (record.get("slurm") or {}).get("jobs", ())):
        discard_if_unused(run)
        raise InputError(reason)
    raise run_failed(reason, folder, folder.logs)


def live_job_state(folder: RunFolder) -> JobState | None:
    """The state of the run's batch jobs, or None once they have ended."""
    has_recorded_end = folder.run()["status"] in ("succeeded", "failed")
    job_state = folder.job_state(1.0 if has_recorded_end else QUEUE_CACHE_S)
    if job_state and job_state.status == "unknown" and has_recorded_end:
        return None
    return job_state if job_state and job_state.is_live else None


class UnreachableTimer:
    """Gives up only after SLURM has been unreachable for long, since its controller may be
    restarting."""

    def __init__(self) -> None:
        self._answered_at = time.monotonic()

    def check(self, job_state: JobState) -> None:
        if job_state.status != "unknown":
            self._answered_at = time.monotonic()
        elif time.monotonic() - self._answered_at > UNREACHABLE_DEADLINE_S:
            raise RunError(f"{job_state.description}\nIt may still be running; see `rlrun status`")


def is_hang_up(stop: BaseException | None) -> bool:
    return isinstance(stop, Interrupted) and stop.exit_code == 128 + signal.SIGHUP


def stop_gracefully(folders: list[RunFolder]) -> None:
    """Lets each run save a checkpoint, unless a second signal comes."""
    try:
        log.warning("stopping; a second signal cancels at once")
        stop_jobs(folders, STOP_DEADLINE_S, at_once=False)
    except KeyboardInterrupt:
        request_stop(folders, at_once=True)
        raise


def stop_jobs(folders: Sequence[RunFolder], timeout_s: float, at_once: bool) -> None:
    """Stops the runs' batch jobs, and waits until they have left the queue."""
    deadline = time.monotonic() + timeout_s
    while left := request_stop(folders, at_once):  # repeatedly, since a job may be requeued
        if time.monotonic() > deadline:
            raise RunError(
                f"SLURM job {left[0]} has not ended within {timeout_s:g} s, and may still be "
                "saving; `rlrun stop --now` ends it without a checkpoint"
            )
        time.sleep(QUEUE_POLL_S)
    for folder in folders:
        record_jobs_ended(folder)


def request_stop(folders: Sequence[RunFolder], at_once: bool = False) -> list[str]:
    """Signals or cancels the runs' batch jobs, and returns the ids of those still in the queue.

    A plain `scancel` would end Ray and the ranks too, and allow only `KillWait` seconds for a
    checkpoint. So for a run that is working, only the driver is signalled.
    """
    owned = [
        (folder, job) for folder in folders for job in submitted_jobs(folder.run(), folder.path)
    ]
    listed = list_queue(sorted({job["name"] for _, job in owned}), 0) if owned else {}
    for folder in folders:
        if (job_state := folder.job_state(QUEUE_POLL_S)) and job_state.is_live:
            _write_stop_file(folder)
    by_options: dict[tuple[str, ...], list[str]] = {}
    for folder, job in reversed(owned):
        if (entry := listed.get(job["id"])) and entry.state not in ENDED_STATES:
            is_working = entry.state == "RUNNING" and _has_begun(folder, job)
            signalling = ("--full", "--signal=KILL") if at_once else ("--batch", "--signal=USR1")
            by_options.setdefault(signalling if is_working else (), []).append(job["id"])
    for options, jobs in sorted(by_options.items()):
        try:
            run_slurm_command("scancel", *options, *jobs)
        except SlurmError as error:  # usually a job has just ended, as the next poll will show
            if "denied" in str(error):
                raise InputError(str(error)) from None
    return [job for jobs in by_options.values() for job in jobs]


def _write_stop_file(folder: RunFolder) -> None:
    """The file keeps a job from starting, and from requeuing itself."""
    try:
        folder.stop_request.parent.mkdir(parents=True, exist_ok=True)
        folder.stop_request.touch()
    except PermissionError:
        raise InputError(f"{folder.path} is another user's run") from None


def _has_begun(folder: RunFolder, job: dict[str, Any]) -> bool:
    return bool(job.get("starts")) and folder.run()["status"] == "running"


def record_jobs_ended(folder: RunFolder) -> None:
    """If the batch jobs have ended, records that, and also the run's end if it could not do so
    itself."""
    job_state = folder.job_state(QUEUE_POLL_S)
    if not job_state or job_state.is_live:
        return
    deadline = time.monotonic() + STALE_VIEW_S * (job_state.state == "COMPLETED")
    while folder.run()["status"] == "running" and time.monotonic() < deadline:
        time.sleep(QUEUE_POLL_S)
    with suppress(InputError):  # another command is recording it
        folder.lock.acquire()
        try:
            if (job_state := folder.job_state(QUEUE_POLL_S)) and not job_state.is_live:
                _record_end(folder, job_state.status, job_state.description)
        finally:
            folder.lock.release()


def _record_end(folder: RunFolder, status: str, description: str) -> None:
    folder.recover_from_kill()
    run = folder.run()
    if folder.stop_request.exists() and run["status"] == "running":
        record_failure(folder, KeyboardInterrupt("stopped on request"))
    elif run["status"] == "running":
        record_failure(
            folder, (KeyboardInterrupt if status == "interrupted" else RunError)(description)
        )
    folder.update_run(slurm=run["slurm"] | {"has_ended": True})
