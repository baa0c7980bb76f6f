"""A small process beside rlrun, for what rlrun can't do when it is dead or frozen.

When rlrun is gone, it ends rlrun's descendants and then itself. When native code holds the
interpreter's lock, so that no thread of rlrun can act on a second signal or a stall, it kills it.

Its input is a byte for each signal that rlrun gets, which Python writes without that lock, and
`PULSE` from the watchdog. Its output is `notice`s for the watchdog.
"""

import math
import os
import select
import shutil
import signal
import time
from contextlib import suppress

from orchestrator.heartbeat import PULSE_S, StallTimer
from orchestrator.runtime import reaper
from orchestrator.runtime.output import show_cursor, write_last_line
from orchestrator.runtime.reaper import kill_marked
from orchestrator.runtime.signals import SignalCounter, StopRequest
from orchestrator.runtime.threads import attempt

PULSE, STAND_DOWN = b"\xfe", b"\xff"
SECOND = 128
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Two that neither users' code nor a scheduler has much use for.
STALL_SIGNAL, DUMP_SIGNAL = signal.SIGVTALRM, signal.SIGIO
EXIT_DEADLINE_S = 3.0
WRITE_DEADLINE_S = 0.5


def notice(turn: StopRequest, number: int) -> bytes:
    return bytes([number + SECOND * (turn == "second")])


class Guard:
    def __init__(self, parent: int, stall_timeout_s: float) -> None:
        self._parent = parent
        self._silence = StallTimer(stall_timeout_s)
        self._tally = SignalCounter()
        self._kill_at = math.inf
        self.is_on_duty = True

    def outlast_parent(self) -> None:
        # The end of the input is not enough: a fork of the parent may hold the pipe open.
        while os.getppid() == self._parent:
            news = b""
            if select.select([0], [], [], PULSE_S)[0] and not (news := os.read(0, 4096)):
                return
            self.is_on_duty &= STAND_DOWN not in news
            if self.is_on_duty:
                self._count_signals(news)
                self._check_pulse(PULSE in news)

    def _count_signals(self, news: bytes) -> None:
        for number in news:
            if number in STOP_SIGNALS and (turn := self._tally.count(number)):
                with suppress(OSError):
                    os.write(1, notice(turn, number))
                if turn == "second":
                    self._kill_at = min(self._kill_at, time.monotonic() + EXIT_DEADLINE_S)
        if time.monotonic() > self._kill_at:
            self._kill("killed at the second signal")

    def _check_pulse(self, has_pulse: bool) -> None:
        parent, was_a_stall = reaper.look_up(self._parent), self._silence.is_a_stall
        self._silence.advance(has_pulse or parent is None or parent.is_stopped)
        if self._silence.is_past_grace:
            self._signal(DUMP_SIGNAL)
            time.sleep(PULSE_S)
            self._kill(f"no progress for compute.stall_timeout_s ({self._silence.timeout_s:g})")
        elif self._silence.is_a_stall and not was_a_stall:
            self._signal(STALL_SIGNAL)  # some native code, such as `re`, does run handlers

    def _kill(self, why: str) -> None:
        line = f"error: {why}; native code had frozen the interpreter"
        attempt(lambda: write_last_line(line), WRITE_DEADLINE_S)
        self._signal(signal.SIGKILL)
        self.is_on_duty = False

    def _signal(self, number: int) -> None:
        if os.getppid() == self._parent:
            with suppress(ProcessLookupError):
                os.kill(self._parent, number)


def main(parent: int, marks: range, stall_timeout_s: float, scratch: list[str]) -> None:
    guard = Guard(parent, stall_timeout_s)
    guard.outlast_parent()
    kill_marked(marks)
    if guard.is_on_duty:  # so rlrun did not unwind
        attempt(show_cursor, WRITE_DEADLINE_S)
        for folder in scratch:
            shutil.rmtree(folder, ignore_errors=True)
