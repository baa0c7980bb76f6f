"""Starts the guard, and holds rlrun's ends of its pipes."""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import orchestrator
from orchestrator.runtime import shutdown
from orchestrator.runtime.guard import STAND_DOWN
from orchestrator.runtime.output import real_stderr
from orchestrator.runtime.reaper import kill_marked, mark_process, new_marks
from orchestrator.runtime.signals import uninterrupted

BOOT = (
    "import sys; sys.path.append({root!r}); from orchestrator.runtime.guard import main; "
    "main({parent}, {marks!r}, {stall_timeout_s}, sys.argv[1:])"
)
STOP_DEADLINE_S = 5.0


class Pipe:
    """Neither end ever blocks for long, so a signal handler may write to it."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.writer, False)

    def write(self, data: bytes) -> None:
        with suppress(BlockingIOError):  # nobody is reading
            os.write(self.writer, data)

    def read(self, seconds: float) -> bytes:
        events = select.poll()
        events.register(self.reader, select.POLLIN)
        return os.read(self.reader, 4096) if events.poll(1000 * seconds) else b""

    def close(self) -> None:
        os.close(self.reader)
        os.close(self.writer)


class GuardClient:
    def __init__(self, stall_timeout_s: float, scratch: Sequence[Path]) -> None:
        self.news, self.notices, self.marks = Pipe(), Pipe(), new_marks()
        root = str(Path(orchestrator.__file__).parent.parent)
        boot = BOOT.format(
            root=root, parent=os.getpid(), marks=self.marks, stall_timeout_s=stall_timeout_s
        )
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", boot, *scratch],
            stdin=self.news.reader,
            stdout=self.notices.writer,
            stderr=real_stderr(),
            start_new_session=True,  # out of reach of what is sent to rlrun's group
        )
        self._unmark = mark_process(self.marks)

    def close(self) -> None:
        with uninterrupted():
            kill_marked(self.marks)
            self._unmark()
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_DEADLINE_S)
            self.news.close()
            self.notices.close()


@contextmanager
def guarded(stall_timeout_s: float, scratch: Sequence[Path] = ()) -> Iterator[GuardClient]:
    """What is started meanwhile ends afterwards, or with this process if that comes first."""
    guard, owner = GuardClient(stall_timeout_s, scratch), os.getpid()
    before = signal.set_wakeup_fd(guard.news.writer, warn_on_full_buffer=False)
    try:
        yield guard
    finally:
        if os.getpid() != owner:  # a user's fork that ran on into our code would end the run
            os._exit(0)
        signal.set_wakeup_fd(before)
        guard.news.write(STAND_DOWN)
        if shutdown.exits_after_command():
            # Users' exit handlers come first: a `multiprocessing.Pool` hangs if its workers are
            # killed. The guard stays, for whatever is started after even that.
            shutdown.run_at_exit(lambda: kill_marked(guard.marks))
        else:
            guard.close()
