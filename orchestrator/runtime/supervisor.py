"""Runs a command, and leaves none of the processes that it started.

They are killed when the command exits, when this process gets SIGTERM, and when its parent is gone.
On Linux this process adopts their orphans, so that a daemon cannot get away. Elsewhere it kills
only the command's process group.

This file is run as a script for each command, so it imports little, and nothing of rlrun.
"""

import ctypes
import os
import resource
import select
import signal
import sys

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
PARENT_POLL_MS, KILL_POLL_MS = 500, 20
CANNOT_START = 127
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Signals:
    """Turns the end of a child, and a request to stop, into something that can be waited for."""

    def __init__(self) -> None:
        self._reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *STOP_SIGNALS):
            signal.signal(number, lambda *_: None)

    def wait(self, timeout_ms: int) -> bytes:
        """Returns the numbers of the signals that have come."""
        events = select.poll()
        events.register(self._reader, select.POLLIN)
        return os.read(self._reader, 4096) if events.poll(timeout_ms) else b""


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _start(command: list[str]) -> int:
    if child := os.fork():
        return child
    try:
        os.setpgid(0, 0)  # a signal to its own group must not reach the supervisor
        _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        os.execvp(command[0], command)
    except OSError as error:
        os.write(2, os.fsencode(f"cannot start {command[0]}: {error.strerror}\n"))
    finally:
        os._exit(CANNOT_START)


def _wait(child: int, parent: int, signals: Signals) -> int:
    """Returns the command's exit code, which is negative for a signal."""
    while os.getppid() == parent and set(signals.wait(PARENT_POLL_MS)).isdisjoint(STOP_SIGNALS):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])
    _kill(child)  # it may not have its own group yet
    return -signal.SIGKILL


def _kill_descendants(group: int, signals: Signals) -> None:
    """The children of each process that is killed become this one's, until there are none."""
    _kill(-group)
    while True:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        for child in _children():
            _kill(-child)  # a daemon leads a group of its own
            _kill(child)
        signals.wait(KILL_POLL_MS)


def _children() -> list[int]:
    own = os.getpid()
    if listed := _read(f"/proc/{own}/task/{own}/children"):  # not every kernel has this file
        return list(map(int, listed.split()))
    names = filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ())
    parents = ((name, _read(f"/proc/{name}/stat").rpartition(b")")[2].split()) for name in names)
    return [int(name) for name, fields in parents if fields[1:2] == [b"%d" % own]]


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _kill(target: int) -> None:
    try:  # noqa: SIM105 (`contextlib` is slow to import)
        os.kill(target, signal.SIGKILL)
    except OSError:
        pass


def main() -> None:
    _, parent, *command = sys.argv
    _prctl(PR_SET_CHILD_SUBREAPER, 1)
    signals = Signals()
    child = _start(command)
    for descriptor in (0, 1):  # whoever holds their other ends must see the command close them
        os.close(descriptor)
    code = _wait(child, int(parent), signals)
    _kill_descendants(child, signals)
    if code < 0:  # end as the command did
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


if __name__ == "__main__":
    main()
