"""Supervises a run: fails it when it stalls, and exits at once on a second signal."""

import asyncio
import faulthandler
import logging
import os
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from orchestrator.config.compute import ComputeConfig
from orchestrator.errors import RunError
from orchestrator.heartbeat import PULSE_S, StallTimer, beat_count
from orchestrator.progress import Progress
from orchestrator.runtime import signals
from orchestrator.runtime.child_processes import restarts_limited
from orchestrator.runtime.forks import forks_detached
from orchestrator.runtime.guard import (
    DUMP_SIGNAL,
    EXIT_DEADLINE_S,
    PULSE,
    SECOND,
    STALL_SIGNAL,
    STAND_DOWN,
    WRITE_DEADLINE_S,
    notice,
)
from orchestrator.runtime.guard_client import GuardClient, guarded
from orchestrator.runtime.output import STDERR, write_last_line
from orchestrator.runtime.reaper import kill_marked
from orchestrator.runtime.signals import main_task, signal_listener
from orchestrator.runtime.threads import attempt

STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def main_thread_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _describe_position(frame: FrameType | None) -> str:
    """Of the main thread: its innermost line outside the standard library."""
    if frame is None:
        return "gone"
    stack, state = traceback.extract_stack(frame), "stuck"
    task = main_task()
    if task and asyncio.current_task(task.get_loop()) is None:  # the loop has nothing to do
        stack, state = _awaits(task) or stack, "waiting"
    own = [each for each in stack if not _is_standard(each.filename)] or stack
    return f"{state} in {own[-1].name} ({own[-1].filename}:{own[-1].lineno})"


def all_stacks() -> str:
    return "".join(_stacks()).rstrip()


def _stacks() -> Iterator[str]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        yield f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
    if task := main_task():
        tasks = asyncio.all_tasks(task.get_loop())
        for stack, count in Counter("".join(_awaits(each).format()) for each in tasks).items():
            yield f"Tasks ({count}):\n{stack}"


def _awaits(task: asyncio.Task[Any]) -> traceback.StackSummary:
    """`Task.get_stack` gives only the outermost frame of a suspended task."""
    frames = []
    coroutine: object = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = getattr(coroutine, "cr_await", None)
    return traceback.StackSummary.extract(frames)


def _is_standard(file: str) -> bool:
    return file.startswith((STANDARD_LIBRARY, "<frozen")) and "-packages" not in file


log = logging.getLogger(__name__)

ABORT_HANDLER_DEADLINE_S = 1.0
RUN_FAILED = 1

AbortHandler = Callable[[BaseException], None]


class Watchdog(threading.Thread):
    def __init__(
        self, guard: GuardClient, timeout_s: float, progress: Progress, last_words: AbortHandler
    ) -> None:
        super().__init__(name="watchdog", daemon=True)
        self._guard, self._progress, self._last_words = guard, progress, last_words
        self._silence = StallTimer(timeout_s)
        self._stacks = ""
        self._has_announced = False
        self.stall: RunError | None = None

    def run(self) -> None:
        heard, notices = beat_count(), b""
        while STAND_DOWN not in notices:
            self._guard.news.write(PULSE)
            notices = self._guard.notices.read(PULSE_S)
            for byte in sorted(notices.replace(STAND_DOWN, b""), reverse=True):
                self._act_on_signal(byte)
            self._silence.advance(is_broken=heard != (heard := beat_count()))
            self._act_on_silence()

    def stop(self) -> None:
        self._guard.notices.write(STAND_DOWN)
        self.join(2 * EXIT_DEADLINE_S)

    def on_signal(self, turn: signals.StopRequest, number: int) -> None:
        """The guard reports the same, but may be slow to start, or dead."""
        self._guard.notices.write(notice(turn, number))
        if turn == "second":
            time.sleep(EXIT_DEADLINE_S)  # keeps the main thread out of the way of the exit

    def on_stall_signal(self, number: int, frame: FrameType | None) -> None:
        signals.abort_with(self.stall or self._declare_stall(frame))

    def _act_on_signal(self, byte: int) -> None:
        if byte > SECOND:
            stop = signals.Interrupted(byte - SECOND)
            self._exit(stop, stop.exit_code)
        if not self._has_announced:
            self._has_announced = True
            line = f"stopping on {signal.Signals(byte).name}; a second signal exits at once"
            attempt(lambda: log.warning(line), WRITE_DEADLINE_S)

    def _act_on_silence(self) -> None:
        if self._silence.is_a_stall and not self.stall:
            self._declare_stall(main_thread_frame())
            signal.pthread_kill(threading.main_thread().ident or 0, STALL_SIGNAL)
        if self._stacks:
            report, self._stacks = self._stacks, ""
            attempt(lambda: log.info("stacks at the stall:\n%s", report), WRITE_DEADLINE_S)
        if self.stall and self._silence.is_past_grace:
            self._exit(self.stall, RUN_FAILED)

    def _declare_stall(self, frame: FrameType | None) -> RunError:
        progress = self._progress
        doing = f"{progress.stage} ({progress.activity})" if progress.activity else progress.stage
        self._stacks = all_stacks()
        self.stall = RunError(
            f"no progress in {doing} for {self._silence.timeout_s:g} s: the main thread is "
            f"{_describe_position(frame)}. If that is only slow, raise compute.stall_timeout_s"
        )
        return self.stall

    def _exit(self, reason: BaseException, code: int) -> NoReturn:
        try:
            attempt(lambda: self._last_words(reason), ABORT_HANDLER_DEADLINE_S)
            attempt(lambda: kill_marked(self._guard.marks, grace_s=0), WRITE_DEADLINE_S)
            attempt(lambda: write_last_line(f"error: {reason}"), WRITE_DEADLINE_S)
        finally:
            os._exit(code)


@contextmanager
def supervised(
    compute: ComputeConfig,
    progress: Progress,
    last_words: AbortHandler = lambda reason: None,
    scratch: Sequence[Path] = (),
) -> Iterator[None]:
    """A second signal exits at once, a stall raises `RunError`, restarts are limited, and no
    process that is started meanwhile lives on. For the main thread, inside `interruptible`.

    `last_words` gets the `Interrupted` or the `RunError` before an exit that skips unwinding. It
    runs in another thread and has a second. After such an exit or a kill, the `scratch` folders
    are removed.
    """
    with ExitStack() as stack:
        stack.enter_context(restarts_limited(compute.max_restarts))
        stack.enter_context(forks_detached())
        guard = stack.enter_context(guarded(compute.stall_timeout_s, scratch))
        watchdog = Watchdog(guard, compute.stall_timeout_s, progress, last_words)
        before = signal.signal(STALL_SIGNAL, watchdog.on_stall_signal)
        stack.callback(signal.signal, STALL_SIGNAL, before)
        faulthandler.register(DUMP_SIGNAL, STDERR)
        stack.callback(faulthandler.unregister, DUMP_SIGNAL)
        stack.enter_context(signal_listener(watchdog.on_signal))
        watchdog.start()
        stack.callback(watchdog.stop)
        try:
            yield
        except Exception as error:
            # Any other kind is only what the stuck code made of the stall.
            if not watchdog.stall or isinstance(error, RunError):
                raise
        if watchdog.stall:
            raise watchdog.stall
