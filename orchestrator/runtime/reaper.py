"""Ends the processes that rlrun has started and removes their folders, also after `kill -9`.

A `Reaper` is a small process that outlives its owner just long enough to do that. A run has one,
and so do the `subprocess` sandbox backend, a connection to Ray and each Ray node.

A process group is enough for a command that stays in it. But a user's code may start daemons,
which leave their group, their session and their parent, and may clear their environment. Those
are found by a mark that they inherit: a huge random value of the soft limit on file locks, which
Linux passes on to children but has not enforced since version 2.4.

The reaper process runs this module, so it may import only psutil and the standard library,
directly or not.
"""

import json
import math
import os
import re
import resource
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

import orchestrator
from orchestrator.heartbeat import PULSE_S, StallTimer
from orchestrator.runtime.output import (
    WRITE_DEADLINE_S,
    real_stderr,
    show_cursor,
    write_last_line,
)
from orchestrator.runtime.shutdown import try_within
from orchestrator.runtime.signals import STOP_SIGNALS, SignalCounter, StopRequest

PROC = Path("/proc")
RLIMIT_LOCKS = 10  # `resource` has no name for it
SOFT_LIMIT = re.compile(rb"^Max file locks +(\d+)", re.MULTILINE)
ALL_MARKS = range(2**61, 2**62)
MAX_PIDS = 2**22

TERM_GRACE_S = 0.5
KILL_DEADLINE_S = 1.0
REMOVAL_DEADLINE_S = 60
PROCESS_DEADLINE_S = 10.0
SECOND_SIGNAL_DEADLINE_S = 3.0

# Two signals that neither a user's code nor a scheduler is likely to use.
STALL_SIGNAL, DUMP_SIGNAL = signal.SIGVTALRM, signal.SIGIO

BOOT = "import sys; sys.path += sys.argv[2:]; from orchestrator.runtime.reaper import main; main()"
DISARM = b"disarm"
PULSE = b"\xfe"
"""Shows that the owner's interpreter is running. No signal has this number."""
SECOND_REQUEST = 128
"""Added to a signal's number in a report, if it is the second request to stop."""


class FreezeWatch(NamedTuple):
    """Asks a reaper to kill its owner if native code has frozen the owner's interpreter, so that
    none of its threads can act on a second signal or a stall."""

    stall_timeout_s: float
    pulses: int
    """The reading end of a pipe. It carries `PULSE`s, and the number of each signal that the owner
    gets, which Python writes without taking the GIL."""
    reports: int
    """The writing end of a pipe, on which the reaper reports each request to stop."""


class Reaper:
    """Once this process is gone, or at `close`, it kills the process groups that it was given and
    the processes that have its `marks`. Then it removes the `folders`.

    A detached reaper is not a child of this process. A Ray worker needs that, because it kills its
    children when it dies.
    """

    def __init__(
        self,
        *folders: Path,
        marks: range | None = None,
        is_detached: bool = False,
        watch: FreezeWatch | None = None,
    ) -> None:
        self.marks = marks or fresh_marks()
        self._folders, self._groups = folders, set[int]()
        settings = {
            "parent": None if is_detached else os.getpid(),
            "marks": [self.marks.start, self.marks.stop],
            "folders": list(map(str, folders)),
            "watch": watch,
        }
        # Without `site` it starts quickly, and none of the user's modules can shadow ours.
        roots = [str(Path(package.__path__[0]).parent) for package in (orchestrator, psutil)]
        # A file object would be closed while Python shuts down, before this process has ended.
        reader, writer = os.pipe()
        self._orders: int | None = writer
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", BOOT, json.dumps(settings), *roots],
                stdin=reader,
                stdout=subprocess.DEVNULL,
                stderr=real_stderr(),
                pass_fds=(watch.pulses, watch.reports) if watch else (),
                start_new_session=True,  # a signal to the owner's group must not reach it
            )
        finally:
            os.close(reader)
        unmark_process(self._process.pid)  # or the run's reaper would kill it too soon
        if is_detached:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(PROCESS_DEADLINE_S)  # until it has forked

    def add_group(self, group: int) -> None:
        self._groups.add(group)
        self._send(b"%d" % group)

    def forget_group(self, group: int) -> None:
        """Call this when the group has ended, since its id may be used again."""
        self._groups.discard(group)
        self._send(b"%d" % -group)

    def disarm(self) -> None:
        """For an owner that has shut down in order. From now on the reaper leaves the owner and
        the folders alone, but it still kills whatever outlives the owner."""
        self._folders = ()
        self._send(DISARM)

    def close(self) -> None:
        """Does the reaper's work now, in this process, and then ends the reaper."""
        _reap(list(self._groups), self.marks, self._folders)
        self.disarm()
        self._process.kill()
        orders, self._orders = self._orders, None
        if orders is not None:
            os.close(orders)  # this ends a detached one
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(PROCESS_DEADLINE_S)

    def _send(self, line: bytes) -> None:
        if self._orders is not None:
            with suppress(BrokenPipeError):  # somebody has killed the reaper
                os.write(self._orders, line + b"\n")


