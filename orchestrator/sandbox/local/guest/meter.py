"""Adds up what a command's processes use, since an rlimit binds each one alone."""

import os
import time

from orchestrator.sandbox.local.guest.settings import MAX_STRETCH, Settings

TICK_MS = 20
PAGE_BYTES, TICKS_PER_S = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_CLK_TCK")
# Places in /proc/PID/stat, after the name.
STATE, TIMES, THREADS, RESIDENT_PAGES = 0, slice(11, 15), 17, 21


class Meter:
    """Time is spent by computing or by sleeping, but not by waiting for a core, so that a
    reward doesn't depend on how busy the machine is."""

    def __init__(self, started: float, timeout_s: float, settings: Settings) -> None:
        self._timeout_s = timeout_s
        self._settings = settings
        self._started = self._read_at = started
        self._spent_s = self._computed_s = 0.0

    def exceeded(self) -> str:
        processes, now = _processes(), time.monotonic()
        computed_s = sum(int(ticks) for each in processes for ticks in each[TIMES]) / TICKS_PER_S
        is_asleep = all(each[STATE] != b"R" for each in processes)
        self._spent_s += max(computed_s - self._computed_s, is_asleep * (now - self._read_at))
        self._computed_s, self._read_at = computed_s, now
        if sum(int(each[THREADS]) for each in processes) >= self._settings.processes:
            return "processes"
        resident = PAGE_BYTES * sum(int(each[RESIDENT_PAGES]) for each in processes)
        if resident > self._settings.memory_bytes:
            return "memory"
        spent_s = max(self._spent_s, (now - self._started) / MAX_STRETCH)
        return "time" if spent_s >= self._timeout_s else ""


def _processes() -> list[list[bytes]]:
    found = (_status(pid) for pid in os.listdir("/proc") if pid.isdecimal() and pid != "1")
    return [fields for fields in found if fields]


def _status(pid: str) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read(2048).rpartition(b")")[2].split()
    except OSError:  # it has ended
        return []
