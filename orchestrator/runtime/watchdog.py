"""Supervises a run: fails it when it stalls, and exits at once on a second signal.

A watchdog thread does both, whatever the main thread is doing. If native code holds the GIL, that
thread cannot run either. So it sends pulses to the run's reaper, which is another process, and
which kills this one when they stop.
"""

import asyncio
import faulthandler
import logging
import os
import select
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from orchestrator.config.compute import ComputeConfig
from orchestrator.errors import RunError
from orchestrator.heartbeat import PULSE_S, StallTimer, beat_count
from orchestrator.progress import Progress
from orchestrator.runtime.child_processes import restarts_limited
from orchestrator.runtime.output import STDERR, WRITE_DEADLINE_S, write_last_line
from orchestrator.runtime.reaper import (
    DUMP_SIGNAL,
    PULSE,
    SECOND_REQUEST,
    SECOND_SIGNAL_DEADLINE_S,
    STALL_SIGNAL,
    FreezeWatch,
    Reaper,
    kill_marked,
    mark_process,
    marks_for_run,
    stop_report,
)
from orchestrator.runtime.shutdown import exits_after_command, run_at_exit, try_within
from orchestrator.runtime.signals import (
    STOP_SIGNALS,
    Interrupted,
    StopRequest,
    abort_with,
    main_task,
    signal_listener,
    uninterrupted,
)

log = logging.getLogger(__name__)

AbortHandler = Callable[[BaseException], None]

ABORT_HANDLER_DEADLINE_S = 1.0
RUN_FAILED = 1
END_THREAD = b"\xff"
STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@contextmanager
def supervised(
    compute: ComputeConfig,
    progress: Progress,
    on_abort: AbortHandler = lambda reason: None,
    scratch: Sequence[Path] = (),
) -> Iterator[None]:
    """Inside this block a second signal exits at once, a stall raises `RunError`, and restarts of
    child processes are limited. No process that is started in it outlives it. Enter it in the main
    thread, inside `interruptible`.

    Before an exit that skips unwinding, `on_abort` is called with the `Interrupted` or the
    `RunError`. It runs in another thread and has one second. After such an exit or a kill, the
    `scratch` folders are removed.
    """
    with ExitStack() as stack:
        stack.enter_context(restarts_limited(compute.max_restarts))
        stack.enter_context(_forks_get_default_signals())
        link = stack.enter_context(_reaping(compute.stall_timeout_s, scratch))
        watchdog = _Watchdog(link, compute.stall_timeout_s, progress, on_abort)
        before = signal.signal(STALL_SIGNAL, watchdog.on_stall_signal)
        stack.callback(signal.signal, STALL_SIGNAL, before)
        faulthandler.register(DUMP_SIGNAL, STDERR)
        stack.callback(faulthandler.unregister, DUMP_SIGNAL)
        stack.enter_context(signal_listener(watchdog.on_stop_signal))
        watchdog.start()
        stack.callback(watchdog.stop)
        try:
            yield
        except Exception as error:
            # After a stall, any other error is only how the stuck code reacted to being aborted.
            if not watchdog.stall or isinstance(error, RunError):
                raise
        if watchdog.stall:
            raise watchdog.stall


class _Pipe:
    """Writing never blocks, so a signal handler may do it."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.writer, False)

    def write(self, data: bytes) -> None:
        with suppress(BlockingIOError):  # nobody is reading
            os.write(self.writer, data)

    def read(self, timeout_s: float) -> bytes:
        events = select.poll()
        events.register(self.reader, select.POLLIN)
        return os.read(self.reader, 4096) if events.poll(1000 * timeout_s) else b""

    def close(self) -> None:
        os.close(self.reader)
        os.close(self.writer)


class _ReaperLink:
    """The run's reaper, and the two pipes between it and the watchdog."""

    def __init__(self, stall_timeout_s: float, scratch: Sequence[Path]) -> None:
        self.pulses, self.reports = _Pipe(), _Pipe()
        watch = FreezeWatch(stall_timeout_s, self.pulses.reader, self.reports.writer)
        self.reaper = Reaper(*scratch, marks=marks_for_run(), watch=watch)
        self._restore_mark = mark_process(self.reaper.marks)

    def close(self) -> None:
        with uninterrupted():
            self.reaper.close()
            self._restore_mark()
            self.pulses.close()
            self.reports.close()


@contextmanager
def _reaping(stall_timeout_s: float, scratch: Sequence[Path]) -> Iterator[_ReaperLink]:
    link, owner = _ReaperLink(stall_timeout_s, scratch), os.getpid()
    before = signal.set_wakeup_fd(link.pulses.writer, warn_on_full_buffer=False)
    try:
        yield link
    finally:
        if os.getpid() != owner:  # a user's fork that returned into our code would end the run
            os._exit(0)
        signal.set_wakeup_fd(before)
        link.reaper.disarm()
        if exits_after_command():
            # The user's exit handlers must run first, since a `multiprocessing.Pool` hangs if its
            # workers are killed. The reaper stays, for whatever is started even later.
            run_at_exit(lambda: kill_marked(link.reaper.marks))
        else:
            link.close()


