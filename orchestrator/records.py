"""The vocabulary that every package shares. A `Rollout` is saved field for field."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

Message = dict[str, Any]
FinishReason = Literal["stop", "length"]
StopReason = Literal["done", "length", "max_turns", "timeout", "error"]


@dataclass(frozen=True, slots=True)
class Task:
    id: str
    row: dict[str, Any]
    origin: str = ""
    """Where a message should send the user to find this task, such as `train.jsonl:12`."""


@dataclass(frozen=True, slots=True)
class Attempt:
    """What a grader sees of an episode."""

    completion: str
    """The last reply, with its thinking."""
    messages: list[Message] = field(default_factory=list)
    token_count: int | None = None
    """Tokens sampled in the whole episode; unknown where no model was involved."""
    group_seed: int = 0
    seed: int = 0
    """The rollout's own."""


@dataclass(frozen=True, slots=True)
class Grade:
    reward: float | None
    """None where grading failed: a broken grader is not a wrong answer."""
    status: Literal["ok", "error"] = "ok"
    detail: str = ""
    components: dict[str, float] = field(default_factory=dict)

    @classmethod
    def error(cls, cause: str) -> Self:
        return cls(None, "error", cause)

    def if_finite(self) -> "Grade":
        if self.reward is None or math.isfinite(self.reward):
            return self
        return Grade.error(f"the reward is {self.reward}")

    def plus(self, component: str, amount: float) -> "Grade":
        if self.reward is None:
            return self
        components = {**self.components, component: amount}
        return Grade(self.reward + amount, self.status, self.detail, components).if_finite()


@dataclass(slots=True)
class Segment:
    """One unbroken context. The last three lists are equally long."""

    prompt_token_ids: list[int]
    response_token_ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def token_ids(self) -> list[int]:
        return self.prompt_token_ids + self.response_token_ids


class Transcript(Protocol):
    """What a trainer reads of a rollout or a demonstration."""

    @property
    def segments(self) -> list[Segment]: ...


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    fault: str = ""
    """Why the call can't be read, in words for the model."""

    def result(self, content: str) -> Message:
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": content}


@dataclass(slots=True)
class Turn:
    """One reply of the model."""

    text: str
    """As it was sampled, with its thinking and its calls."""
    token_count: int
    finish_reason: FinishReason
    weights_version: int
    reward: float = 0.0
    tool_calls: list[ToolCall] = field(default_factory=list)
    context_start: int = 0
    """The first of the rollout's messages that it saw, which is 0 until a conversation is reset."""
    info: dict[str, Any] = field(default_factory=dict)
    """What the environment noted, as plain data."""
    snapshot: str | None = None
    """The id of the environment's state after it."""


@dataclass(slots=True)
class Rollout:
    task_id: str
    environment: str
    sample: int
    seed: int
    messages: list[Message]
    segments: list[Segment]
    turns: list[Turn]
    grade: Grade
    stop_reason: StopReason
    weights_version: int
    advantage: float | None = None
    """None where the rollout was not trained on."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    failed_operation: str | None = None

    @property
    def token_count(self) -> int:
        return sum(turn.token_count for turn in self.turns)

    @property
    def truncated(self) -> bool:
        return self.stop_reason == "length" or any(
            turn.finish_reason == "length" for turn in self.turns
        )


@dataclass(frozen=True, slots=True)
class Group:
    """Rollouts of one task, which are each other's baseline."""

    rollouts: list[Rollout]

    @property
    def scored(self) -> list[Rollout]:
        return [rollout for rollout in self.rollouts if rollout.grade.reward is not None]

    @property
    def rewards(self) -> list[float]:
        return [r.grade.reward for r in self.rollouts if r.grade.reward is not None]

    @property
    def has_signal(self) -> bool:
        return rewards_differ(self.rewards)


def rewards_differ(rewards: list[float]) -> bool:
    """Whether they differ by more than rounding, as 0.1 + 0.2 and 0.3 do not."""
    return bool(rewards) and max(rewards) - min(rewards) > 1e-12 * max(map(abs, rewards))
