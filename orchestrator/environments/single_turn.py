"""An environment that asks once and grades the reply."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.environments.prompts import Prompter
from orchestrator.environments.protocol import Opening, Outcome, Session
from orchestrator.grading.rubric import Rubric
from orchestrator.records import Attempt, Grade, Message, Task, Turn


@dataclass
class SingleTurnEnvironment:
    name: str
    train_tasks: Sequence[Task]
    eval_tasks: Sequence[Task]
    prompter: Prompter
    rubric: Rubric

    def check(self, task: Task) -> Opening:
        opening = Opening(self.prompter.messages(task))
        self.rubric.check(task)
        return opening

    async def rehearse(self, task: Task) -> None:
        await self.rubric.rehearse(task)

    async def start(self) -> None:
        await self.rubric.start()

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        return SingleTurnSession(self, task, group_seed, seed)

    async def close(self) -> None:
        await self.rubric.close()


@dataclass
class SingleTurnSession:
    environment: SingleTurnEnvironment
    task: Task
    group_seed: int
    seed: int
    token_count: int = 0

    async def prepare(self) -> Opening:
        return Opening(self.environment.prompter.messages(self.task))

    async def advance(self, turn: Turn) -> Outcome:
        self.token_count = turn.token_count
        return Outcome(done=True)

    async def grade(self, messages: list[Message]) -> Grade:
        reply = messages[-1]["content"]
        attempt = Attempt(reply, messages, self.token_count, self.group_seed, self.seed)
        return await self.environment.rubric.grade(self.task, attempt)

    async def close(self) -> None:
        pass
