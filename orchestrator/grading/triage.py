"""Turns what a grader raises into a failed reply or an outage."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import cycle
from typing import TypeVar

from orchestrator.errors import (
    GraderError,
    GraderTimeoutError,
    NoScoreError,
    OutageError,
    RunError,
    describe,
    users_traceback,
)
from orchestrator.grading.failures import Triage, came_from_network, is_outage
from orchestrator.grading.protocol import Grader
from orchestrator.grading.thinking import after_thinking
from orchestrator.processes.clock import off_the_clock
from orchestrator.processes.tasks import map_concurrently
from orchestrator.records import Attempt, Grade, Task

Item = TypeVar("Item")

RETRY_DELAYS_S = (0.02, 0.2)
MAX_PADDING = 256
STAND_IN_REPLY = "0"
"""Tried once on a grader that has yet to parse a real reply. It is a number, and JSON."""


class TriagedGrader:
    def __init__(self, grader: Grader) -> None:
        self._grader = grader
        self._triage = Triage[tuple[Task, Attempt]]()
        self._has_tried_stand_in = False
        self._paddings = cycle(range(1, MAX_PADDING))

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        """Only a `RunError` is raised."""
        outcome = await self._try(task, attempt)
        if isinstance(outcome, Exception):
            with off_the_clock():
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
        return (Grade.failed if is_to_blame else Grade.error)(describe(last), users_traceback(last))

    async def _ensure_control(self, task: Task, attempt: Attempt) -> None:
        if self._triage.controls or self._has_tried_stand_in:
            return
        self._has_tried_stand_in = True
        stand_in = _with_reply(attempt, STAND_IN_REPLY)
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
