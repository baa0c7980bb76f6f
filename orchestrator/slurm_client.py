"""Runs SLURM's commands, and works out the state of the batch jobs that `run.json` lists.

It lies below store/ and not in launch/slurm/, because the status of a run folder depends on the
queue.
"""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from orchestrator.errors import InputError, RunError

SLURM_PROGRAMS = ("sbatch", "squeue", "scancel", "scontrol")
COMMAND_DEADLINE_S = 60.0
QUEUE_CACHE_S = 5.0
ENDED_STATES = (
    "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "PREEMPTED",
    "BOOT_FAIL", "DEADLINE", "REVOKED",
)  # fmt: skip
# Variables that would filter a listing, override a script, or describe this machine to a job.
DROPPED_VARIABLES = re.compile(
    r"(SQUEUE|SCANCEL|SACCT|SINFO)_|SLURM_(?!CONF|JWT)|(CUDA_VISIBLE_DEVICES|RAY_ADDRESS)$"
    r"|SBATCH_(?!ACCOUNT|PARTITION|QOS|RESERVATION|TIMELIMIT|CONSTRAINT|WCKEY)"
)

_cache: dict[tuple[str, ...], tuple[float, str]] = {}

TAIL_BYTES, TAIL_LINES = 8192, 8
ENDING_MESSAGES = {
    "OUT_OF_MEMORY": 'was killed for using too much memory; add "--mem=..." with more to '
    "compute.slurm.directives",
    "TIMEOUT": "reached its time limit; raise compute.slurm.time or compute.slurm.notice_s",
    "NODE_FAIL": "lost a node, and was not requeued",
    "PREEMPTED": "was preempted, and not requeued",
    "CANCELLED": "was cancelled",
}
# What SLURM writes in a job's output. That is still there when SLURM has forgotten the job.
ENDING_PATTERNS = {
    "OUT_OF_MEMORY": re.compile(r"oom[-_]kill|[Ee]xceeded (job )?memory limit"),
    "TIMEOUT": re.compile("DUE TO TIME LIMIT"),
    "NODE_FAIL": re.compile("DUE TO NODE FAILURE"),
    "PREEMPTED": re.compile("DUE TO PREEMPTION"),
    "CANCELLED": re.compile(r"JOB \S+ ON \S+ CANCELLED AT \S+ (\*|DUE to SIGNAL)"),
}

EndStatus = Literal["interrupted", "failed", "killed"]
"""A run's status once its jobs have ended, unless it has recorded one itself."""


class SlurmError(RunError):
    """A SLURM command failed, or did not answer."""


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


class JobState(NamedTuple):
    """The state of a run's chain of batch jobs."""

    status: Literal["queued", "running", "unknown"] | EndStatus
    description: str
    job: str | None = None
    state: str | None = None
    """SLURM's own name for the state, such as `PENDING`."""

    @property
    def is_live(self) -> bool:
        return self.status in ("queued", "running", "unknown")


def require_slurm() -> None:
    for program in (each for each in SLURM_PROGRAMS if not shutil.which(each)):
        raise InputError(
            f'compute.executor is "slurm", and `{program}` is not on the PATH; run this on the '
            "cluster's login node, or add --set compute.executor=local --set compute.slurm="
        )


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
        raise SlurmError(f"`{program}` cannot be run here: {error.strerror}") from None
    if done.returncode:
        raise SlurmError(done.stderr.strip() or f"`{program}` ended with code {done.returncode}")
    return done.stdout


def list_queue(names: Iterable[str], max_age_s: float = QUEUE_CACHE_S) -> dict[str, QueueEntry]:
    """The jobs with these names, by id, including those that ended a short while ago. It asks by
    name because SLURM reuses ids."""
    options = ("--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%N|%r")
    return _parse_listing(
        _cached_command(("squeue", *options, f"--name={','.join(names)}"), max_age_s)
    )