class _Watchdog(threading.Thread):
    def __init__(
        self, link: _ReaperLink, timeout_s: float, progress: Progress, on_abort: AbortHandler
    ) -> None:
        super().__init__(name="watchdog", daemon=True)
        self._link, self._progress, self._on_abort = link, progress, on_abort
        self._timer = StallTimer(timeout_s)
        self._stacks = ""
        self._has_announced_stop = False
        self.stall: RunError | None = None

    def run(self) -> None:
        beats, reports = beat_count(), b""
        while END_THREAD not in reports:
            self._link.pulses.write(PULSE)
            reports = self._link.reports.read(PULSE_S)
            for report in sorted(reports.replace(END_THREAD, b""), reverse=True):
                self._handle_stop_request(report)
            self._timer.advance(has_progressed=beats != (beats := beat_count()))
            self._handle_stall()

    def stop(self) -> None:
        self._link.reports.write(END_THREAD)
        self.join(2 * SECOND_SIGNAL_DEADLINE_S)

    def on_stop_signal(self, request: StopRequest, number: int) -> None:
        """The reaper reports the same signals, but it may be slow to start, or dead."""
        self._link.reports.write(stop_report(request, number))
        if request == "second":
            time.sleep(SECOND_SIGNAL_DEADLINE_S)  # the main thread must not get in the exit's way

    def on_stall_signal(self, number: int, frame: FrameType | None) -> None:
        abort_with(self.stall or self._declare_stall(frame))

    def _handle_stop_request(self, report: int) -> None:
        if report > SECOND_REQUEST:
            stop = Interrupted(report - SECOND_REQUEST)
            self._exit(stop, stop.exit_code)
        if not self._has_announced_stop:
            self._has_announced_stop = True
            line = f"stopping on {signal.Signals(report).name}; a second signal exits at once"
            try_within(lambda: log.warning(line), WRITE_DEADLINE_S)

    def _handle_stall(self) -> None:
        if self._timer.has_stalled and not self.stall:
            main_thread = threading.main_thread().ident or 0
            self._declare_stall(sys._current_frames().get(main_thread))
            signal.pthread_kill(main_thread, STALL_SIGNAL)
        if self._stacks:
            stacks, self._stacks = self._stacks, ""
            try_within(lambda: log.info("stacks at the stall:\n%s", stacks), WRITE_DEADLINE_S)
        if self.stall and self._timer.is_past_grace:
            self._exit(self.stall, RUN_FAILED)

    def _declare_stall(self, frame: FrameType | None) -> RunError:
        progress = self._progress
        doing = f"{progress.stage} ({progress.activity})" if progress.activity else progress.stage
        self._stacks = "".join(_all_stacks()).rstrip()
        self.stall = RunError(
            f"no progress in {doing} for {self._timer.timeout_s:g} s: the main thread is "
            f"{_describe_position(frame)}. If that is only slow, raise compute.stall_timeout_s"
        )
        return self.stall

    def _exit(self, reason: BaseException, code: int) -> NoReturn:
        try:
            try_within(lambda: self._on_abort(reason), ABORT_HANDLER_DEADLINE_S)
            try_within(lambda: kill_marked(self._link.reaper.marks, grace_s=0), WRITE_DEADLINE_S)
            try_within(lambda: write_last_line(f"error: {reason}"), WRITE_DEADLINE_S)
        finally:
            os._exit(code)


# Stacks, for the report of a stall


def _describe_position(frame: FrameType | None) -> str:
    """Names the main thread's innermost line outside the standard library."""
    if frame is None:
        return "gone"
    stack, state = traceback.extract_stack(frame), "stuck"
    task = main_task()
    if task and asyncio.current_task(task.get_loop()) is None:  # the event loop is idle
        stack, state = _task_stack(task) or stack, "waiting"
    own = [each for each in stack if not _is_standard_library(each.filename)] or stack
    return f"{state} in {own[-1].name} ({own[-1].filename}:{own[-1].lineno})"


def _all_stacks() -> Iterator[str]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        yield f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
    if task := main_task():
        tasks = asyncio.all_tasks(task.get_loop())
        for stack, count in Counter("".join(_task_stack(each).format()) for each in tasks).items():
            yield f"Tasks ({count}):\n{stack}"


def _task_stack(task: asyncio.Task[Any]) -> traceback.StackSummary:
    """`Task.get_stack` gives only the outermost frame of a suspended task."""
    frames = []
    coroutine: object = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = getattr(coroutine, "cr_await", None)
    return traceback.StackSummary.extract(frames)


def _is_standard_library(file: str) -> bool:
    return file.startswith((STANDARD_LIBRARY, "<frozen")) and "-packages" not in file


# Forks

_forking = threading.local()
_resets_forks = False


@contextmanager
def _forks_get_default_signals() -> Iterator[None]:
    """A fork, such as a `multiprocessing` worker, would otherwise report the signals that it gets
    to the reaper as if they were the run's."""
    global _resets_forks
    before, _resets_forks = _resets_forks, True
    try:
        yield
    finally:
        _resets_forks = before


def _block_signals() -> None:
    """A fork may be terminated before it has had time to reset its handlers."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS if _resets_forks else ())


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset_signals() -> None:
    global _resets_forks
    if _resets_forks:
        _resets_forks = False
        signal.set_wakeup_fd(-1)
        for number in STOP_SIGNALS:
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
    _unblock_signals()


os.register_at_fork(
    before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_reset_signals
)
