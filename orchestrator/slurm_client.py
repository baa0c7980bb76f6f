"""Runs SLURM's commands, and works out the state of the batch jobs that `run.json` lists."""

import os
import re
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from orchestrator.errors import RunError

SLURM_PROGRAMS = ("sbatch", "squeue", "scancel", "scontrol")
COMMAND_DEADLINE_S = 60.0
QUEUE_CACHE_S = 5.0
ENDED_STATES = (
    "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "PREEMPTED",
    "BOOT_FAIL", "DEADLINE", "REVOKED",
)  # fmt: skip
# What would filter a listing, overrule a script, or tell a job of this machine or allocation.
DROPPED_VARIABLES = re.compile(
    r"(SQUEUE|SCANCEL|SACCT|SINFO)_|SLURM_(?!CONF|JWT)|(CUDA_VISIBLE_DEVICES|RAY_ADDRESS)$"
    r"|SBATCH_(?!ACCOUNT|PARTITION|QOS|RESERVATION|TIMELIMIT|CONSTRAINT|WCKEY)"
)


class SlurmError(RunError):
    """One of SLURM's commands refused, or did not answer."""


class QueueEntry(NamedTuple):
    state: str
    node: str = ""
    reason: str = ""

    @property
    def is_live(self) -> bool:
        return self.state not in ENDED_STATES and self.reason != "DependencyNeverSatisfied"

    @property
    def has_begun(self) -> bool:
        return not self.state.startswith(("PENDING", "REQUEUE", "CONFIGURING"))


_answers: dict[tuple[str, ...], tuple[float, str]] = {}


def run_slurm_command(program: str, *arguments: str) -> str:
    try:
        done = subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="backslashreplace",
            env={
                name: value
                for name, value in os.environ.items()
                if not DROPPED_VARIABLES.match(name)
            },
            timeout=COMMAND_DEADLINE_S,
            start_new_session=True,  # or Ctrl-C could cut a submission in half
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"`{program}` did not answer within {COMMAND_DEADLINE_S:g} s") from None
    except OSError as error:
        raise SlurmError(f"`{program}` can't be run here: {error.strerror}") from None
    if done.returncode:
        raise SlurmError(done.stderr.strip() or f"`{program}` ended with code {done.returncode}")
    return done.stdout


def list_queue(names: Iterable[str], max_age_s: float = QUEUE_CACHE_S) -> dict[str, QueueEntry]:
    """By id, with those that ended a short while ago. Ids are used again; our names are not."""
    options = ("--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%N|%r")
    return _entries(_cached_command(("squeue", *options, f"--name={','.join(names)}"), max_age_s))


def accounting_entry(job: str, name: str) -> QueueEntry | None:
    """How a job ended, if the cluster keeps accounts."""
    options = ("--noheader", "--parsable2", "--allocations", "--format=JobID,State,NodeList")
    with suppress(SlurmError):
        answer = _cached_command(
            ("sacct", *options, f"--jobs={job}", f"--name={name}"), QUEUE_CACHE_S
        )
        return _entries(answer).get(job)
    return None


def _entries(listing: str) -> dict[str, QueueEntry]:
    rows = (line.strip().split("|", 3) for line in listing.splitlines() if "|" in line)
    return {job: QueueEntry(state.partition(" ")[0], *rest) for job, state, *rest in rows}


def _cached_command(command: tuple[str, ...], max_age_s: float) -> str:
    """The controller serves the whole cluster, so it is not asked the same again and again."""
    failure = command[:1]  # or each run of a table would wait for the same silence
    for key in (command, failure):
        if key in _answers and time.monotonic() - _answers[key][0] < max_age_s:
            if key == failure:
                raise SlurmError(_answers[key][1])
            return _answers[key][1]
    try:
        answer = run_slurm_command(*command)
    except SlurmError as error:
        _answers[failure] = time.monotonic(), str(error)
        raise
    _answers[command] = time.monotonic(), answer
    return answer


