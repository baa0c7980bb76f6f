"""Ends the processes that a run has started, also after `kill -9`.

The mark is a huge random value of the soft limit on file locks, which Linux hands down and shows
but has not enforced since 2.4. Unlike a parent, a session or a variable in the environment, it
survives whatever a daemon does to detach, and nothing has to keep track while the run goes on.
"""

import os
import re
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")
# Places in /proc/PID/stat, after the name.
STATE, PARENT, GROUP, USER_TICKS, SYSTEM_TICKS, THREADS, STARTED = 0, 1, 2, 11, 12, 17, 19


class Process(NamedTuple):
    pid: int
    started: int
    parent: int
    is_stopped: bool

    def send(self, number: int) -> None:
        """Not to another process that has since been given its pid."""
        if (now := look_up(self.pid)) and now.started == self.started:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)


def pids() -> Iterator[int]:
    return (int(each.name) for each in PROC.glob("[0-9]*"))


def read(pid: int, name: str) -> bytes:
    try:
        return (PROC / str(pid) / name).read_bytes()
    except OSError:  # it has ended
        return b""


def look_up(pid: int) -> Process | None:
    """None once it has ended, even if nobody has collected its exit code."""
    fields = _stat(pid)
    if not fields or (fields[STATE] in b"ZX" and int(fields[THREADS]) <= 1):
        return None
    return Process(pid, int(fields[STARTED]), int(fields[PARENT]), fields[STATE] in b"Tt")


def children_of(parent: int) -> list[Process]:
    return [each for each in map(look_up, pids()) if each and each.parent == parent]


def cpu_ticks(group: int) -> int:
    """What the members of a process group have used so far."""
    members = (each for each in map(_stat, pids()) if each and int(each[GROUP]) == group)
    return sum(int(each[USER_TICKS]) + int(each[SYSTEM_TICKS]) for each in members)


def _stat(pid: int) -> list[bytes]:
    return read(pid, "stat").rpartition(b")")[2].split()


RLIMIT_LOCKS = 10  # which `resource` has no name for
SOFT_LIMIT = re.compile(rb"^Max file locks +(\d+)", re.MULTILINE)
MARKS = range(2**61, 2**62)
PIDS = 2**22
TERM_GRACE_S = 0.5
KILL_DEADLINE_S = 1.0


def new_marks() -> range:
    """A run bears the first. The others are for runs that it starts, which thus remain its own."""
    if (inherited := _mark_of(os.getpid())) in MARKS:
        own = inherited - inherited % PIDS + os.getpid()
        return range(own, own + 1)
    return fresh_marks()


def fresh_marks() -> range:
    own = MARKS.start + int.from_bytes(os.urandom(8)) % (len(MARKS) // PIDS) * PIDS
    return range(own, own + PIDS)


def mark_process(marks: range, pid: int = 0) -> Callable[[], object]:
    """Marks that process, or this one, and what it starts from now on, if the system allows.
    Returns the undo."""
    before = _set_limit(pid, marks.start)
    return lambda: before is None or _set_limit(pid, before)


def unmark_process(pid: int) -> None:
    """For a child that cleans up after rlrun and then ends by itself, before it starts others."""
    if _mark_of(pid) in MARKS:
        _set_limit(pid, resource.RLIM_INFINITY)


def kill_marked(marks: range, grace_s: float = TERM_GRACE_S) -> None:
    """All but the caller: SIGTERM, and after the grace SIGKILL."""
    kill_at, warned = time.monotonic() + grace_s, set()
    # One look misses a process that forks and exits in the course of it.
    while left := _marked(marks) or _marked(marks):
        if (now := time.monotonic()) > kill_at + KILL_DEADLINE_S:
            return
        for process in left:
            if now >= kill_at:
                process.send(signal.SIGKILL)
            elif process.pid not in warned:
                warned.add(process.pid)
                process.send(signal.SIGTERM)
        time.sleep(0.01)


def _marked(marks: range) -> list[Process]:
    found = (look_up(pid) for pid in pids() if _mark_of(pid) in marks)
    # Read again, in case the pid changed hands before its start time was known.
    return [
        each for each in found if each and each.pid != os.getpid() and _mark_of(each.pid) in marks
    ]


def _mark_of(pid: int) -> int:
    found = SOFT_LIMIT.search(read(pid, "limits"))
    return int(found[1]) if found else 0


def _set_limit(pid: int, soft: int) -> int | None:
    """Returns what it was, or None if it can't be set."""
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            hard = resource.prlimit(pid, RLIMIT_LOCKS)[1]
            return resource.prlimit(pid, RLIMIT_LOCKS, (soft, hard))[0]
    return None
