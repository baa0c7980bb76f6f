from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from orchestrator.records import Grade, Message, Task, Turn


@dataclass(frozen=True, slots=True)
class Opening:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Outcome:
    """What an environment makes of a turn."""

    observations: list[Message] = field(default_factory=list)
    reward: float = 0.0
    done: bool = True


class Session(Protocol):
    """One episode. It sees messages, never tokens."""

    async def prepare(self) -> Opening: ...

    async def advance(self, turn: Turn) -> Outcome: ...

    async def grade(self, messages: list[Message]) -> Grade: ...

    async def close(self) -> None: ...


class Environment(Protocol):
    name: str
    train_tasks: Sequence[Task]
    eval_tasks: Sequence[Task]

    def check(self, task: Task) -> Opening:
        """How the task opens. Raises `InputError` if it can't be played or graded."""

    async def rehearse(self, task: Task) -> None:
        """Raises `InputError` unless the task's gold earns the reward, and no answer doesn't."""

    async def start(self) -> None:
        """Raises `InputError` if a sandbox or a server that it needs is not there."""

    def open(self, task: Task, group_seed: int, seed: int) -> Session: ...

    async def close(self) -> None: ...
