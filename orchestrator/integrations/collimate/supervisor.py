"""Runs one command in a Collimate guest, and prints its result as text.

This file is sent as source, after `sandbox/supervision.py`. It may use only the standard library
of Python 3.10, on Linux.
"""

# Importing pathlib would slow every command.
# ruff: noqa: PTH108, PTH109, PTH123, PTH208
import binascii
import ctypes
import os
import resource
import signal
import sys
import time
import warnings  # noqa: F401 (execvpe imports it late, when the new user may not be able to)

from orchestrator.sandbox.supervision import (
    CANNOT_EXECUTE,
    NOT_FOUND,
    ChildWatcher,
    CommandPipes,
    set_limits,
    shell_exit_code,
)

STARTED, ENDED, SPILLED = "rlrun-started", "rlrun-ended", "spilled"
# The service returns at most 16 MiB, and base64 adds a third. Beyond this, stderr goes to a file.
MAX_REPORTED_BYTES = 11 * 2**20
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 1, 4, 36, 38


def main(stem: str, numbers: str, *command: str) -> None:
    """The command's files are `stem` plus a suffix. The current folder is the scratch folder."""
    timeout_ms, user, memory, processes, file_size = map(int, numbers.split(","))
    prctl(PR_SET_DUMPABLE, 0)  # so that the command can't reach the report through /proc
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that orphans stay its descendants
    stdin = os.open(f"{stem}.stdin", os.O_RDONLY | os.O_CREAT, 0o600)
    os.unlink(f"{stem}.stdin")
    (stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe()
    watcher = ChildWatcher()
    print(STARTED, flush=True)

    streams = (stdin, stdout_end, stderr_end)
    if not (child := os.fork()):
        try:
            confine(streams, user, memory, processes, file_size)
            os.execvpe(command[0], command, environment())
        except Exception as error:
            os.write(2, f"{command[0]}: {error}\n".encode(errors="replace"))
            os._exit(NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_EXECUTE)
    for stream in streams:
        os.close(stream)

    pipes = CommandPipes(stdout, stderr)
    status = watcher.wait(child, pipes, time.monotonic() + timeout_ms / 1000)
    kill_descendants()
    pipes.drain()
    report(stem, status, pipes)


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
    set_limits(
        {
            resource.RLIMIT_CORE: 0,
            resource.RLIMIT_NPROC: processes,
            resource.RLIMIT_FSIZE: file_size,
            resource.RLIMIT_AS: memory,
        }
    )


def prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (option, value, 0, 0, 0)))


def environment() -> dict[str, str]:
    return {
        "PATH": os.environ.get("PATH", os.defpath),
        "HOME": os.getcwd(),
        "TMPDIR": os.getcwd(),
        "LANG": "C.UTF-8",
        "PYTHONHASHSEED": "0",
    }


def kill_descendants() -> None:
    """Reaps none until all are dead, so that a fork bomb cannot reuse their process slots."""
    try:
        while True:
            os.waitpid(-1, os.WNOHANG)  # raises once there are none
            killed: set[int] = set()
            while found := [each for each in descendants() if each not in killed]:
                killed.update(found)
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


def descendants() -> list[int]:
    """Lists parents first. A shell that outlived its child would print "Killed" to stderr."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                parent = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        children.setdefault(parent, []).append(int(name))
    tree = [os.getpid()]
    for process in tree:
        tree += children.pop(process, [])
    return tree[1:]


def report(stem: str, status: int | None, pipes: CommandPipes) -> None:
    stdout, stderr = pipes.stdout.data, pipes.stderr.data
    texts = [binascii.b2a_base64(tail, newline=False).decode() for tail in (stdout, stderr)]
    if len(stdout) + len(stderr) > MAX_REPORTED_BYTES:
        with open(f"{stem}.stderr", "x") as spill:
            spill.write(texts[1])
        texts[1] = SPILLED
    ending = "timeout" if status is None else shell_exit_code(os.waitstatus_to_exitcode(status))
    print(ENDED, ending, int(pipes.is_truncated), *texts, ENDED, sep=",")


if __name__ == "__main__":
    stem, numbers, program, *arguments = sys.argv[1:]
    main(stem, numbers, sys.executable if program == "python" else program, *arguments)