# Marks


def fresh_marks() -> range:
    """A block of marks that nothing has yet. Processes are given the first."""
    blocks = len(ALL_MARKS) // MAX_PIDS
    first = ALL_MARKS.start + int.from_bytes(os.urandom(8)) % blocks * MAX_PIDS
    return range(first, first + MAX_PIDS)


def marks_for_run() -> range:
    """A run inside another run takes one mark from the outer run's block, so that its processes
    end with either run."""
    if (inherited := _mark_of(os.getpid())) in ALL_MARKS:
        own = inherited - inherited % MAX_PIDS + os.getpid()
        return range(own, own + 1)
    return fresh_marks()


def mark_process(marks: range, pid: int = 0) -> Callable[[], object]:
    """Marks a process (this one by default) and all that it starts from now on, if the system
    allows that. Returns a function that restores its earlier mark."""
    before = _set_limit(pid, marks.start)
    return lambda: before is None or _set_limit(pid, before)


def unmark_process(pid: int) -> None:
    """Exempts a child that cleans up after rlrun and then ends by itself. Call this before the
    child starts processes of its own."""
    if _mark_of(pid) in ALL_MARKS:
        _set_limit(pid, resource.RLIM_INFINITY)


def _mark_of(pid: int) -> int:
    # `prlimit` can read it only if all user and group ids match, which a setgid program's don't.
    with suppress(OSError):
        if found := SOFT_LIMIT.search((PROC / str(pid) / "limits").read_bytes()):
            return int(found[1])
    return 0


def _set_limit(pid: int, soft: int) -> int | None:
    """Returns the earlier limit, or None if it cannot be set."""
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            hard = resource.prlimit(pid, RLIMIT_LOCKS)[1]
            return resource.prlimit(pid, RLIMIT_LOCKS, (soft, hard))[0]
    return None


# Killing and removing


def kill_marked(marks: range, grace_s: float = TERM_GRACE_S) -> None:
    """Sends SIGTERM to every marked process except this one, and SIGKILL after the grace period."""
    kill_at, terminated = time.monotonic() + grace_s, set[int]()
    # A single scan misses a process that forks and exits while it is under way.
    while left := _marked(marks) or _marked(marks):
        if (now := time.monotonic()) > kill_at + KILL_DEADLINE_S:
            return
        for process in left:
            with suppress(psutil.Error):  # psutil also refuses a pid that has been used again
                if now >= kill_at:
                    process.kill()
                elif process.pid not in terminated:
                    terminated.add(process.pid)
                    process.terminate()
        time.sleep(0.01)


def _marked(marks: range) -> list[psutil.Process]:
    found = []
    for pid in (int(entry.name) for entry in PROC.glob("[0-9]*")):
        if pid != os.getpid() and _mark_of(pid) in marks:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                # The pid may have changed hands before psutil noted its start time.
                if is_running(pid) and _mark_of(pid) in marks:
                    found.append(process)
    return found


