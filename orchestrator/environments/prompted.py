"""Runs the environments that send a row's prompt and call any tools. Only graders reward them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from orchestrator.config.environment import PromptedConfig
from orchestrator.data.prompts import (
    PromptBuilder,
    RowError,
    prompt_messages,
)
from orchestrator.data.tasks import TaskList
from orchestrator.environments.base import (
    Environment,
    InitialObservation,
    Session,
    StepResult,
)
from orchestrator.environments.tools import Toolbox
from orchestrator.plugins import load_function
from orchestrator.records import Message, Task, Turn
from orchestrator.runtime.user_calls import FunctionCaller


class PromptedEnvironment(Environment):
    has_hidden_state = False

    def __init__(
        self,
        config: PromptedConfig,
        train_tasks: Sequence[Task],
        eval_tasks: Sequence[Task],
    ) -> None:
        self.name, self.train_tasks, self.eval_tasks = config.label, train_tasks, eval_tasks
        self.prompt_builder = PromptBuilder(
            config.prompt, config.system, config.may_continue_replies
        )
        self.toolbox = Toolbox(map(load_function, config.tools))

    def initial_observation(self, task: Task) -> InitialObservation:
        return InitialObservation.continuing(
            self.prompt_builder.messages(task), self.toolbox.schemas
        )

    def check_task(self, task: Task) -> InitialObservation:
        return self.initial_observation(task)

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        return PromptedSession(self, task, FunctionCaller())


@dataclass
class PromptedSession(Session):
    environment: PromptedEnvironment
    task: Task
    caller: FunctionCaller

    async def prepare(self) -> InitialObservation:
        return self.environment.initial_observation(self.task)

    async def advance(self, turn: Turn) -> StepResult:
        toolbox = self.environment.toolbox
        return await toolbox.answer(turn.tool_calls, self.task, self.caller, self.tool_timeout_s)

    async def close(self) -> None:
        self.caller.close()


POSITION_ID = re.compile(r"(?:train|eval)-(\d{1,11})")
CONTENT_ID = re.compile(r"(?:train|eval)-[0-9a-f]{12}")


class SavedTaskIndex:
    """Finds the task that a saved rollout was sampled on.

    It looks on both sides of a split, so it needs no record of which side a row was on."""

    def __init__(self, environment: Environment, is_training: bool) -> None:
        tasks = environment.train_tasks if is_training else environment.eval_tasks
        self._environment = environment
        self._tasks = TaskList.whole(tasks.store) if isinstance(tasks, TaskList) else tasks
        self._positions = {task.id: position for position, task in enumerate(self._tasks)}

    def find(self, task_id: str, messages: list[Message]) -> Task | None:
        """The task, with the saved id. A row that has since been moved or corrected is found by
        its prompt, if no other row has the same one."""
        if task_id in self._positions:
            return self._tasks[self._positions[task_id]]
        match = POSITION_ID.fullmatch(task_id)
        at_position = [int(match[1])] if match and int(match[1]) < len(self._tasks) else []
        if not at_position and not CONTENT_ID.fullmatch(task_id):
            return None
        same_prompt = self._by_prompt.get(_prompt_hash(messages), [])
        if not (found := same_prompt if len(same_prompt) == 1 else at_position):
            return None
        task = self._tasks[found[0]]
        return Task(task_id, task.row, task.origin)

    @cached_property
    def _by_prompt(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        if isinstance(self._environment, PromptedEnvironment):
            for position, task in enumerate(self._tasks):
                try:
                    found[
                        _prompt_hash(self._environment.initial_observation(task).messages)
                    ].append(position)
                except RowError:  # no rollout was sampled on it
                    continue
        return found


def _prompt_hash(messages: list[Message]) -> int:
    return hash(repr([(each["role"], each["content"]) for each in prompt_messages(messages)]))
