"""A container's first process, which runs its commands. The image's Python is given this source,
so it needs 3.10 and the standard library only.

As process 1 it ignores the commands' signals, and everything in the container ends with it. It
ends when its input does, which is also what happens when rlrun is killed.

In:  RUN, then three frames: the timeout, the command's words as JSON, its stdin. Or KILL.
Out: a frame of the limits that hold. For each RUN: an empty frame at once, then the outcome as
     JSON, stdout and stderr.
"""

import ctypes
import errno
import json
import os
import resource
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

RUN, KILL = b"R", b"K"
LENGTH_BYTES = 8
CHUNK_BYTES = 2**16
PR_SET_DUMPABLE = 4
RESOURCES = range(16)


def frame(content: bytes) -> bytes:
    return len(content).to_bytes(LENGTH_BYTES, "big") + content


def send(content: bytes | bytearray) -> None:
    sys.stdout.buffer.write(len(content).to_bytes(LENGTH_BYTES, "big"))
    sys.stdout.buffer.write(content)
    sys.stdout.buffer.flush()


def read(count: int) -> bytearray:
    data = bytearray()
    while len(data) < count:
        # At the end of the input, unwinding would wait for the running command.
        data += os.read(0, min(count - len(data), CHUNK_BYTES)) or os._exit(0)
    return data


def receive() -> bytearray:
    return read(int.from_bytes(read(LENGTH_BYTES), "big"))


def cgroup_words(*names: str) -> list[str]:
    """From the first of these files that exists: the two versions of cgroups name them apart."""
    for name in names:
        with suppress(OSError):
            return Path("/sys/fs/cgroup", name).read_text().split()
    return []


def is_limited(most: int, *names: str) -> bool:
    return any(word.isdigit() and int(word) <= most for word in cgroup_words(*names))


def memory_kills() -> int:
    words = cgroup_words("memory.events", "memory/memory.oom_control")
    return int(words[words.index("oom_kill") + 1]) if "oom_kill" in words else 0


def kill_all() -> None:
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)


class Runner:
    def __init__(self, limits: dict[int, int], kept_bytes: int) -> None:
        self._limits, self._kept_bytes = limits, kept_bytes
        self._child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self, timeout_s: float, command: list[str], stdin: bytearray) -> list[bytearray]:
        self._stdout, self._stderr, self._is_truncated = bytearray(), bytearray(), False
        kills, exceeded, pipe = memory_kills(), None, subprocess.PIPE
        try:
            process = subprocess.Popen(command, 0, None, pipe, pipe, pipe, self._confine)
        except (OSError, ValueError) as error:
            code = 127 if getattr(error, "errno", None) == errno.ENOENT else 126
            self._stderr += str(error).encode(errors="replace")
        else:
            with process:
                is_late = self._watch(process, memoryview(stdin), time.monotonic() + timeout_s)
            code = process.returncode
            if code == -signal.SIGKILL and is_late:
                exceeded = "time"
            elif code in (-signal.SIGKILL, 128 + signal.SIGKILL) and memory_kills() > kills:
                exceeded = "memory"
        outcome = [code if code >= 0 else 128 - code, self._is_truncated, exceeded]
        return [bytearray(json.dumps(outcome), "ascii"), self._stdout, self._stderr]

    def _confine(self) -> None:
        os.setsid()
        for kind, most in self._limits.items():
            with suppress(ValueError):  # a lower one is in force
                resource.setrlimit(kind, (most, most))

    def _watch(self, process: subprocess.Popen[bytes], unsent: memoryview, deadline: float) -> bool:
        """Returns whether time ran out. Afterwards no other process is left."""
        assert process.stdin
        assert process.stdout
        assert process.stderr
        tails = {process.stdout.fileno(): self._stdout, process.stderr.fileno(): self._stderr}
        feeds = [process.stdin.fileno()]
        os.set_blocking(feeds[0], False)
        while (left := deadline - time.monotonic()) > 0 and not self._reap(process, os.WNOHANG):
            sources = [0, self._child_ended, *tails]
            readable, writable, _ = select.select(sources, feeds, [], min(left, 3600))
            if 0 in readable and read(1) == KILL:
                break
            if self._child_ended in readable:
                os.read(self._child_ended, CHUNK_BYTES)
            for descriptor in tails.keys() & readable:
                if not self._keep(descriptor, tails[descriptor]):
                    del tails[descriptor]
            if writable:
                try:
                    unsent = unsent[os.write(feeds[0], unsent[:CHUNK_BYTES]) :]
                except BlockingIOError:
                    continue
                except BrokenPipeError:
                    unsent = unsent[:0]
                if not unsent:
                    feeds.clear()
                    process.stdin.close()
        kill_all()
        self._reap(process, 0)
        for descriptor, tail in tails.items():
            os.set_blocking(descriptor, False)
            with suppress(BlockingIOError):
                while self._keep(descriptor, tail):
                    pass
        return left <= 0

    def _keep(self, descriptor: int, tail: bytearray) -> bool:
        tail += (chunk := os.read(descriptor, CHUNK_BYTES))
        if len(tail) > self._kept_bytes:
            del tail[: -self._kept_bytes]
            self._is_truncated = True
        return bool(chunk)

    @staticmethod
    def _reap(process: subprocess.Popen[bytes], flags: int) -> bool:
        """Orphans too, which would count as processes. Returns whether the command has ended."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, flags))[0]:
                if ended[0] == process.pid and process.returncode is None:
                    process.returncode = os.waitstatus_to_exitcode(ended[1])
        return process.returncode is not None


def main(memory_bytes: int, processes: int, file_bytes: int, kept_bytes: int) -> None:
    if os.getpid() != 1:
        sys.exit("this must be the first process of its own pid namespace")
    # Commands share this uid. This keeps them out of its memory and its descriptors.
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
    runner, own_limits = Runner(limits, kept_bytes), list(map(resource.getrlimit, RESOURCES))
    send(json.dumps(enforced).encode())
    while True:
        if read(1) == RUN:  # a KILL may arrive after its command has ended
            send(b"")
            reply = runner.run(float(receive()), json.loads(receive()), receive())
            # End now, while the command still gets the blame.
            if list(map(resource.getrlimit, RESOURCES)) != own_limits:
                sys.exit("a command changed the limits of the container's first process")
            while reply:
                send(reply.pop(0))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
