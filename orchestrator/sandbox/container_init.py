"""A container's first process, which runs its commands.

The image's Python runs this source after that of `supervision.py`, so it may use only the standard
library of Python 3.10.

As process 1 it ignores the commands' signals, and everything in the container ends with it. It
ends when its input does, which is also what happens when rlrun is killed.

In:  RUN, then three frames: the timeout, the command's words as JSON, its stdin. Or KILL.
Out: a frame with the limits that are enforced. For each RUN: an empty frame at once, then the
     result as JSON, stdout and stderr.
"""

import ctypes
import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from orchestrator.sandbox.supervision import (
    CANNOT_EXECUTE,
    CHUNK_BYTES,
    KILLED,
    NOT_FOUND,
    ChildWatcher,
    CommandPipes,
    set_limits,
    shell_exit_code,
)

RUN, KILL = b"R", b"K"
LENGTH_BYTES = 8
PR_SET_DUMPABLE = 4
RESOURCES = range(16)


def main(memory_bytes: int, processes: int, file_bytes: int) -> None:
    if os.getpid() != 1:
        sys.exit("this must be the first process of its own pid namespace")
    # Commands share this uid. This keeps them out of this process's memory and descriptors.
    if ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0):
        sys.exit("prctl(PR_SET_DUMPABLE) was refused")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # only a handled signal reaches process 1
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]  # docker adds the host's
    enforced = {
        "memory": is_limited(memory_bytes, "memory.max", "memory/memory.limit_in_bytes"),
        "processes": is_limited(processes, "pids.max", "pids/pids.max"),
    }
    limits = {resource.RLIMIT_FSIZE: file_bytes, resource.RLIMIT_CORE: 0}
    if not enforced["memory"]:
        limits[resource.RLIMIT_AS] = memory_bytes
    watcher, own_limits = ChildWatcher(), list(map(resource.getrlimit, RESOURCES))
    send(json.dumps(enforced).encode())
    while True:
        if read(1) == RUN:  # a KILL may arrive after its command has ended
            send(b"")
            reply = run_command(watcher, limits, float(receive()), json.loads(receive()), receive())
            # Exit now, so that the failure counts against this command and not the next.
            if list(map(resource.getrlimit, RESOURCES)) != own_limits:
                sys.exit("a command changed the limits of the container's first process")
            while reply:
                send(reply.pop(0))


def run_command(
    watcher: ChildWatcher,
    limits: dict[int, int],
    timeout_s: float,
    command: list[str],
    stdin: bytearray,
) -> list[bytes | bytearray]:
    """Returns the three frames of the reply. Afterwards no other process is left."""

    def confine() -> None:
        os.setsid()
        set_limits(limits)

    kills, pipe = memory_kills(), subprocess.PIPE
    try:
        process = subprocess.Popen(command, 0, None, pipe, pipe, pipe, confine)
    except (OSError, ValueError) as error:
        code = NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_EXECUTE
        return [json.dumps([code, False, None]).encode(), b"", str(error).encode(errors="replace")]
    assert process.stdin
    assert process.stdout
    assert process.stderr
    with process:
        pipes = CommandPipes(process.stdout.fileno(), process.stderr.fileno())
        pipes.feed(process.stdin, stdin)
        deadline = time.monotonic() + timeout_s
        status = watcher.wait(process.pid, pipes, deadline, 0)
        is_late = status is None and time.monotonic() >= deadline
        if status is None and not is_late:
            read(1)  # a KILL, or the end of the input
        statuses = kill_all()
        status = statuses[process.pid] if status is None else status
        process.returncode = os.waitstatus_to_exitcode(status)
        pipes.drain()
    code, exceeded = shell_exit_code(process.returncode), None
    if process.returncode == -signal.SIGKILL and is_late:
        exceeded = "time"
    elif code == KILLED and memory_kills() > kills:
        exceeded = "memory"
    result = json.dumps([code, pipes.is_truncated, exceeded]).encode()
    return [result, pipes.stdout.data, pipes.stderr.data]


def kill_all() -> dict[int, int]:
    """Kills and reaps every other process. Returns the wait status of each."""
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    statuses = {}
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            statuses[pid] = status
    return statuses


def frame(content: bytes) -> bytes:
    return len(content).to_bytes(LENGTH_BYTES, "big") + content


def send(content: bytes | bytearray) -> None:
    sys.stdout.buffer.write(len(content).to_bytes(LENGTH_BYTES, "big"))
    sys.stdout.buffer.write(content)
    sys.stdout.buffer.flush()


def read(count: int) -> bytearray:
    data = bytearray()
    while len(data) < count:
        # At the end of the input, raising would wait for the running command.
        data += os.read(0, min(count - len(data), CHUNK_BYTES)) or os._exit(0)
    return data


def receive() -> bytearray:
    return read(int.from_bytes(read(LENGTH_BYTES), "big"))


def cgroup_words(*names: str) -> list[str]:
    """Reads the first of these files that exists, since cgroups v1 and v2 name them differently."""
    for name in names:
        with suppress(OSError):
            return Path("/sys/fs/cgroup", name).read_text().split()
    return []


def is_limited(most: int, *names: str) -> bool:
    return any(word.isdigit() and int(word) <= most for word in cgroup_words(*names))


def memory_kills() -> int:
    words = cgroup_words("memory.events", "memory/memory.oom_control")
    return int(words[words.index("oom_kill") + 1]) if "oom_kill" in words else 0


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
