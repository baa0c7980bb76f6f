"""What the runner and the monitor both do to stay in charge of the processes below them."""

import os
import select
import signal
from contextlib import suppress

PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_CHILD_SUBREAPER = 1, 4, 36
MAX_PIDS = 2**22


def prctl(option: int, value: int) -> None:
    with suppress(ImportError, AttributeError, OSError):  # macOS, or a Python without ctypes
        import ctypes

        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


class Children:
    """Adopts the orphans of this process's descendants, and waits for one child."""

    def __init__(self) -> None:
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        self._ended, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.siginterrupt(signal.SIGCHLD, False)  # with Landlock, even `kill` can be interrupted

    def exit_code(self, child: int) -> "int | None":
        """None while it runs, and negative after a signal. Reaps the orphans that have ended."""
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == child:
                return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
            if not pid:
                return None

    def wait(self, readers: "list[int]", writers: "list[int]") -> "list[int]":
        """Waits for a child to end or a pipe to be ready. Returns those that are."""
        readable, writable, _ = select.select([self._ended, *readers], writers, [])
        if self._ended in readable:
            readable.remove(self._ended)
            os.read(self._ended, 4096)
        return readable + writable

    def kill_all(self) -> None:
        """Kills every descendant, where /proc can say which they are."""
        with suppress(ChildProcessError, PermissionError):
            while os.path.exists(f"/proc/{os.getpid()}/stat"):
                os.waitpid(-1, os.WNOHANG)  # raises once there are none
                for pid in _children():
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)


def _children() -> "list[int]":
    try:
        return [int(pid) for pid in os.listdir("/proc") if pid.isdigit() and _is_child(pid)]
    except PermissionError:
        return _newest_child()


def _newest_child() -> "list[int]":
    """With Landlock, /proc shows only the last pid that was used. `waitid` knows a child's."""
    with open("/proc/loadavg", "rb") as file:
        last = int(file.read().split()[-1])
    for age in range(MAX_PIDS):
        pid = (last - 1 - age) % MAX_PIDS + 1
        try:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            continue
        return [pid]
    return []


def _is_child(pid: str) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[1]) == os.getpid()
    except (FileNotFoundError, ProcessLookupError, IndexError):  # it has ended
        return False


def read_available(pipe: int, into: bytearray) -> bool:
    """Reads what a non-blocking pipe holds. Returns whether more may come."""
    try:
        chunk = os.read(pipe, 2**20)
    except BlockingIOError:
        return True
    into += chunk
    return bool(chunk)
