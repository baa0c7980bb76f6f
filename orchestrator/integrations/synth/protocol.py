"""What `rlrun serve-env` adds to synth-ai's protocol, so that a run loses nothing by using it.

The additions fit in the protocol's free-form fields, which other clients pass on or ignore."""

from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt

from orchestrator.config.section import Name
from orchestrator.errors import InputError, did_you_mean
from orchestrator.records import Message, ToolCall, Turn

REPLY_TOOL = "rlrun_reply"
"""A call whose arguments are a `WholeReply`."""
END_TOOL = "rlrun_end"
"""A call that ends the episode where it is, and has it graded."""
TRAIN_SPLIT, HELD_OUT_SPLIT = "train", "test"

Call = dict[str, Any]


class _Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Description(_Fields):
    """One of the `environments` of `/info` and `/task_info`."""

    kind: str
    sizes: dict[str, NonNegativeInt]
    """The number of tasks in each split."""
    id_prefixes: dict[str, Name] = {}
    """For each split whose ids are only a prefix and the seed. Other ids may give a task away."""
    max_turns: PositiveInt
    max_episodes: PositiveInt


def find_environment(name: str | None, kinds: dict[str, str]) -> str | None:
    """The name of the only environment that is called so, or else is of that kind. Case matters
    only between two names. `kinds` has the kind of each environment."""
    wanted = (name or "").lower()
    for found in (
        [each for each in kinds if name in (each, None)],
        [each for each in kinds if each.lower() == wanted],
        [each for each, kind in kinds.items() if kind == wanted],
    ):
        if len(found) == 1:
            return found[0]
    return None


def described(
    url: str, name: str | None, environments: dict[str, Description] | None
) -> Description | None:
    """None if the service lists no environments. Raises `InputError` if it lists only others."""
    if not environments:
        return None
    if not (
        found := find_environment(name, {key: each.kind for key, each in environments.items()})
    ):
        hint = did_you_mean(name or "", environments)
        raise InputError(f"set `env_name` to one of the environments of {url}{hint:.200}")
    return environments[found]


class WholeReply(_Fields):
    """One turn of the model. Only `content` is needed."""

    content: str
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = []
    text: str | None = None
    """The reply with its calls written out. Default: `content`."""
    token_count: NonNegativeInt | None = None
    finish_reason: Literal["stop", "length"] = "stop"
    special_tokens: list[str] = []
    token_texts: list[str] | None = None

    @classmethod
    def of(cls, turn: Turn, message: Message) -> Self:
        return cls(
            content=message["content"],
            reasoning_content=message.get("reasoning_content"),
            tool_calls=turn.tool_calls,
            text=None if turn.text == message["content"] else turn.text,
            token_count=turn.token_count,
            finish_reason=turn.finish_reason,
            special_tokens=turn.special_tokens,
            token_texts=turn.token_texts,
        )

    @property
    def arguments(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)

    def numbered(self, turn: int) -> Self:
        """Gives the calls that lack an id one that a replay repeats."""
        calls = enumerate(self.tool_calls)
        named = [replace(call, id=call.id or f"call_{turn}_{n}") for n, call in calls]
        return self.model_copy(update={"tool_calls": named})


class Observation(_Fields):
    """The fields that every environment's observation has."""

    text: str
    """The text of the new messages, joined."""
    messages: list[Message]
    """The whole conversation that the model is to see. Images are in `image_url` parts."""
    new_messages: NonNegativeInt
    """How many of them follow the last reply."""
    resets: bool
    """Whether the new messages have replaced the earlier ones."""
    tools: list[dict[str, Any]]
    continue_final_message: bool


class ToolOutcome(_Fields):
    tool: str
    error: str
    timed_out: bool


class FinalGrade(_Fields):
    """The grade without the turns' rewards. It has no detail, which may quote the gold."""

    reward: float
    status: Literal["ok", "failed"]
    components: dict[str, float]
    failed_components: list[str]
    is_skipped: bool


class Failure(_Fields):
    """Why an episode has no reward. The cause is only logged, since it may quote hidden state."""

    kind: Literal["error", "outage", "no_score", "fatal"]
    """Only a replay can tell whether a reply caused an `error`. `fatal` would end a local run."""
    message: str
    tool: str | None = None


class StepInfo(_Fields):
    """The `info` of a state."""

    reads_tokens: bool = False
    grades_actions: bool = False
    turn_reward: float | list[float] = 0.0
    """What the environment gave the last turn, or each of its tokens."""
    turn_info: dict[str, Any] = {}
    tools_run: list[ToolOutcome] = []
    grade: FinalGrade | None = None
    failure: Failure | None = None
    """Set only for a step with `failure_in_info`. Any other gets an error status instead."""
