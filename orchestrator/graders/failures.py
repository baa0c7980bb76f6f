"""Distinguishes a failure that a reply causes from an outage.

A reply must not escape a low score by breaking its grader, and an outage must not count as a
wrong answer. An exception's type does not say which has happened, so this module gathers evidence.

A reply must not escape a low score by breaking what grades it, and an outage must not pass for a
wrong answer. An exception's type does not say which has happened, so this module gathers evidence.
"""

import asyncio
import errno
import math
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Generic, TypeVar

from orchestrator.errors import (
    GraderError,
    GraderTimeoutError,
    NoScoreError,
    OutageError,
    RunError,
    describe_error,
    user_traceback,
)
from orchestrator.graders.base import Grader
from orchestrator.graders.thinking import after_thinking
from orchestrator.records import Attempt, Grade, Task
from orchestrator.runtime.concurrency import map_concurrently, timeout_paused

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


class FailureClassifier(Generic[Input]):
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


Item = TypeVar("Item")

RETRY_DELAYS_S = (0.02, 0.2)
MAX_PADDING = 256
PLACEHOLDER_REPLY = "0"
"""Tried once on a grader that has yet to parse a real reply. It is a number, and JSON."""


class RetryingGrader:
    def __init__(self, grader: Grader) -> None:
        self._grader = grader
        self._triage = FailureClassifier[tuple[Task, Attempt]]()
        self._has_tried_stand_in = False
        self._paddings = cycle(range(1, MAX_PADDING))

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        """Only a `RunError` is raised."""
        outcome = await self._try(task, attempt)
        if isinstance(outcome, Exception):
            with timeout_paused():
                outcome = await self._examine(task, attempt, outcome)
        # Many graders score a blank reply without doing their work, so it proves nothing.
        if outcome.status == "ok" and after_thinking(attempt.completion).strip():
            self._triage.note_success((task, attempt), outcome.reward or 0.0)
        return outcome

    async def _examine(self, task: Task, attempt: Attempt, error: Exception) -> Grade:
        outcomes: list[Grade | Exception] = [error]

        async def fails_again() -> bool:
            outcomes.append(await self._try(task, attempt))
            return isinstance(outcomes[-1], Exception)

        is_timeout = isinstance(error, GraderTimeoutError)
        for delay in () if is_timeout or _is_final(error) else RETRY_DELAYS_S:
            await asyncio.sleep(delay)
            if not await fails_again():
                self._triage.note_chance_failures(len(outcomes) - 1)
                break
        is_to_blame = False
        if isinstance(last := outcomes[-1], Exception) and not (_is_final(last) or is_outage(last)):
            if isinstance(last, ValueError):
                await self._ensure_control(task, attempt)
            works_on = self._works_afresh_on if came_from_network(last) else self._works_on
            is_to_blame = await self._triage.blames_input(
                fails_again, works_on, len(outcomes), is_timeout
            )
        if isinstance(last := outcomes[-1], Grade):
            return last
        return (Grade.failed if is_to_blame else Grade.error)(
            describe_error(last), user_traceback(last)
        )

    async def _ensure_control(self, task: Task, attempt: Attempt) -> None:
        if self._triage.controls or self._has_tried_stand_in:
            return
        self._has_tried_stand_in = True
        stand_in = _with_reply(attempt, PLACEHOLDER_REPLY)
        if isinstance(grade := await self._try(task, stand_in), Grade):
            self._triage.note_success((task, stand_in), grade.reward or 0.0)

    async def _works_on(self, control: tuple[Task, Attempt]) -> bool:
        return isinstance(await self._try(*control), Grade)

    async def _works_afresh_on(self, control: tuple[Task, Attempt]) -> bool:
        """With other spaces at its end each time, so that a cache can't answer for a service."""
        (task, attempt), spaces = control, " " * next(self._paddings)
        return await self._works_on((task, _with_reply(attempt, attempt.completion + spaces)))

    async def _try(self, task: Task, attempt: Attempt) -> Grade | Exception:
        try:
            grade = await self._grader.grade(task, attempt)
        except RunError:
            raise
        except Exception as error:
            return error
        if grade.reward is not None and not math.isfinite(grade.reward):
            return NoScoreError(f"the reward is {grade.reward}")
        return grade


async def grade_all(
    grade: Callable[[Item], Awaitable[Grade]], items: Sequence[Item], width: int
) -> list[Grade]:
    """A reply that fails before any other has been scored can't be told from an outage, so those
    without a reward are graded once more at the end. The failures are left to be settled."""
    grades = await map_concurrently(grade, items, width)
    unscored = [position for position, each in enumerate(grades) if each.reward is None]
    if len(unscored) < len(items):
        again = await map_concurrently(grade, [items[position] for position in unscored], width)
        for position, result in zip(unscored, again, strict=True):
            grades[position] = result
    return grades


def _with_reply(attempt: Attempt, reply: str) -> Attempt:
    messages = [*attempt.messages[:-1], {"role": "assistant", "content": reply}]
    return replace(attempt, completion=reply, messages=messages)


def _is_final(error: Exception) -> bool:
    """A grader that raises one of these has already done any retrying that could help."""
    return isinstance(error, GraderError | OutageError)