TAIL_BYTES, TAIL_LINES = 8192, 8
ENDING_MESSAGES = {
    "OUT_OF_MEMORY": 'was killed for using too much memory; add "--mem=..." with more to '
    "compute.slurm.directives",
    "TIMEOUT": "reached its time limit; raise compute.slurm.time or compute.slurm.notice_s",
    "NODE_FAIL": "lost a node, and was not requeued",
    "PREEMPTED": "was preempted, and not requeued",
    "CANCELLED": "was cancelled",
}
# What SLURM writes in a job's output, which outlasts its memory of the job.
ENDING_PATTERNS = {
    "OUT_OF_MEMORY": re.compile(r"oom[-_]kill|[Ee]xceeded (job )?memory limit"),
    "TIMEOUT": re.compile("DUE TO TIME LIMIT"),
    "NODE_FAIL": re.compile("DUE TO NODE FAILURE"),
    "PREEMPTED": re.compile("DUE TO PREEMPTION"),
    "CANCELLED": re.compile(r"JOB \S+ ON \S+ CANCELLED AT \S+ \*"),
}


Ending = Literal["interrupted", "failed", "killed"]
"""It holds unless the run has said itself how it ended."""


class JobState(NamedTuple):
    status: Literal["queued", "running", "unknown"] | Ending
    words: str
    job: str | None = None
    state: str | None = None

    @property
    def is_live(self) -> bool:
        return self.status in ("queued", "running", "unknown")


def submitted_jobs(run: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    """A copy of a folder has no claim to the jobs of the original."""
    record = run.get("slurm")
    is_open = record and not record["has_ended"] and record["folder"] == os.path.realpath(folder)
    return list(run["slurm"]["jobs"]) if is_open else []


def query_job_state(jobs: list[dict[str, Any]], folder: Path, max_age_s: float) -> JobState:
    try:
        listed = list_queue((job["name"] for job in jobs), max_age_s)
    except SlurmError as error:
        return JobState("unknown", f"SLURM can't be asked about job {jobs[0]['id']}: {error}")
    for job in jobs:
        entry = listed.get(job["id"])
        if entry and entry.is_live:
            return _live(job, entry)
        if entry and entry.state != "COMPLETED":
            break
    last = next((job for job in jobs if not job.get("is_done")), jobs[-1])
    entry = listed.get(last["id"]) or accounting_entry(last["id"], last["name"])
    return _ended(last, entry, folder)


def _live(job: dict[str, Any], entry: QueueEntry) -> JobState:
    if entry.has_begun:
        return JobState("running", f"{_title(job)} is on {entry.node}", job["id"], entry.state)
    reason = f" ({entry.reason})" * (entry.reason not in ("", "None"))
    return JobState("queued", f"{_title(job)} is queued{reason}", job["id"], entry.state)


def _ended(job: dict[str, Any], entry: QueueEntry | None, folder: Path) -> JobState:
    log = Path(os.path.normpath(folder / job["log"]))
    tail = _tail(log)
    told = next(
        (state for state, words in ENDING_PATTERNS.items() if words.search(tail or "")), None
    )
    state = told if told == "OUT_OF_MEMORY" or not entry else entry.state
    if state in ENDING_MESSAGES:
        words = ENDING_MESSAGES[state]
    elif tail is None:
        node = entry.node if entry and entry.node else "its node"
        words = (
            f"wrote nothing: {'' if state else 'it was cancelled in the queue, or '}{node} can't "
            f"write in {folder}, which must be on a file system that the nodes share"
        )
    else:
        ending = f"ended as {state}" if state else "is no longer known to SLURM"
        words = f"{ending}. Its last lines, in {log}:\n{tail}"
    was_stopped = state in ("CANCELLED", "PREEMPTED")
    status: Ending = "interrupted" if was_stopped else "failed" if state else "killed"
    return JobState(status, f"{_title(job)} {words}", job["id"], state)


def _title(job: dict[str, Any]) -> str:
    return f"SLURM job {job['id']} ({job['stage']})"


def _tail(log: Path) -> str | None:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-TAIL_LINES:])
    except OSError:
        return None
