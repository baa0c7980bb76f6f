"""The machine's processes, as /proc lists them. Without /proc there are none."""

import os
from collections.abc import Iterator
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
