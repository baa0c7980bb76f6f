import time

from orchestrator.heartbeat import PULSE_S

LONGEST_GRACE_S = 120.0


class Silence:
    """Time without a sign of life, in steps, so that being suspended adds next to nothing."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._seconds, self._read_at = 0.0, time.monotonic()

    def advance(self, is_broken: bool) -> None:
        """To be called at least once a pulse."""
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds = 0 if is_broken else self._seconds + min(self._read_at - before, 2 * PULSE_S)

    @property
    def is_a_stall(self) -> bool:
        return self._seconds >= self.timeout_s

    @property
    def is_past_grace(self) -> bool:
        """Whether the time for unwinding from the stall has gone by as well."""
        return self._seconds >= self.timeout_s + min(self.timeout_s, LONGEST_GRACE_S)
