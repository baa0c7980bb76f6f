"""An environment that asks a row's prompt, runs any tools, and grades the last reply."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.environments.prompts import Prompter
from orchestrator.environments.protocol import Environment, Opening, Outcome, Session, last_reply
from orchestrator.environments.tools import Toolbox
from orchestrator.grading.rubric import Rubric
from orchestrator.processes.calls import Caller
from orchestrator.records import Attempt, Grade, Message, Task, Turn


@dataclass
class PromptedEnvironment(Environment):
    name: str
    train_tasks: Sequence[Task]
    eval_tasks: Sequence[Task]
    prompter: Prompter
    rubric: Rubric
    toolbox: Toolbox
    has_hidden_state = False

    def opening(self, task: Task) -> Opening:
        return Opening(self.prompter.messages(task), self.toolbox.schemas)

    def check(self, task: Task) -> Opening:
        opening = self.opening(task)
        self.rubric.check(task)
        return opening

    async def rehearse(self, task: Task) -> None:
        await self.rubric.rehearse(task)

    async def start(self) -> None:
        await self.rubric.start()

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        return PromptedSession(self, task, group_seed, seed, Caller())

    async def close(self) -> None:
        await self.rubric.close()


@dataclass
class PromptedSession(Session):
    environment: PromptedEnvironment
    task: Task
    group_seed: int
    seed: int
    caller: Caller
    token_count: int = 0

    async def prepare(self) -> Opening:
        return self.environment.opening(self.task)

    async def advance(self, turn: Turn) -> Outcome:
        self.token_count += turn.token_count
        toolbox = self.environment.toolbox
        return await toolbox.answer(turn.tool_calls, self.task, self.caller, self.tool_timeout_s)

    async def grade(self, messages: list[Message]) -> Grade:
        attempt = Attempt(
            last_reply(messages), messages, self.token_count, self.group_seed, self.seed
        )
        return await self.environment.rubric.grade(self.task, attempt)

    async def close(self) -> None:
        self.caller.close()
