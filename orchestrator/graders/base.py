"""The interface that every grader implements."""

from orchestrator.records import Attempt, Grade, Task


class Grader:
    """Scores attempts at tasks. A subclass must implement `grade`; the rest is optional."""

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        """Scores one attempt. It is called concurrently, from one event loop at a time.

        `RunError` ends the run. `GraderError` and `OutageError` give the attempt no reward. After
        any other exception, `RetryingGrader` works out whether the reply or an outage caused it.
        """
        raise NotImplementedError

    def check(self, task: Task) -> None:
        """Raises `GraderError` if no attempt at this task could be graded."""

    async def self_test(self, task: Task) -> None:
        """Raises `GraderError` if the task's own answer fails, or if an empty one passes."""

    async def start(self) -> None:
        """Raises `InputError` if something that the grader needs, such as a server, is missing."""

    async def close(self) -> None:
        """Releases what the grader holds."""
