"""The interfaces of an environment and its episodes, and the order in which tasks are drawn.

The `verifiers` worker imports this module in another interpreter, so it may use no library."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any, Literal, Self

from orchestrator.records import Grade, Message, Task, Turn
from orchestrator.seeding import derive_seed

if TYPE_CHECKING:
    from orchestrator.config.seats import SeatsConfig
    from orchestrator.graders.environment import EnvironmentGraders
    from orchestrator.sandbox.spec import SandboxSpec


@dataclass(frozen=True, slots=True)
class InitialObservation:
    """The messages and tools that an episode starts with."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    """In OpenAI's format: `{"type": "function", "function": {...}}`."""
    continue_final_message: bool = False
    """Whether the last message is the start of the first reply."""
    others: "dict[str, InitialObservation]" = field(default_factory=dict)
    """With several seats, this is for the one that moves first, and these are for the others."""

    @classmethod
    def continuing(cls, messages: list[Message], tools: list[dict[str, Any]]) -> Self:
        """For a prompt in which a final message of the assistant starts the reply."""
        return cls(messages, tools, messages[-1]["role"] == "assistant")


@dataclass(frozen=True, slots=True)
class ToolRun:
    """One call of a tool."""

    tool: str
    error: str = ""
    """The error that the model was shown. Empty if the call returned a result."""
    traceback: str = ""
    timed_out: bool = False
    is_returned: bool = False
    """Whether the tool gave the error as its result, as an MCP server does, and did not raise."""
    is_crash: bool = False
    """Whether the tool's own process died or hung."""


@dataclass(frozen=True, slots=True)
class StepResult:
    """The environment's response to one turn."""

    observations: list[Message] = field(default_factory=list)
    reward: float | list[float] = 0.0
    """For the turn, or for each of its tokens."""
    done: bool = True
    resets: bool = False
    """Whether the observations replace the conversation so far, instead of extending it."""
    info: dict[str, Any] = field(default_factory=dict)
    """Saved with the turn, and not shown to the model."""
    tools_run: list[ToolRun] = field(default_factory=list)
    others: "dict[str, StepResult]" = field(default_factory=dict)
    """With several seats, this is for the one that moved. These have the observations, rewards and
    resets of the others."""


def last_reply(messages: list[Message]) -> str:
    """The text of the assistant's last message, without its tool calls."""
    reply: str = next(m["content"] for m in reversed(messages) if m["role"] == "assistant")
    return reply


class Session(ABC):
    """One episode, whose loop rlrun drives. It sees messages, never token ids.

    A `RunError` from it ends the run. Any other exception ends the episode, which is then
    replayed to find out whether the model's replies or an outage caused it."""

    tool_timeout_s: float | None = None
    """The time limit for one call of a tool. The episode loop sets it."""
    sees_images: bool | None = None
    """Whether the model can be shown images: that of every seat in `prepare`, and of the one that
    moved in `advance`. The episode loop sets it, so it may be None in preflight."""
    stderr = ""
    """Saved with the rollout. `advance` may set it, even if it raises."""
    reads_tokens = False
    """Whether `advance` may read `Turn.tokens`. They take time and space, so it has to ask."""
    grades_actions = False
    """Whether `grade` judges what the episode's actions left behind. That reward then stays if a
    later reply's thinking never ends, and `grade` is shown that reply as empty."""
    seat: str | None = None
    """With several seats, the one that moves next. `prepare` and `advance` set it."""
    gives_reward = True
    """False if its final grade is 0 only because it has no reward to give."""

    @abstractmethod
    async def prepare(self) -> InitialObservation: ...

    @abstractmethod
    async def advance(self, turn: Turn) -> StepResult:
        """Responds to a turn. A malformed call or an invalid move gets an observation, no error."""

    async def grade(self, messages: list[Message]) -> Grade:
        """The final reward, which is added to the turns' rewards, even if a limit was reached.

        A grade without a reward reports an outage, and the episode is then not replayed."""
        return Grade(0.0)

    async def grade_seats(self, messages: dict[str, list[Message]]) -> dict[str, Grade]:
        """Takes the place of `grade` in an episode with several seats."""
        return dict.fromkeys(messages, Grade(0.0))

    async def snapshot(self) -> bytes | None:
        """The state, if it can be saved. Equal states give equal bytes."""
        return None

    async def restore(self, snapshot: bytes) -> None:
        """Called after `prepare`, to continue from a snapshot of the same task."""
        raise NotImplementedError

    async def close(self) -> None:  # noqa: B027 (most hold nothing)
        """Always called, even if `prepare` failed or was cancelled."""


