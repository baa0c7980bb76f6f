"""What has become of the batch jobs that `run.json` lists under `slurm`."""

import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from orchestrator.store import queue
from orchestrator.store.queue import Entry, SlurmError

TAIL_BYTES, TAIL_LINES = 8192, 8
ENDINGS = {
    "OUT_OF_MEMORY": 'was killed for using too much memory; add "--mem=..." with more to '
    "compute.slurm.directives",
    "TIMEOUT": "reached its time limit; raise compute.slurm.time or compute.slurm.notice_s",
    "NODE_FAIL": "lost a node, and was not requeued",
    "PREEMPTED": "was preempted, and not requeued",
    "CANCELLED": "was cancelled",
}
# What SLURM writes in a job's output, which outlasts its memory of the job.
LAST_WORDS = {
    "OUT_OF_MEMORY": re.compile(r"oom[-_]kill|[Ee]xceeded (job )?memory limit"),
    "TIMEOUT": re.compile("DUE TO TIME LIMIT"),
    "NODE_FAIL": re.compile("DUE TO NODE FAILURE"),
    "PREEMPTED": re.compile("DUE TO PREEMPTION"),
    "CANCELLED": re.compile(r"JOB \S+ ON \S+ CANCELLED AT \S+ \*"),
}


Ending = Literal["interrupted", "failed", "killed"]
"""It holds unless the run has said itself how it ended."""


class Standing(NamedTuple):
    status: Literal["queued", "running", "unknown"] | Ending
    words: str
    job: str | None = None
    state: str | None = None

    @property
    def is_live(self) -> bool:
        return self.status in ("queued", "running", "unknown")


def open_jobs(run: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    """A copy of a folder has no claim to the jobs of the original."""
    record = run.get("slurm")
    is_open = record and not record["has_ended"] and record["folder"] == os.path.realpath(folder)
    return list(run["slurm"]["jobs"]) if is_open else []


def standing_of(jobs: list[dict[str, Any]], folder: Path, max_age_s: float) -> Standing:
    try:
        listed = queue.listed((job["name"] for job in jobs), max_age_s)
    except SlurmError as error:
        return Standing("unknown", f"SLURM can't be asked about job {jobs[0]['id']}: {error}")
    for job in jobs:
        entry = listed.get(job["id"])
        if entry and entry.is_live:
            return _live(job, entry)
        if entry and entry.state != "COMPLETED":
            break
    last = next((job for job in jobs if not job.get("is_done")), jobs[-1])
    entry = listed.get(last["id"]) or queue.accounted(last["id"], last["name"])
    return _ended(last, entry, folder)


def _live(job: dict[str, Any], entry: Entry) -> Standing:
    if entry.has_begun:
        return Standing("running", f"{_title(job)} is on {entry.node}", job["id"], entry.state)
    reason = f" ({entry.reason})" * (entry.reason not in ("", "None"))
    return Standing("queued", f"{_title(job)} is queued{reason}", job["id"], entry.state)


def _ended(job: dict[str, Any], entry: Entry | None, folder: Path) -> Standing:
    log = Path(os.path.normpath(folder / job["log"]))
    tail = _tail(log)
    told = next((state for state, words in LAST_WORDS.items() if words.search(tail or "")), None)
    state = told if told == "OUT_OF_MEMORY" or not entry else entry.state
    if state in ENDINGS:
        words = ENDINGS[state]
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
    return Standing(status, f"{_title(job)} {words}", job["id"], state)


def _title(job: dict[str, Any]) -> str:
    return f"SLURM job {job['id']} ({job['stage']})"


def _tail(log: Path) -> str | None:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-TAIL_LINES:])
    except OSError:
        return None