def _accounting_entry(job: str, name: str) -> QueueEntry | None:
    """How a job ended, if the cluster has accounting turned on."""
    options = ("--noheader", "--parsable2", "--allocations", "--format=JobID,State,NodeList")
    with suppress(SlurmError):
        answer = _cached_command(
            ("sacct", *options, f"--jobs={job}", f"--name={name}"), QUEUE_CACHE_S
        )
        return _parse_listing(answer).get(job)
    return None


def _parse_listing(listing: str) -> dict[str, QueueEntry]:
    rows = (line.strip().split("|", 3) for line in listing.splitlines() if "|" in line)
    return {job: QueueEntry(state.partition(" ")[0], *rest) for job, state, *rest in rows}


def _cached_command(command: tuple[str, ...], max_age_s: float) -> str:
    """Reuses a recent answer or failure, since one controller serves the whole cluster."""
    failure = command[:1]  # one timeout is enough for a listing of many runs
    for key in (command, failure):
        if key in _cache and time.monotonic() - _cache[key][0] < max_age_s:
            if key == failure:
                raise SlurmError(_cache[key][1])
            return _cache[key][1]
    try:
        answer = run_slurm_command(*command)
    except SlurmError as error:
        _cache[failure] = time.monotonic(), str(error)
        raise
    _cache[command] = time.monotonic(), answer
    return answer


def submitted_jobs(run: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    """The batch jobs in `run.json` whose end is not recorded yet. A copy of a run folder does not
    own the jobs of the original."""
    record = run.get("slurm")
    is_open = record and not record["has_ended"] and record["folder"] == os.path.realpath(folder)
    return list(run["slurm"]["jobs"]) if is_open else []


def query_job_state(jobs: list[dict[str, Any]], folder: Path, max_age_s: float) -> JobState:
    try:
        listed = list_queue((job["name"] for job in jobs), max_age_s)
    except SlurmError as error:
        return JobState("unknown", f"SLURM cannot be asked about job {jobs[0]['id']}: {error}")
    for job in jobs:
        entry = listed.get(job["id"])
        if entry and entry.is_live:
            return _live_state(job, entry)
        if entry and entry.state != "COMPLETED":
            break
    last = next((job for job in jobs if not job.get("is_done")), jobs[-1])
    entry = listed.get(last["id"]) or _accounting_entry(last["id"], last["name"])
    return _ended_state(last, entry, folder)


def _live_state(job: dict[str, Any], entry: QueueEntry) -> JobState:
    if entry.has_begun:
        return JobState("running", f"{_title(job)} is on {entry.node}", job["id"], entry.state)
    reason = f" ({entry.reason})" * (entry.reason not in ("", "None"))
    return JobState("queued", f"{_title(job)} is queued{reason}", job["id"], entry.state)


def _ended_state(job: dict[str, Any], entry: QueueEntry | None, folder: Path) -> JobState:
    # It is derived from `folder`, so that `rlrun ui` confines it.
    log = folder / os.path.normpath(folder.absolute() / job["log"])
    tail = _tail(log)
    logged = next(
        (state for state, pattern in ENDING_PATTERNS.items() if pattern.search(tail or "")), None
    )
    state = logged if logged == "OUT_OF_MEMORY" or not entry else entry.state
    if state in ENDING_MESSAGES:
        description = ENDING_MESSAGES[state]
    elif tail is None:
        node = entry.node if entry and entry.node else "its node"
        description = (
            f"wrote nothing: {'' if state else 'it was cancelled in the queue, or '}{node} cannot "
            f"write in {folder}, which must be on a file system that the nodes share"
        )
    else:
        ending = f"ended as {state}" if state else "is no longer known to SLURM"
        description = f"{ending}. Its last lines, in {log}:\n{tail}"
    was_stopped = state in ("CANCELLED", "PREEMPTED")
    status: EndStatus = "interrupted" if was_stopped else "failed" if state else "killed"
    return JobState(status, f"{_title(job)} {description}", job["id"], state)


def _title(job: dict[str, Any]) -> str:
    return f"SLURM job {job['id']} ({job['stage']})"


def _tail(log: Path) -> str | None:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-TAIL_LINES:])
    except OSError:
        return None