@dataclass(frozen=True, slots=True)
class ChatEndpointInfo:
    """How a harness calls the model. The endpoint enforces these sampling settings."""

    url: str
    """A base URL for this rollout alone. The chat APIs are under its `/v1`."""
    model: str
    temperature: float
    top_p: float
    max_new_tokens: int
    max_turns: int
    seat_urls: dict[str, str] = field(default_factory=dict)
    """A base URL for each seat, if there are several."""


class Harness(ABC):
    """One episode that drives its own loop, by calling a chat endpoint that records it."""

    completion: str | None = None
    """What graders are to score in place of the last reply. `run` may set it."""
    stderr = ""
    """Saved with the rollout. `run` may set it, even if it raises or is cancelled."""
    gives_reward = True
    """As for a session. `run` may set it."""

    @abstractmethod
    async def run(self, chat: ChatEndpointInfo) -> Grade | dict[str, Grade]:
        """Returns a grade for each seat, if there are several."""

    async def close(self) -> None:  # noqa: B027 (as above)
        """Always called, even if `run` was cancelled."""


class Environment(ABC):
    """A set of tasks, and a way to open an episode on each."""

    name: str
    train_tasks: Sequence[Task]
    eval_tasks: Sequence[Task]
    """Both lists may be empty until `start` has been called."""
    has_hidden_state = True
    """Whether two tasks with the same prompt may differ."""
    tasks_to_check: int | None = None
    """If all tasks are alike, how many of them preflight checks. None means all."""
    capacity: int | None = None
    """The most episodes that may be open at once."""
    graders: "EnvironmentGraders | None" = None
    """`build_environment` sets them, and the runner adds their scores to each episode's own."""
    has_group_rewards = False
    """Set once an episode has left part of its own reward to `grade_group`."""
    seating: "SeatsConfig | None" = None
    """Set if its episodes have several seats."""
    advice = "check the gold's column and the grader"
    """What to do if too many tasks fail `self_test`."""
    sees_images = False
    """For `self_test`, whether the model can be shown images. Preflight sets it."""
    takes_seats = False
    """Whether its kind has the key `seats`, which the user may have forgotten to set."""

    async def start(self) -> None:  # noqa: B027 (most need nothing)
        """Raises `InputError` if a sandbox or a server is unavailable. May be called twice."""

    def check_task(self, task: Task) -> InitialObservation | None:
        """Raises `InputError` if the task cannot be run. Runs no episode.

        Returns the initial observation, if it is known in advance or from `self_test`."""
        return None

    async def self_test(self, task: Task) -> None:  # noqa: B027
        """Tries the task before a run, and raises `InputError` if it does not work.

        If the task has a gold, that must earn the reward, and an empty answer must not."""

    async def sandbox_specs(self, task: Task) -> Sequence["SandboxSpec"]:
        """The sandboxes that the task needs, so that they can be built where there is a network."""
        return ()

    def demonstrate(self, task: Task, rng: random.Random) -> list[Message] | None:
        """For a kind with `has_solver`: the solver's episode on the task, or None if it lost."""
        raise NotImplementedError

    @abstractmethod
    def open(self, task: Task, group_seed: int, seed: int) -> Session | Harness:
        """Must do no work, and must not fail. The rollouts of a group share `group_seed`."""

    async def grade_group(self, seeds: Sequence[int]) -> list[Grade]:
        """The part of its own reward that compares the episodes with these seeds."""
        raise NotImplementedError

    def forget(self, seeds: Sequence[int]) -> None:  # noqa: B027
        """Frees what it has kept of these episodes for `grade_group`."""

    async def close(self) -> None:  # noqa: B027
        pass


def task_stream(
    environments: Sequence[Environment], weights: Sequence[float | Literal["size"]], seed: int
) -> Iterator[tuple[Environment, Task]]:
    """Yields training tasks without end."""
    orders = [task_order(environment, seed) for environment in environments]
    for index in environment_order(environments, weights):
        yield environments[index], environments[index].train_tasks[next(orders[index])]


def environment_order(
    environments: Sequence[Environment], weights: Sequence[float | Literal["size"]]
) -> Iterator[int]:
    """Yields the index of the environment that is furthest behind its weight."""
    shares = [
        len(environment.train_tasks) if weight == "size" else weight
        for environment, weight in zip(environments, weights, strict=True)
    ]
    drawn = [0] * len(environments)
    while True:
        index = min(range(len(drawn)), key=lambda i: (drawn[i] + 0.5) / shares[i])
        drawn[index] += 1
        yield index


def task_order(environment: Environment, seed: int) -> Iterator[int]:
    """Yields the indices of the training tasks, in a new order every epoch."""
    rows = len(environment.train_tasks)
    for epoch in count():
        rng = random.Random(derive_seed(seed, environment.name, epoch))
        yield from rng.sample(range(rows), rows)
