"""Shows a submitted run as if it ran here, and ends as it does."""

import logging
import re
import shlex
import signal
import time
from typing import Any

from orchestrator.errors import InputError, RunError
from orchestrator.execution.launch import Run, resume_command
from orchestrator.execution.retreat import raise_if_refused
from orchestrator.execution.slurm.control import ask_to_stop, settle, stop_jobs
from orchestrator.processes.signals import Interrupted
from orchestrator.progress import Progress
from orchestrator.reporting.summary import summarize
from orchestrator.store.log import LogReader
from orchestrator.store.queue import USUAL_AGE_S
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.submission import Standing

log = logging.getLogger(__name__)

POLL_S = 0.3
STOP_DEADLINE_S = 600.0
UNREACHABLE_DEADLINE_S = 1800.0
LINE = re.compile(r"[\d-]+ [\d:,]+ (?P<level>INFO|WARNING) (?P<message>.*)")


class Patience:
    """A controller that is being restarted is no reason to give up."""

    def __init__(self) -> None:
        self._answered_at = time.monotonic()

    def check(self, standing: Standing) -> None:
        if standing.status != "unknown":
            self._answered_at = time.monotonic()
        elif time.monotonic() - self._answered_at > UNREACHABLE_DEADLINE_S:
            raise RunError(f"{standing.words}\nIt may still be running; see `rlrun status`")


def live_standing(folder: RunFolder) -> Standing | None:
    has_said_its_end = folder.run()["status"] in ("succeeded", "failed")
    standing = folder.standing(1.0 if has_said_its_end else USUAL_AGE_S)
    if standing and standing.status == "unknown" and has_said_its_end:
        return None
    return standing if standing and standing.is_live else None


def is_hang_up(stop: BaseException | None) -> bool:
    return isinstance(stop, Interrupted) and stop.exit_code == 128 + signal.SIGHUP


def stop_patiently(folders: list[RunFolder]) -> None:
    """Each may save a checkpoint, unless a second signal comes."""
    try:
        log.warning("stopping; a second signal cancels at once")
        stop_jobs(folders, STOP_DEADLINE_S, at_once=False)
    except KeyboardInterrupt:
        ask_to_stop(folders, at_once=True)
        raise


def follow(run: Run, lines: LogReader, progress: Progress) -> dict[str, Any]:
    """The summary of a run that finished."""
    folder = run.folder
    try:
        _watch(folder, lines, progress)
    except KeyboardInterrupt as stop:
        if is_hang_up(stop):
            log.info("the run goes on: rlrun logs --follow %s", shlex.quote(str(folder.path)))
        else:
            stop_patiently([folder])
            _relay(lines)
            log.info("to go on: %s", resume_command(folder))
        raise
    raise_if_refused(folder)
    settle(folder)
    _relay(lines)
    return _outcome(run)


def _watch(folder: RunFolder, lines: LogReader, progress: Progress) -> None:
    patience, said = Patience(), ""
    while standing := live_standing(folder):
        patience.check(standing)
        if standing.words != said and standing.state != "COMPLETING":
            log.info("%s", said := standing.words)
        if message := _relay(lines):
            progress.stage = message
        elif standing.status != "running":
            progress.stage = standing.words
        time.sleep(POLL_S)


def _relay(lines: LogReader) -> str | None:
    """Returns the last message. A traceback stays in the file."""
    message = None
    for match in filter(None, map(LINE.fullmatch, lines.new_lines())):
        if not match["message"].startswith("run folder: "):
            message = match["message"]
            log.log(logging.getLevelNamesMapping()[match["level"]], "%s", message)
    return message


def _outcome(run: Run) -> dict[str, Any]:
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
