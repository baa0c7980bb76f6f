"""The interfaces of an environment and its episodes, and the order in which tasks are drawn."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from orchestrator.records import Grade, Message, Task, Turn
from orchestrator.seeding import derive_seed


@dataclass(frozen=True, slots=True)
class InitialObservation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    """As OpenAI writes them: `{"type": "function", "function": {...}}`."""


@dataclass(frozen=True, slots=True)
class ToolRun:
    """A call that reached its tool's function."""

    tool: str
    error: str = ""
    """What it raised, as the model was told. Empty if it gave a result."""
    traceback: str = ""
    timed_out: bool = False


@dataclass(frozen=True, slots=True)
class StepResult:
    """What an environment makes of a turn."""

    observations: list[Message] = field(default_factory=list)
    reward: float = 0.0
    done: bool = True
    resets: bool = False
    """Whether the observations are a new conversation, in place of the one so far."""
    info: dict[str, Any] = field(default_factory=dict)
    """Saved with the turn, and not shown to the model."""
    tools_run: list[ToolRun] = field(default_factory=list)


def last_reply(messages: list[Message]) -> str:
    """Neither a call nor its result is an answer."""
    reply: str = next(m["content"] for m in reversed(messages) if m["role"] == "assistant")
    return reply


class Session(ABC):
    """One episode. It sees messages, never tokens.

    A `RunError` from it ends the run. Any other exception ends the episode, which is then
    replayed to find out whether the replies or an outage caused it."""

    tool_timeout_s: float | None = None
    """The time limit for one call of a Python tool. The episode loop sets it."""

    @abstractmethod
    async def prepare(self) -> InitialObservation: ...

    @abstractmethod
    async def advance(self, turn: Turn) -> StepResult:
        """A malformed call or an invalid move gets an observation, and raises nothing."""

    async def grade(self, messages: list[Message]) -> Grade:
        """Added to the turns' rewards. It is also asked where a limit ended the episode.

        A grade without a reward says that there is an outage, and is taken at its word."""
        return Grade(0.0)

    async def snapshot(self) -> bytes | None:
        """The state, if it can be saved. Equal states give equal bytes."""
        return None

    async def restore(self, snapshot: bytes) -> None:
        """After `prepare`: go on from a state of the same task."""
        raise NotImplementedError

    async def close(self) -> None:  # noqa: B027 (most hold nothing)
        """Always called, also where `prepare` failed or was cancelled."""


@dataclass(frozen=True, slots=True)
class ChatEndpointInfo:
    """What a harness is told of the model. The endpoint holds it to these settings."""

    url: str
    """Of this rollout alone, with `/v1/chat/completions` beneath it."""
    model: str
    temperature: float
    top_p: float
    max_new_tokens: int
    max_turns: int


class Harness(ABC):
    """One episode that drives its own loop, by calling a chat endpoint that records it."""

    @abstractmethod
    async def run(self, chat: ChatEndpointInfo) -> Grade: ...

    async def close(self) -> None:  # noqa: B027 (as above)
        """Always called, also where `run` was cancelled."""


class Environment(ABC):
    name: str
    train_tasks: Sequence[Task]
    eval_tasks: Sequence[Task]
    """Both may be empty until `start`."""
    has_hidden_state = True
    """Whether two tasks with the same prompt may differ."""
    tasks_to_check: int | None = None
    """Where tasks are all alike, how many stand for the rest before a run."""
    capacity: int | None = None
    """The most episodes that may be open at once."""

    async def start(self) -> None:  # noqa: B027 (most need nothing)
        """Raises `InputError` if a sandbox or a server that it needs is not there. It may be
        called again."""

    def check(self, task: Task) -> InitialObservation | None:
        """How the task opens, if that is known before it is played. Raises `InputError` if it
        can't be played or graded."""
        return None

    async def rehearse(self, task: Task) -> None:  # noqa: B027
        """Raises `InputError` unless the task's gold earns the reward, and no answer doesn't."""

    @abstractmethod
    def open(self, task: Task, group_seed: int, seed: int) -> Session | Harness:
        """Does no work, and can't fail. A group's rollouts share `group_seed`."""

    async def close(self) -> None:  # noqa: B027
        pass


def task_stream(
    environments: Sequence[Environment], weights: Sequence[float], seed: int, skip: int = 0
) -> Iterator[tuple[Environment, Task]]:
    """Endless. Each environment goes through its tasks in a new order every epoch, and the
    next task comes from the environment that is furthest behind its share."""
    epochs = [_epochs(environment, seed) for environment in environments]
    drawn = [0] * len(environments)
    while True:
        index = min(range(len(drawn)), key=lambda i: (drawn[i] + 0.5) / weights[i])
        drawn[index] += 1
        row = next(epochs[index])
        if sum(drawn) > skip:
            yield environments[index], environments[index].train_tasks[row]


def _epochs(environment: Environment, seed: int) -> Iterator[int]:
    rows = len(environment.train_tasks)
    for epoch in count():
        rng = random.Random(derive_seed(seed, environment.name, epoch))
        yield from rng.sample(range(rows), rows)