def is_running(pid: int) -> bool:
    """False once the process has ended, even if its parent has not collected its exit code."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        # Linux calls a process a zombie as soon as its main thread has ended.
        has_ended = process.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
        return bool(not has_ended or process.num_threads() > 1)
    return False


def kill_group(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
        os.killpg(group, signal.SIGKILL)


def kill_children(parent: int) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(parent).children():
            with suppress(psutil.Error):
                child.kill()


def remove_folder(folder: Path) -> None:
    """Also removes subfolders that are unreadable, or too deep for `shutil`."""
    with suppress(OSError, RecursionError):
        shutil.rmtree(folder)
    if folder.is_dir() and not folder.is_symlink():
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, folder], capture_output=True, timeout=REMOVAL_DEADLINE_S)


def _reap(groups: Iterable[int], marks: range, folders: Iterable[Path]) -> None:
    for group in groups:
        kill_group(group)
    kill_marked(marks)
    for folder in folders:
        with suppress(OSError, subprocess.TimeoutExpired):
            remove_folder(folder)


# The reaper process


def stop_report(request: StopRequest, number: int) -> bytes:
    return bytes([number + SECOND_REQUEST * (request == "second")])


class _FreezeDetector:
    def __init__(self, parent: int, watch: FreezeWatch) -> None:
        self._parent, self._reports = parent, watch.reports
        self._timer = StallTimer(watch.stall_timeout_s)
        self._signals = SignalCounter()
        self._kill_at = math.inf
        self._has_killed = False

    def update(self, pulses: bytes) -> None:
        """Takes what has come through the pipe since the last call."""
        if not self._has_killed:
            self._count_signals(pulses)
        if not self._has_killed:
            self._check_pulse(PULSE in pulses)

    def _count_signals(self, numbers: bytes) -> None:
        for number in numbers:
            if number in STOP_SIGNALS and (request := self._signals.count(number)):
                with suppress(OSError):
                    os.write(self._reports, stop_report(request, number))
                if request == "second":
                    self._kill_at = min(self._kill_at, time.monotonic() + SECOND_SIGNAL_DEADLINE_S)
        if time.monotonic() > self._kill_at:
            self._kill("killed at the second signal")

    def _check_pulse(self, has_pulse: bool) -> None:
        had_stalled = self._timer.has_stalled
        self._timer.advance(has_pulse or self._may_be_suspended())
        if self._timer.is_past_grace:
            self._signal(DUMP_SIGNAL)
            time.sleep(PULSE_S)
            self._kill(f"no progress for compute.stall_timeout_s ({self._timer.timeout_s:g})")
        elif self._timer.has_stalled and not had_stalled:
            self._signal(STALL_SIGNAL)  # some native code, such as `re`, does run signal handlers

    def _may_be_suspended(self) -> bool:
        with suppress(psutil.Error, OSError):
            status = psutil.Process(self._parent).status()
            return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return True

    def _kill(self, reason: str) -> None:
        line = f"error: {reason}; native code had frozen the interpreter"
        try_within(lambda: write_last_line(line), WRITE_DEADLINE_S)
        self._signal(signal.SIGKILL)
        self._has_killed = True

    def _signal(self, number: int) -> None:
        if os.getppid() == self._parent:
            with suppress(ProcessLookupError):
                os.kill(self._parent, number)


def _wait_for_owner(parent: int | None, watch: FreezeWatch | None) -> tuple[set[int], bool]:
    """Returns the process groups that are left, and whether the owner has disarmed the reaper."""
    detector = _FreezeDetector(parent, watch) if parent and watch else None
    groups, is_disarmed, unfinished = set[int](), False, b""
    inputs = select.poll()
    for descriptor in (0, watch.pulses) if watch else (0,):
        inputs.register(descriptor, select.POLLIN)
    while True:
        # The end of the input is not enough, since a fork of the owner may hold the pipe open.
        is_gone = parent is not None and os.getppid() != parent
        ready = inputs.poll(0 if is_gone else 1000 * PULSE_S)
        received = {descriptor: os.read(descriptor, 2**20) for descriptor, _ in ready}
        *lines, unfinished = (unfinished + received.get(0, b"")).split(b"\n")
        for line in lines:
            if line == DISARM:
                is_disarmed = True
            elif (group := int(line)) > 0:
                groups.add(group)
            else:
                groups.discard(-group)
        if is_gone or b"" in received.values():
            return groups, is_disarmed
        if detector and watch and not is_disarmed:
            detector.update(received.get(watch.pulses, b""))


def main() -> None:
    settings = json.loads(sys.argv[1])
    if settings["parent"] is None:
        unmark_process(os.getpid())  # the owner may not have done so yet
        if os.fork():
            return
    watch = settings["watch"] and FreezeWatch(*settings["watch"])
    groups, is_disarmed = _wait_for_owner(settings["parent"], watch)
    signal.alarm(3 * REMOVAL_DEADLINE_S)  # nothing else would end this process on a hung disk
    _reap(groups, range(*settings["marks"]), [] if is_disarmed else map(Path, settings["folders"]))
    if watch and not is_disarmed:  # a live display may have hidden it
        try_within(show_cursor, WRITE_DEADLINE_S)
