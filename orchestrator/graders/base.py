"""The interface that every grader implements."""

from orchestrator.records import Attempt, Grade, Task


class Grader:
    """Scores attempts. `grade` is called concurrently, from one event loop at a time."""

    def check(self, task: Task) -> None:
        """Raise `GraderError` if no attempt at this task could be graded."""

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        """`RunError` ends the run, and `GraderError` and `OutageError` mean no reward. After any
        other exception the rubric finds out whether the reply or an outage has caused it."""
        raise NotImplementedError

    async def rehearse(self, task: Task) -> None:
        """Raise `GraderError` if the task's own solution would not earn the reward."""

    async def start(self) -> None:
        """Raise `InputError` if what it needs, such as a server, is not there."""

    async def close(self) -> None:
        """Release what the grader holds."""
