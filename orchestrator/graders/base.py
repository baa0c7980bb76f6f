"""The interface that every grader implements."""

from collections.abc import Iterable, Sequence

from orchestrator.records import Attempt, Grade, Task

TaskAttempt = tuple[Task, Attempt]


class Grader:
    """Scores attempts at tasks. A subclass must implement `grade`; the rest is optional."""

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        """Scores one attempt. It is called concurrently, from one event loop at a time.

        `RunError` ends the run. `GraderError` and `OutageError` give the attempt no reward. After
        any other exception, `RetryingGrader` works out whether the reply or an outage caused it.
        """
        raise NotImplementedError

    def read_columns(self, tasks: Iterable[Task]) -> None:
        """Is shown all the tasks before any is graded. Raises `GraderError` if none of them has a
        column that the grader needs."""

    def check(self, task: Task) -> None:
        """Raises `GraderError` if no attempt at this task could be graded."""

    async def self_test(self, task: Task) -> None:
        """Raises `GraderError` if the task's own answer fails, or if an empty one passes."""

    async def start(self) -> None:
        """Raises `InputError` if something that the grader needs, such as a server, is missing."""

    async def close(self) -> None:
        """Releases what the grader holds."""


class BatchGrader(Grader):
    """Scores whole groups in one call, once all of their episodes have ended."""

    batch_size: int | None = None
    """The most attempts in a batch of several groups. With None, each group is a batch."""
    is_serial = False
    """Whether it takes one batch at a time."""
    takes_groups = False
    """Whether each batch must be one group, so that no reply gets its score alone."""
    needs_full_size = False
    """Whether a batch from which replies are left out must be filled up with copies of the rest."""

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        return (await self.grade_batch([(task, attempt)]))[0]

    async def grade_batch(self, batch: Sequence[TaskAttempt]) -> list[Grade]:
        """Returns a grade for each attempt. After an exception, `RetryingBatchGrader` finds the
        replies that cause it, by calls with other batches."""
        raise NotImplementedError
