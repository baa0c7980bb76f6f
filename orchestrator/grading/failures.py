"""Tells a failure that a reply causes from an outage.

A reply must not escape a low score by breaking what grades it, and an outage must not pass for a
wrong answer. An exception's type does not say which has happened, so this module gathers evidence.
"""

import asyncio
import errno
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Generic, TypeVar

from orchestrator.errors import OutageError

Input = TypeVar("Input")

# How unlikely it must be that chance alone made an input fail so often. Less is asked of timeouts,
# since each try takes the whole time limit.
MAX_CHANCE, MAX_CHANCE_FOR_TIMEOUTS = 1e-6, 1e-3
MAX_TRIES = 24
CONTROL_TRIES = 3
REMEMBERED_CALLS = 100

OUTAGE_ERRNOS = frozenset(
    {errno.ECONNREFUSED, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENOSPC}
)
OUTAGE_STATUSES = (401, 402, 429, 502, 503, 504, 529)
NETWORK_LIBRARIES = frozenset(
    {"aiohttp", "httpx", "openai", "requests", "socket", "urllib", "urllib3"}
)


class Triage(Generic[Input]):
    """The evidence on one grader, tool or environment.

    An input is to blame if it fails again and again while the controls, which are inputs that have
    worked before, still work. The more often the function fails by chance, the more tries it takes.
    """

    def __init__(self) -> None:
        self._controls: dict[str, tuple[float, Input]] = {}
        self._chance_failures: deque[bool] = deque(maxlen=REMEMBERED_CALLS)
        self._lock = asyncio.Lock()
        self._checks_begun = self._last_check = 0
        self._was_up = False

    @property
    def controls(self) -> list[Input]:
        return list({id(given): given for _, given in self._controls.values()}.values())

    def note_success(self, given: Input, score: float) -> None:
        """The controls are the best, the worst and the latest input. One alone might take a short
        cut, such as an early return, around the part that is down."""
        self.note_chance_failures(0)
        entry = self._controls["latest"] = score, given
        if score > self._controls.setdefault("best", entry)[0]:
            self._controls["best"] = entry
        if score < self._controls.setdefault("worst", entry)[0]:
            self._controls["worst"] = entry

    def note_chance_failures(self, count: int) -> None:
        """An input has worked, after failing this many times."""
        self._chance_failures.extend([True] * count + [False])

    async def blames_input(
        self,
        fails_again: Callable[[], Awaitable[bool]],
        works_on: Callable[[Input], Awaitable[bool]],
        failures: int = 1,
        is_timeout: bool = False,
    ) -> bool:
        """For an input that has failed `failures` times so far."""
        if not await self._is_up(works_on, is_timeout):
            return False
        max_chance = MAX_CHANCE_FOR_TIMEOUTS if is_timeout else MAX_CHANCE
        for tries in range(failures + 1, MAX_TRIES + 1):
            if not await fails_again():
                self.note_chance_failures(tries - 1)
                return False
            if self._failure_rate**tries < max_chance:
                return await self._is_up(works_on, is_timeout)
        return False

    @property
    def _failure_rate(self) -> float:
        """By Laplace's rule of succession, so that it is never 0."""
        return (sum(self._chance_failures) + 1) / (len(self._chance_failures) + 2)

    async def _is_up(self, works_on: Callable[[Input], Awaitable[bool]], is_timeout: bool) -> bool:
        """Callers share a check of the controls, as long as it began after they asked."""
        asked = self._checks_begun
        async with self._lock:
            if self._last_check <= asked:
                self._checks_begun += 1
                self._was_up = await self._controls_work(works_on, is_timeout)
                self._last_check = self._checks_begun
            return self._was_up

    async def _controls_work(
        self, works_on: Callable[[Input], Awaitable[bool]], is_timeout: bool
    ) -> bool:
        for control in (controls := self.controls):
            for failures in range(1 if is_timeout else CONTROL_TRIES):
                if await works_on(control):
                    self.note_chance_failures(failures)
                    break
            else:
                return False
        return bool(controls)


def is_outage(error: BaseException) -> bool:
    """Whether the operating system or a server has itself said that something is unavailable."""
    return any(
        isinstance(each, OutageError | socket.gaierror)
        or (isinstance(each, OSError) and each.errno in OUTAGE_ERRNOS)
        or http_status(each) in OUTAGE_STATUSES
        for each in _with_causes(error)
    )


def is_network_error(error: BaseException) -> bool:
    return any(
        kind.__module__.partition(".")[0] in NETWORK_LIBRARIES for kind in type(error).__mro__
    )


def came_from_network(error: BaseException) -> bool:
    return any(map(is_network_error, _with_causes(error)))


def http_status(error: BaseException) -> object:
    own = getattr(error, "status", None)  # of urllib and aiohttp
    return getattr(getattr(error, "response", None), "status_code", own)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
