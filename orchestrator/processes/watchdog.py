"""A thread that acts on a second signal or a stall, whatever the main thread is doing."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from orchestrator.errors import RunError
from orchestrator.heartbeat import PULSE_S, beats
from orchestrator.processes import signals, stacks
from orchestrator.processes.descendants import end_marked
from orchestrator.processes.guard import (
    EXIT_DEADLINE_S,
    PULSE,
    SECOND,
    STALL_SIGNAL,
    STAND_DOWN,
    WRITE_DEADLINE_S,
    notice,
)
from orchestrator.processes.guard_client import GuardClient
from orchestrator.processes.silence import Silence
from orchestrator.processes.streams import write_last_line
from orchestrator.processes.threads import attempt
from orchestrator.progress import Progress

log = logging.getLogger(__name__)

LAST_WORDS_DEADLINE_S = 1.0
RUN_FAILED = 1

LastWords = Callable[[BaseException], None]


class Watchdog(threading.Thread):
    def __init__(
        self, guard: GuardClient, timeout_s: float, progress: Progress, last_words: LastWords
    ) -> None:
        super().__init__(name="watchdog", daemon=True)
        self._guard, self._progress, self._last_words = guard, progress, last_words
        self._silence = Silence(timeout_s)
        self._stacks = ""
        self._has_announced = False
        self.stall: RunError | None = None

    def run(self) -> None:
        heard, notices = beats(), b""
        while STAND_DOWN not in notices:
            self._guard.news.write(PULSE)
            notices = self._guard.notices.read(PULSE_S)
            for byte in sorted(notices.replace(STAND_DOWN, b""), reverse=True):
                self._act_on_signal(byte)
            self._silence.advance(is_broken=heard != (heard := beats()))
            self._act_on_silence()

    def stop(self) -> None:
        self._guard.notices.write(STAND_DOWN)
        self.join(2 * EXIT_DEADLINE_S)

    def on_signal(self, turn: signals.Turn, number: int) -> None:
        """The guard reports the same, but may be slow to start, or dead."""
        self._guard.notices.write(notice(turn, number))
        if turn == "second":
            time.sleep(EXIT_DEADLINE_S)  # keeps the main thread out of the way of the exit

    def on_stall_signal(self, number: int, frame: FrameType | None) -> None:
        signals.fail(self.stall or self._declare_stall(frame))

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
            self._declare_stall(stacks.main_thread_frame())
            signal.pthread_kill(threading.main_thread().ident or 0, STALL_SIGNAL)
        if self._stacks:
            report, self._stacks = self._stacks, ""
            attempt(lambda: log.info("stacks at the stall:\n%s", report), WRITE_DEADLINE_S)
        if self.stall and self._silence.is_past_grace:
            self._exit(self.stall, RUN_FAILED)

    def _declare_stall(self, frame: FrameType | None) -> RunError:
        progress = self._progress
        doing = f"{progress.stage} ({progress.activity})" if progress.activity else progress.stage
        self._stacks = stacks.all_stacks()
        self.stall = RunError(
            f"no progress in {doing} for {self._silence.timeout_s:g} s: the main thread is "
            f"{stacks.whereabouts(frame)}. If that is only slow, raise compute.stall_timeout_s"
        )
        return self.stall

    def _exit(self, reason: BaseException, code: int) -> NoReturn:
        try:
            attempt(lambda: self._last_words(reason), LAST_WORDS_DEADLINE_S)
            attempt(lambda: end_marked(self._guard.marks, grace_s=0), WRITE_DEADLINE_S)
            attempt(lambda: write_last_line(f"error: {reason}"), WRITE_DEADLINE_S)
        finally:
            os._exit(code)
