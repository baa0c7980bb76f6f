"""The retry loop for requests and other calls that can fail for a moment, and its backoff.

tenacity would not make this shorter. Every pause must be reported to the stall watchdog, must
honour `Retry-After` within a budget, and may depend on an awaited health check, so each of its
`stop`, `wait`, `retry` and `sleep` hooks would have to be written here anyway.
"""

import asyncio
import inspect
import math
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from orchestrator.heartbeat import expected_wait

Result = TypeVar("Result")
Error = TypeVar("Error", bound=Exception)


async def retry(
    attempt: Callable[[], Awaitable[Result]],
    errors: type[Error],
    pause_after: Callable[[Error], float | Awaitable[float | None] | None],
) -> Result:
    """Calls `attempt` until it returns.

    When it raises one of `errors`, `pause_after` gives the seconds to wait before the next
    attempt, or None to give up and raise that error. `pause_after` may be async, and may raise an
    error of its own.
    """
    while True:
        try:
            return await attempt()
        except errors as error:
            answer = pause_after(error)
            seconds = await answer if inspect.isawaitable(answer) else answer
            if seconds is None:
                raise
        await pause(seconds)


async def pause(seconds: float) -> None:
    """Sleeps without counting as a stall."""
    if seconds > 0:
        with expected_wait(seconds):
            await asyncio.sleep(seconds)


class Backoff:
    """Exponential backoff with full jitter, for the retries of one call.

    Each pause is drawn between 0 and a ceiling, which starts at `first_delay_s` and doubles up to
    `max_delay_s`. All pauses together take at most `max_sleep_s`.
    """

    def __init__(
        self,
        times: float,
        first_delay_s: float,
        max_delay_s: float = math.inf,
        max_sleep_s: float = math.inf,
    ) -> None:
        self._retries_left, self._seconds_left = times, max_sleep_s
        self._ceiling_s, self._max_delay_s = first_delay_s, max_delay_s

    def next_pause(self, wait_s: float = 0.0) -> float | None:
        """The next pause, on top of the `wait_s` that a server has asked for. It is None if the
        retries are used up, or if that wait would exceed the budget."""
        if self._retries_left <= 0 or wait_s > self._seconds_left:
            return None
        seconds = min(wait_s + random.uniform(0, self._ceiling_s), self._seconds_left)
        self._retries_left -= 1
        self._seconds_left -= seconds
        self._ceiling_s = min(2 * self._ceiling_s, self._max_delay_s)
        return seconds
