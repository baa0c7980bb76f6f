"""SLURM's commands. The queue says how a run stands while no process here holds its lock."""

import os
import re
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from orchestrator.errors import RunError

SLURM_PROGRAMS = ("sbatch", "squeue", "scancel", "scontrol")
DEADLINE_S = 60.0
USUAL_AGE_S = 5.0
ENDED = (
    "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "PREEMPTED",
    "BOOT_FAIL", "DEADLINE", "REVOKED",
)  # fmt: skip
# What would filter a listing, overrule a script, or tell a job of this machine or allocation.
MISLEADING = re.compile(
    r"(SQUEUE|SCANCEL|SACCT|SINFO)_|SLURM_(?!CONF|JWT)|(CUDA_VISIBLE_DEVICES|RAY_ADDRESS)$"
    r"|SBATCH_(?!ACCOUNT|PARTITION|QOS|RESERVATION|TIMELIMIT|CONSTRAINT|WCKEY)"
)


class SlurmError(RunError):
    """One of SLURM's commands refused, or did not answer."""


class Entry(NamedTuple):
    state: str
    node: str = ""
    reason: str = ""

    @property
    def is_live(self) -> bool:
        return self.state not in ENDED and self.reason != "DependencyNeverSatisfied"

    @property
    def has_begun(self) -> bool:
        return not self.state.startswith(("PENDING", "REQUEUE", "CONFIGURING"))


_answers: dict[tuple[str, ...], tuple[float, str]] = {}


def call(program: str, *arguments: str) -> str:
    try:
        done = subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="backslashreplace",
            env={name: value for name, value in os.environ.items() if not MISLEADING.match(name)},
            timeout=DEADLINE_S,
            start_new_session=True,  # or Ctrl-C could cut a submission in half
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"`{program}` did not answer within {DEADLINE_S:g} s") from None
    except OSError as error:
        raise SlurmError(f"`{program}` can't be run here: {error.strerror}") from None
    if done.returncode:
        raise SlurmError(done.stderr.strip() or f"`{program}` ended with code {done.returncode}")
    return done.stdout


def listed(names: Iterable[str], max_age_s: float = USUAL_AGE_S) -> dict[str, Entry]:
    """By id, with those that ended a short while ago. Ids are used again; our names are not."""
    options = ("--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%N|%r")
    return _entries(_recent(("squeue", *options, f"--name={','.join(names)}"), max_age_s))


def accounted(job: str, name: str) -> Entry | None:
    """How a job ended, if the cluster keeps accounts."""
    options = ("--noheader", "--parsable2", "--allocations", "--format=JobID,State,NodeList")
    with suppress(SlurmError):
        answer = _recent(("sacct", *options, f"--jobs={job}", f"--name={name}"), USUAL_AGE_S)
        return _entries(answer).get(job)
    return None


def _entries(listing: str) -> dict[str, Entry]:
    rows = (line.strip().split("|", 3) for line in listing.splitlines() if "|" in line)
    return {job: Entry(state.partition(" ")[0], *rest) for job, state, *rest in rows}


def _recent(command: tuple[str, ...], max_age_s: float) -> str:
    """The controller serves the whole cluster, so it is not asked the same again and again."""
    failure = command[:1]  # or each run of a table would wait for the same silence
    for key in (command, failure):
        if key in _answers and time.monotonic() - _answers[key][0] < max_age_s:
            if key == failure:
                raise SlurmError(_answers[key][1])
            return _answers[key][1]
    try:
        answer = call(*command)
    except SlurmError as error:
        _answers[failure] = time.monotonic(), str(error)
        raise
    _answers[command] = time.monotonic(), answer
    return answer
