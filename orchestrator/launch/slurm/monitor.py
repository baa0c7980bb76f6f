"""Follows and stops a submitted run, from any machine that can reach SLURM."""

import logging
import re
import shlex
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from orchestrator import slurm_client
from orchestrator.errors import InputError, RunError
from orchestrator.launch.rollback import raise_if_refused
from orchestrator.launch.run import OpenRun, record_failure, resume_command
from orchestrator.progress import Progress
from orchestrator.reporting.summary import summarize
from orchestrator.runtime.signals import STOP_DEADLINE_S, Interrupted
from orchestrator.slurm_client import QUEUE_CACHE_S, JobState, SlurmError, submitted_jobs
from orchestrator.store.log import LogReader
from orchestrator.store.run_folder import RunFolder

QUEUE_POLL_S = 0.5
# How long a network file system may show a file as it was before.
STALE_VIEW_S = 60.0


def stop_jobs(folders: Sequence[RunFolder], timeout_s: float, at_once: bool) -> None:
    """Waits until they have left the queue."""
    deadline = time.monotonic() + timeout_s
    while left := request_stop(folders, at_once):  # again and again, as one may be requeued
        if time.monotonic() > deadline:
            raise RunError(
                f"SLURM job {left[0]} has not ended within {timeout_s:g} s, and may still be "
                "saving; `rlrun stop --now` ends it without a checkpoint"
            )
        time.sleep(QUEUE_POLL_S)
    for folder in folders:
        record_jobs_ended(folder)


def request_stop(folders: Sequence[RunFolder], at_once: bool = False) -> list[str]:
    """The jobs that are still there. A plain `scancel` ends Ray with its ranks, and allows only
    `KillWait` for a checkpoint, so a run at work is told alone."""
    owned = [
        (folder, job) for folder in folders for job in submitted_jobs(folder.run(), folder.path)
    ]
    listed = slurm_client.list_queue(sorted({job["name"] for _, job in owned}), 0) if owned else {}
    for folder in folders:
        if (standing := folder.standing(QUEUE_POLL_S)) and standing.is_live:
            _leave_request(folder)
    orders: dict[tuple[str, ...], list[str]] = {}
    for folder, job in reversed(owned):
        if (entry := listed.get(job["id"])) and entry.state not in slurm_client.ENDED_STATES:
            is_at_work = entry.state == "RUNNING" and _has_begun(folder, job)
            signal = ("--full", "--signal=KILL") if at_once else ("--batch", "--signal=USR1")
            orders.setdefault(signal if is_at_work else (), []).append(job["id"])
    for options, jobs in sorted(orders.items()):
        try:
            slurm_client.run_slurm_command("scancel", *options, *jobs)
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


def record_jobs_ended(folder: RunFolder) -> None:
    """Once the jobs have ended, records what the run could not say itself."""
    standing = folder.standing(QUEUE_POLL_S)
    if not standing or standing.is_live:
        return
    deadline = time.monotonic() + STALE_VIEW_S * (standing.state == "COMPLETED")
    while folder.run()["status"] == "running" and time.monotonic() < deadline:
        time.sleep(QUEUE_POLL_S)
    with suppress(InputError):  # someone else is at it
        folder.lock.acquire()
        try:
            if (standing := folder.standing(QUEUE_POLL_S)) and not standing.is_live:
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


log = logging.getLogger(__name__)

LOG_POLL_S = 0.3
UNREACHABLE_DEADLINE_S = 1800.0
LOG_LINE = re.compile(r"[\d-]+ [\d:,]+ (?P<level>INFO|WARNING) (?P<message>.*)")


class UnreachableTimer:
    """A controller that is being restarted is no reason to give up."""

    def __init__(self) -> None:
        self._answered_at = time.monotonic()

    def check(self, standing: JobState) -> None:
        if standing.status != "unknown":
            self._answered_at = time.monotonic()
        elif time.monotonic() - self._answered_at > UNREACHABLE_DEADLINE_S:
            raise RunError(f"{standing.words}\nIt may still be running; see `rlrun status`")


def live_job_state(folder: RunFolder) -> JobState | None:
    has_said_its_end = folder.run()["status"] in ("succeeded", "failed")
    standing = folder.standing(1.0 if has_said_its_end else QUEUE_CACHE_S)
    if standing and standing.status == "unknown" and has_said_its_end:
        return None
    return standing if standing and standing.is_live else None


def is_hang_up(stop: BaseException | None) -> bool:
    return isinstance(stop, Interrupted) and stop.exit_code == 128 + signal.SIGHUP


def stop_gracefully(folders: list[RunFolder]) -> None:
    """Each may save a checkpoint, unless a second signal comes."""
    try:
        log.warning("stopping; a second signal cancels at once")
        stop_jobs(folders, STOP_DEADLINE_S, at_once=False)
    except KeyboardInterrupt:
        request_stop(folders, at_once=True)
        raise


def follow_run(run: OpenRun, lines: LogReader, progress: Progress) -> dict[str, Any]:
    """The summary of a run that finished."""
    folder = run.folder
    try:
        _watch(folder, lines, progress)
    except KeyboardInterrupt as stop:
        if is_hang_up(stop):
            log.info("the run goes on: rlrun logs --follow %s", shlex.quote(str(folder.path)))
        else:
            stop_gracefully([folder])
            _relay(lines)
            log.info("to go on: %s", resume_command(folder))
        raise
    raise_if_refused(folder)
    record_jobs_ended(folder)
    _relay(lines)
    return _outcome(run)


def _watch(folder: RunFolder, lines: LogReader, progress: Progress) -> None:
    patience, said = UnreachableTimer(), ""
    while standing := live_job_state(folder):
        patience.check(standing)
        if standing.words != said and standing.state != "COMPLETING":
            log.info("%s", said := standing.words)
        if message := _relay(lines):
            progress.stage = message
        elif standing.status != "running":
            progress.stage = standing.words
        time.sleep(LOG_POLL_S)


def _relay(lines: LogReader) -> str | None:
    """Returns the last message. A traceback stays in the file."""
    message = None
    for match in filter(None, map(LOG_LINE.fullmatch, lines.new_lines())):
        if not match["message"].startswith("run folder: "):
            message = match["message"]
            log.log(logging.getLevelNamesMapping()[match["level"]], "%s", message)
    return message


def _outcome(run: OpenRun) -> dict[str, Any]:
    folder, record = run.folder, run.folder.run()
    if record["status"] == "succeeded":
        return summarize(folder)
    if record["status"] == "interrupted":
        log.info("%s; to go on: %s", record["error"], resume_command(folder))
        raise Interrupted(signal.SIGTERM)
    reason = record.get("error") or "the run was taken over by another command"
    if any(job.get("was_refused") for job in (record.get("slurm") or {}).get("jobs", ())):
        if run.is_new and not (folder.results.evaluations() or folder.results.metrics()):
            folder.discard()  # the corrected command needs the name
        raise InputError(reason)
    advice = f"see {folder.logs}. Once that is mended: {resume_command(folder)}"
    raise RunError(f"{reason}\nThe run failed; {advice}")
