"""Calls the graders that score many replies at once, so that a call which fails costs only the
replies that cause it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, cycle, islice, pairwise

from orchestrator.config.rollout import DEFAULT_CONCURRENCY
from orchestrator.errors import (
    GraderTimeoutError,
    NoScoreError,
    OutageError,
    RunError,
    describe_error,
    user_traceback,
)
from orchestrator.graders.base import BatchGrader, Grader, TaskAttempt
from orchestrator.graders.failures import RetryingGrader, grade_all
from orchestrator.heartbeat import beat
from orchestrator.records import Attempt, Grade, Task
from orchestrator.runtime.concurrency import map_concurrently


class RetryingBatchGrader(Grader):
    """Wraps a batch grader. If a call fails, each of its replies is tried on its own, as for any
    grader. Those that are not to blame are then scored together, since a score may depend on the
    rest of the batch."""

    def __init__(self, grader: BatchGrader) -> None:
        self.grader, self._retrying = grader, RetryingGrader(self)
        self._working_batch: Sequence[TaskAttempt] = ()
        self._failed_size = 1

    async def try_batch(self, batch: Sequence[TaskAttempt]) -> list[Grade] | None:
        if isinstance(grades := await self._try(batch), Exception):
            if self.grader.takes_groups and isinstance(grades, OutageError):
                return [_as_outage(grades)] * len(batch)  # it has done its own retrying
            self._failed_size = max(self._failed_size, len(batch))
            return None
        for (task, attempt), grade in zip(batch, grades, strict=True):
            self._retrying.note_grade(task, attempt, grade)
        self._working_batch = batch if len(batch) > 1 else self._working_batch
        return grades

    async def recover(self, batches: Sequence[Sequence[TaskAttempt]]) -> list[list[Grade]]:
        """Grades the batches that have failed. Only a `RunError` is raised."""
        every, width = list(chain(*batches)), DEFAULT_CONCURRENCY
        alone = iter(await grade_all(lambda each: self._retrying.grade(*each), every, width))
        tried = [(batch, list(islice(alone, len(batch)))) for batch in batches]
        width = 1 if self.grader.is_serial else width
        return await map_concurrently(lambda each: self._without_culprits(*each), tried, width)

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        """Shows whether one reply makes the grader fail. A grader that compares replies may fail on
        any single one, so the reply is also tried in a batch that has worked."""
        copies = self._failed_size if self.grader.needs_full_size else 1
        try:
            return (await self.grader.grade_batch([(task, attempt)] * copies))[0]
        except Exception as error:
            if isinstance(error, GraderTimeoutError | RunError) or not self._working_batch:
                raise
            if self.grader.takes_groups and not self.grader.needs_full_size:
                raise  # it takes a single reply
        if self.grader.takes_groups:  # a group has one task
            task = self._working_batch[0][0]
        return (await self.grader.grade_batch([(task, attempt), *self._working_batch[1:]]))[0]

    async def _without_culprits(
        self, batch: Sequence[TaskAttempt], alone: list[Grade]
    ) -> list[Grade]:
        others = [each for each, grade in zip(batch, alone, strict=True) if grade.status == "ok"]
        together = iter(await self._score_together(others, len(batch)) if others else ())
        return [next(together) if grade.status == "ok" else grade for grade in alone]

    async def _score_together(self, batch: list[TaskAttempt], size: int) -> list[Grade]:
        full, grader = list(islice(cycle(batch), size)), self.grader
        outcome = await self._try(full if grader.needs_full_size else batch)
        may_need_more = not grader.takes_groups and not isinstance(outcome, GraderTimeoutError)
        if isinstance(outcome, Exception) and may_need_more:
            outcome = await self._try(full)
        if not isinstance(outcome, Exception):
            return outcome[: len(batch)]
        # A `NoScoreError` is such as one score for any number of replies.
        if type(outcome) is NoScoreError or grader.takes_groups:
            return [_as_outage(outcome)] * len(batch)
        detail = f"scored alone, since its batch failed: {describe_error(outcome)}"
        singles = [await self._try([each]) for each in batch]
        return [
            _as_outage(each) if isinstance(each, Exception) else replace(each[0], detail=detail)
            for each in singles
        ]

    async def _try(self, batch: Sequence[TaskAttempt]) -> list[Grade] | Exception:
        beat()
        try:
            return await self.grader.grade_batch(batch)
        except RunError:
            raise
        except Exception as error:
            return error


@dataclass
class _Call:
    name: str
    start: int
    batch: Sequence[TaskAttempt]
    grades: list[Grade] | None = None


async def grade_in_batches(
    graders: dict[str, RetryingBatchGrader],
    groups: Sequence[Sequence[TaskAttempt]],
    weighted: Collection[str],
) -> dict[str, list[Grade]]:
    """Returns each grader's grades for the replies of all groups, in order.

    As in TRL, the plain functions are called on a batch one after the other before the next batch
    begins, since one may leave results for the next in a global variable."""
    replies = list(chain(*groups))
    calls = [
        _Call(name, start, replies[start:end])
        for name, each in graders.items()
        for start, end in pairwise(_batch_edges(groups, each.grader.batch_size))
    ]
    calls.sort(key=lambda call: call.start)

    async def run(queue: list[_Call]) -> None:
        for call in queue:
            call.grades = await graders[call.name].try_batch(call.batch)

    serial = [call for call in calls if graders[call.name].grader.is_serial]
    others = ([call] for call in calls if not graders[call.name].grader.is_serial)
    await map_concurrently(run, [serial, *others], DEFAULT_CONCURRENCY)
    # This comes last, because the batches that worked are the evidence that there is no outage.
    for name, grader in graders.items():
        if failed := [call for call in calls if call.name == name and call.grades is None]:
            recovered = await grader.recover([call.batch for call in failed])
            for call, own in zip(failed, recovered, strict=True):
                call.grades = own
    turns = defaultdict(list)
    for call in (call for call in serial if not graders[call.name].grader.takes_groups):
        turns[call.start, len(call.batch)].append(call)
    for turn in turns.values():
        await _repeat_without_culprits(graders, turn, weighted)
    grades: dict[str, list[Grade]] = defaultdict(list)
    for call in calls:
        grades[call.name] += call.grades or ()
    return grades


async def _repeat_without_culprits(
    graders: dict[str, RetryingBatchGrader], calls: list[_Call], weighted: Collection[str]
) -> None:
    """A function that failed has left the results of another batch for the next one to read. So all
    take the remaining replies in turn again. The failure of a grader that is only monitored must
    not change the batch of the others."""
    statuses = ([g.status for g in call.grades or ()] for call in calls if call.name in weighted)
    first = next((each for each in statuses if "failed" in each), [])
    kept = [position for position, status in enumerate(first) if status == "ok"]
    if len(calls) < 2 or not kept:
        return
    for call in calls:
        again = await graders[call.name].try_batch([call.batch[position] for position in kept])
        if again is None:  # what it has left is stale again
            return
        by_position = dict(zip(kept, again, strict=True))
        call.grades = [by_position.get(n, grade) for n, grade in enumerate(call.grades or ())]


def _batch_edges(groups: Sequence[Sequence[TaskAttempt]], size: int | None) -> Iterator[int]:
    """A batch has as many whole groups as fit, and at least one."""
    yield (start := 0)
    edges = [0, *accumulate(len(group) for group in groups if group)]
    for edge, following in pairwise(edges[1:]):
        if following - start > (size or 0):
            yield (start := edge)
    yield from edges[1:][-1:]


def _as_outage(error: Exception) -> Grade:
    return Grade.error(describe_error(error), user_traceback(error))
