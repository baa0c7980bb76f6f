"""Distinguishes a failure that a reply causes from an outage.

A reply must not escape a low score by breaking its grader, and an outage must not count as a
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
from orchestrator.records import Attempt, Grade, Task
from orchestrator.runtime.concurrency import map_concurrently, timeout_paused
from orchestrator.thinking import assistant_parts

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
    {"aiohttp", "httpx", "httpx2", "openai", "requests", "socket", "urllib", "urllib3"}
)

Item = TypeVar("Item")

RETRY_DELAYS_S = (0.02, 0.2)
MAX_PADDING = 256
PLACEHOLDER_REPLY = "0"
"""A control for a grader that has not scored any reply yet. It is both a number and JSON."""


class FailureClassifier(Generic[Input]):
    """Decides whether the failures of one grader, tool or environment are caused by their input.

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
        """Keeps the best, the worst and the latest input as controls.

        A single control might avoid the part that is down, say by an early return.
        """
        self.note_chance_failures(0)
        entry = self._controls["latest"] = score, given
        if score > self._controls.setdefault("best", entry)[0]:
            self._controls["best"] = entry
        if score < self._controls.setdefault("worst", entry)[0]:
            self._controls["worst"] = entry

    def note_chance_failures(self, count: int) -> None:
        """Records that an input worked after it had failed `count` times."""
        self._chance_failures.extend([True] * count + [False])

    async def blames_input(
        self,
        fails_again: Callable[[], Awaitable[bool]],
        works_on: Callable[[Input], Awaitable[bool]],
        failures: int = 1,
        is_timeout: bool = False,
    ) -> bool:
        """Retries an input that has failed `failures` times. Returns whether it is the cause."""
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
        """The rate of random failures, by Laplace's rule so that it is never 0."""
        return (sum(self._chance_failures) + 1) / (len(self._chance_failures) + 2)

    async def _is_up(self, works_on: Callable[[Input], Awaitable[bool]], is_timeout: bool) -> bool:
        """Whether the controls work. Callers share any check that began after they asked."""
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


class RetryingGrader:
    """Wraps a grader, and turns each of its exceptions into a failed reply or an outage."""

    def __init__(self, grader: Grader) -> None:
        self._grader = grader
        self._classifier = FailureClassifier[tuple[Task, Attempt]]()
        self._has_tried_placeholder = False
        self._paddings = cycle(range(1, MAX_PADDING))

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        """Only a `RunError` is raised."""
        outcome = await self._try(task, attempt)
        if isinstance(outcome, Exception):
            with timeout_paused():
                outcome = await self._classify(task, attempt, outcome)
        self.note_grade(task, attempt, outcome)
        return outcome

    def note_grade(self, task: Task, attempt: Attempt, grade: Grade) -> None:
        # Many graders score a blank reply without doing their work, so it proves nothing.
        if grade.status == "ok" and not _is_blank(attempt):
            self._classifier.note_success((task, attempt), grade.reward or 0.0)

    async def _classify(self, task: Task, attempt: Attempt, error: Exception) -> Grade:
        outcomes: list[Grade | Exception] = [error]

        async def fails_again() -> bool:
            outcomes.append(await self._try(task, attempt))
            return isinstance(outcomes[-1], Exception)

        is_timeout = isinstance(error, GraderTimeoutError)
        for delay in () if is_timeout or _is_final(error) else RETRY_DELAYS_S:
            await asyncio.sleep(delay)
            if not await fails_again():
                self._classifier.note_chance_failures(len(outcomes) - 1)
                break
        is_to_blame = False
        if isinstance(last := outcomes[-1], Exception) and not (_is_final(last) or is_outage(last)):
            if isinstance(last, ValueError):
                await self._ensure_control(task, attempt)
            works_on = self._works_uncached_on if came_from_network(last) else self._works_on
            is_to_blame = await self._classifier.blames_input(
                fails_again, works_on, len(outcomes), is_timeout
            )
        if isinstance(last := outcomes[-1], Grade):
            return last
        return (Grade.failed if is_to_blame else Grade.error)(
            describe_error(last), user_traceback(last)
        )

    async def _ensure_control(self, task: Task, attempt: Attempt) -> None:
        if self._classifier.controls or self._has_tried_placeholder:
            return
        self._has_tried_placeholder = True
        placeholder = _with_reply(attempt, PLACEHOLDER_REPLY)
        if isinstance(grade := await self._try(task, placeholder), Grade):
            self._classifier.note_success((task, placeholder), grade.reward or 0.0)

    async def _works_on(self, control: tuple[Task, Attempt]) -> bool:
        return isinstance(await self._try(*control), Grade)

    async def _works_uncached_on(self, control: tuple[Task, Attempt]) -> bool:
        """Pads the reply differently each time, so that a cache cannot hide a service's outage."""
        task, attempt = control
        return await self._works_on((task, _padded(attempt, " " * next(self._paddings))))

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
    """Grades `width` items at a time, and then those without a reward once more.

    A reply that fails before any other has been scored looks like an outage, hence the second
    pass. The caller still has to give failed replies their final reward.
    """
    grades = await map_concurrently(grade, items, width)
    unscored = [position for position, each in enumerate(grades) if each.reward is None]
    if len(unscored) < len(items):
        again = await map_concurrently(grade, [items[position] for position in unscored], width)
        for position, result in zip(unscored, again, strict=True):
            grades[position] = result
    return grades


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


def _is_blank(attempt: Attempt) -> bool:
    """A reply may be only a call, and an agent need not print what the model said."""
    last = attempt.last_message
    return not (attempt.answer or last.get("tool_calls") or assistant_parts(last).answer.strip())


def _padded(attempt: Attempt, spaces: str) -> Attempt:
    last = attempt.last_message
    padded = last | {"content": (last.get("content") or "") + spaces}
    messages = [padded if each is last else each for each in attempt.messages]
    return replace(attempt, completion=attempt.completion + spaces, messages=messages)


def _with_reply(attempt: Attempt, reply: str) -> Attempt:
    messages = [*attempt.messages[:-1], {"role": "assistant", "content": reply}]
    return replace(attempt, completion=reply, messages=messages)


def _is_final(error: Exception) -> bool:
    """A grader that raises one of these has already done any retrying that could help."""
    return isinstance(error, GraderError | OutageError)
