"""The graders of an environment, whose scores are added to its own reward."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Protocol

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.graders import OWN_REWARD
from orchestrator.data.prompts import PromptBuilder
from orchestrator.errors import InputError
from orchestrator.graders.base import TaskAttempt
from orchestrator.graders.weighted import WeightedGraders
from orchestrator.records import Attempt, Grade, Task, grader_of, named_score, rounded_sum
from orchestrator.sandbox.pool import SandboxPool


class GradedTasks(Protocol):
    """What graders need of an `Environment`."""

    train_tasks: Sequence[Task]
    eval_tasks: Sequence[Task]


class EnvironmentGraders:
    """The graders of one environment. They see only a task's row and an episode that has ended, so
    they can also score a saved rollout."""

    def __init__(
        self, config: EnvironmentConfig, environment: GradedTasks, sandboxes: SandboxPool
    ) -> None:
        self._environment, self._graders = environment, WeightedGraders(config.graders, sandboxes)
        self._names = {each.name or each.kind for each in config.graders}
        self._prompts = PromptBuilder(*config.prompt_templates, config.may_continue_replies)
        self.refusing_images = {
            each.name or each.kind: each.why_no_images
            for each in config.graders
            if each.why_no_images
        }
        self.has_own_reward = config.has_own_reward
        self.grades_groups = self._graders.grades_groups
        self.has_relative = any(each.is_relative for each in config.graders)
        self._has_read_columns = False
        self._read_columns()

    async def start(self) -> None:
        """Call it after the environment's own `start`, which may load the tasks."""
        self._read_columns()
        await self._graders.start()

    def check_task(self, task: Task) -> None:
        """Raises `InputError` if no episode on the task could be graded."""
        self._graders.check(task)

    async def self_test(self, task: Task) -> None:
        """Raises `InputError` if the task's gold fails, or if an empty answer passes."""
        await self._graders.self_test(task)

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        """The sum of the graders that score one reply at a time."""
        return await self._graders.grade(task, attempt)

    async def grade_groups(
        self, groups: Sequence[Sequence[TaskAttempt]], with_relative: bool
    ) -> list[Grade]:
        """The sum of the other graders, for each attempt in order."""
        described = [[self._described(*each) for each in group] for group in groups]
        grades = await self._graders.grade_groups(described, with_relative)
        if not self.has_own_reward:
            return grades
        # If no grader applies, the environment's own reward still does.
        return [replace(g, is_skipped=False, detail="") if g.is_skipped else g for g in grades]

    def joined(self, own: Grade, graded: Grade) -> Grade:
        """Adds the graders' grade to the environment's own, so that each part has a name."""
        if not self.has_own_reward:
            return graded
        parts = self.named_apart(own).components
        if parts.keys() <= {"turns"} and own.status == "ok" and own.reward is not None:
            final = rounded_sum([own.reward, -parts.get("turns", 0.0)])
            parts = {OWN_REWARD: final} | parts if final else parts
        return replace(own, components=parts).joined(graded)

    def named_apart(self, own: Grade) -> Grade:
        """Renames the parts of the environment's own grade that have a grader's name."""
        parts = {
            named_score(OWN_REWARD, name) if grader_of(name) in self._names else name: value
            for name, value in own.components.items()
        }
        return replace(own, components=parts)

    async def close(self) -> None:
        await self._graders.close()

    def _read_columns(self) -> None:
        sides = self._environment.train_tasks, self._environment.eval_tasks
        if any(sides) and not self._has_read_columns:
            self._graders.read_columns(lambda: chain(*sides))
            self._has_read_columns = True

    def _described(self, task: Task, attempt: Attempt) -> TaskAttempt:
        try:
            has_messages = self._prompts.is_conversational(task)
        except InputError:  # the environment writes the prompt
            has_messages = False
        return task, replace(attempt, is_conversational=has_messages)
