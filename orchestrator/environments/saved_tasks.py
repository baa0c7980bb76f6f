"""Finds the task that a saved rollout was sampled on."""

import re
from collections import defaultdict
from functools import cached_property

from orchestrator.environments.demonstration_rows import opening_of
from orchestrator.environments.prompted import PromptedEnvironment
from orchestrator.environments.prompts import RowError
from orchestrator.environments.protocol import Environment
from orchestrator.environments.task_list import TaskList
from orchestrator.records import Message, Task

POSITION_ID = re.compile(r"(?:train|eval)-(\d{1,11})")
CONTENT_ID = re.compile(r"(?:train|eval)-[0-9a-f]{12}")


class SavedTasks:
    """Looks on both sides of a split, so it needs no record of which side a row was on."""

    def __init__(self, environment: Environment, is_training: bool) -> None:
        tasks = environment.train_tasks if is_training else environment.eval_tasks
        self._environment = environment
        self._tasks = TaskList.whole(tasks.store) if isinstance(tasks, TaskList) else tasks
        self._positions = {task.id: position for position, task in enumerate(self._tasks)}

    def find(self, task_id: str, messages: list[Message]) -> Task | None:
        """The task keeps the saved id. A row that has been moved or corrected since is found by
        its prompt, if no other row has that."""
        if task_id in self._positions:
            return self._tasks[self._positions[task_id]]
        match = POSITION_ID.fullmatch(task_id)
        at_position = [int(match[1])] if match and int(match[1]) < len(self._tasks) else []
        if not at_position and not CONTENT_ID.fullmatch(task_id):
            return None
        alike = self._by_prompt.get(_opening(messages), [])
        if not (found := alike if len(alike) == 1 else at_position):
            return None
        task = self._tasks[found[0]]
        return Task(task_id, task.row, task.origin)

    @cached_property
    def _by_prompt(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        if isinstance(self._environment, PromptedEnvironment):
            for position, task in enumerate(self._tasks):
                try:
                    found[_opening(self._environment.opening(task).messages)].append(position)
                except RowError:  # no rollout was sampled on it
                    continue
        return found


def _opening(messages: list[Message]) -> int:
    return hash(repr(opening_of(messages)))
