"""A sandbox's processes. Its supervisor adopts orphans, so they are all its descendants."""

import _signal  # type: ignore[import-not-found]
import os

PARENT, GROUP, THREADS = 1, 2, 17


def own_children() -> list[int]:
    """Only the main thread forks and adopts."""
    return _listed(f"/proc/self/task/{os.getpid()}/children")


def descendants(enough: int) -> list[int]:
    """It stops at `enough`, so that a fork bomb cannot keep it counting."""
    found = own_children()
    for pid in found:
        if len(found) >= enough:
            break
        try:
            threads = os.listdir(f"/proc/{pid}/task")
        except OSError:  # it has ended
            continue
        for thread in threads:
            # A process that is adopted meanwhile could be listed twice.
            found += [c for c in _listed(f"/proc/{pid}/task/{thread}/children") if c not in found]
    return found


def status(pid: int, field: int) -> int:
    """A field of /proc/PID/stat, or 0 if there is no such process or thread."""
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return int(fields[field]) if fields else 0


def is_descendant(pid: int) -> bool:
    own = os.getpid()
    while pid > 1:
        if (pid := status(pid, PARENT)) == own:
            return True
    return False


def kill_other_groups() -> set[int]:
    """Kills the descendants outside this process's group. Returns them, dead but not reaped.

    A signal to a group also reaches a fork that is under way. And no process can leave its group
    now, since `setsid` and `setpgid` wait for the supervisor. So this ends, however fast they fork.
    """
    own, dead = os.getpgrp(), set[int]()
    while groups := {
        child: group
        for child in own_children()
        if child not in dead and (group := os.getpgid(child)) != own
    }:
        # Each child by itself too, which may be in a `setsid` that was already permitted.
        for target in (*{-group for group in groups.values()}, *groups):
            try:
                os.kill(target, _signal.SIGKILL)
            except ProcessLookupError:
                continue
        for child in groups:
            wait_for_death(child)  # its own children are then ours
        dead.update(groups)
    return dead


def wait_for_death(child: int) -> None:
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)


def _listed(path: str) -> list[int]:
    return [int(word) for word in _read(path).split()]


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:  # the process has ended
        return b""
