"""Runs one command in the guest, and reports on it in text.

This file is sent as source. It may use only the standard library of Python 3.10, on Linux.
"""

# Importing pathlib would slow every command.
# ruff: noqa: PTH108, PTH109, PTH123, PTH208

import binascii
import ctypes
import os
import resource
import select
import signal
import sys
import time
import warnings  # noqa: F401 (execvpe imports it late, when the new user may not be able to)

STARTED, ENDED, SPILLED = "rlrun-started", "rlrun-ended", "spilled"
# The service passes on 16 MiB, and base64 adds a third.
MAX_REPORTED_BYTES = 11 * 2**20
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 1, 4, 36, 38


def main(stem: str, numbers: str, *command: str) -> None:
    """Its files are named by adding to `stem`, and the scratch folder is the current one."""
    timeout_ms, kept, user, memory, processes, file_size = map(int, numbers.split(","))
    prctl(PR_SET_DUMPABLE, 0)  # so that the command can't reach the report through /proc
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that no descendant can leave the family
    stdin = os.open(f"{stem}.stdin", os.O_RDONLY | os.O_CREAT, 0o600)
    os.unlink(f"{stem}.stdin")
    (stdout, stdout_end), (stderr, stderr_end), (wakeup, wakeup_end) = (os.pipe() for _ in range(3))
    os.set_blocking(wakeup_end, False)
    signal.set_wakeup_fd(wakeup_end, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    print(STARTED, flush=True)

    streams = (stdin, stdout_end, stderr_end)
    if not (child := os.fork()):
        try:
            confine(streams, user, memory, processes, file_size)
            os.execvpe(command[0], command, environment())
        except Exception as error:
            os.write(2, f"{command[0]}: {error}\n".encode(errors="replace"))
            os._exit(127 if isinstance(error, FileNotFoundError) else 126)
    for stream in streams:
        os.close(stream)

    output = Output((stdout, stderr), kept)
    exit_code = watch(child, output, wakeup, time.monotonic() + timeout_ms / 1000)
    end_descendants()
    while output.read(0):
        pass
    report(stem, exit_code, output)


def prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (option, value, 0, 0, 0)))


def confine(
    streams: tuple[int, ...], user: int, memory: int, processes: int, file_size: int
) -> None:
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    if os.getuid() == 0:  # root could read its checker's memory, and has no limit on processes
        os.chown(".", user, user)
        for stream in streams:  # or /dev/stdout and the like could not be opened
            os.fchown(stream, user, user)
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    else:  # the limit counts all of a user's threads, so allow for those that are there
        with open("/proc/loadavg") as load:
            processes += int(load.read().split()[3].partition("/")[2])
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    for limit, value in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_NPROC, processes),
        (resource.RLIMIT_FSIZE, file_size),
        (resource.RLIMIT_AS, memory),
    ):
        ceiling = resource.getrlimit(limit)[1]
        value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
        resource.setrlimit(limit, (value, value))


def environment() -> dict[str, str]:
    return {
        "PATH": os.environ.get("PATH", os.defpath),
        "HOME": os.getcwd(),
        "TMPDIR": os.getcwd(),
        "LANG": "C.UTF-8",
        "PYTHONHASHSEED": "0",
    }


class Output:
    """The end of each stream."""

    def __init__(self, pipes: tuple[int, ...], kept: int) -> None:
        self.tails = {pipe: bytearray() for pipe in pipes}
        self.is_truncated = False
        self._open, self._kept = set(pipes), kept

    def read(self, timeout_s: float, *others: int) -> list[int]:
        """Returns what was ready, of its own pipes and the others."""
        ready = select.select([*self._open, *others], [], [], timeout_s)[0]
        for pipe in self._open.intersection(ready):
            if not (chunk := os.read(pipe, 2**16)):
                self._open.remove(pipe)
            tail = self.tails[pipe]
            tail += chunk
            self.is_truncated |= len(tail) > self._kept
            del tail[: -self._kept]
        return ready


def watch(child: int, output: Output, wakeup: int, deadline: float) -> int | None:
    """The exit code, or None past the deadline."""
    while (left := deadline - time.monotonic()) > 0:
        if wakeup not in output.read(left, wakeup):
            continue
        os.read(wakeup, 2**16)
        while time.monotonic() < deadline and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                return code if code >= 0 else 128 - code
    return None


def end_descendants() -> None:
    """None is reaped until all are dead, so that a fork bomb gets no places back."""
    try:
        while True:
            os.waitpid(-1, os.WNOHANG)  # raises once there are none
            killed: set[int] = set()
            while found := descendants() - killed:
                killed |= found
                for process in found:
                    try:
                        os.kill(process, signal.SIGKILL)
                    except ProcessLookupError:
                        continue
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            time.sleep(0.001)
    except ChildProcessError:
        return


def descendants() -> set[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                parent = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        children.setdefault(parent, []).append(int(name))
    family = [os.getpid()]
    for process in family:
        family += children.pop(process, [])
    return set(family[1:])


def report(stem: str, exit_code: int | None, output: Output) -> None:
    stdout, stderr = output.tails.values()
    texts = [binascii.b2a_base64(tail, newline=False).decode() for tail in (stdout, stderr)]
    if len(stdout) + len(stderr) > MAX_REPORTED_BYTES:
        with open(f"{stem}.stderr", "x") as spill:
            spill.write(texts[1])
        texts[1] = SPILLED
    ending = "timeout" if exit_code is None else exit_code
    print(ENDED, ending, int(output.is_truncated), *texts, ENDED, sep=",")


if __name__ == "__main__":
    stem, numbers, program, *arguments = sys.argv[1:]
    main(stem, numbers, sys.executable if program == "python" else program, *arguments)
