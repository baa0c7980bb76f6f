"""The data types that all packages share. A `Rollout` is saved field for field, so the names of its
fields, and of theirs, are part of the run folder's format."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, compress, pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, Self

from orchestrator.errors import RunError
from orchestrator.thinking import ReplyParts, assistant_parts

Message = dict[str, Any]
"""Its `content` is text. If it has `images`, a list of `Image`, each `IMAGE_MARK` in that text
stands for the next of them."""
IMAGE_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
FinishReason = Literal["stop", "length"]
StopReason = Literal["done", "length", "max_turns", "timeout", "error"]

UNFINISHED_THINKING = "the reply's thinking never ends, so only penalties count"
OVERLONG_PENALTY = "overlong_penalty"
"""The name of that component of a grade."""
ROUNDING_ERROR = 1e-12


class Content(Protocol):
    """Bytes, or an object that fetches them, such as a piece of a temporary file."""

    def __bytes__(self) -> bytes: ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True, slots=True)
class Image:
    """An image file, which the hash of its bytes names."""

    sha256: str
    media_type: str
    width: int
    """This and the height are those of the picture when it is turned upright."""
    height: int
    source: Content | Path = field(compare=False, repr=False, metadata={"is_saved": False})
    """The file's content, or where that is. `images.files.file_content` reads either."""

    def __deepcopy__(self, memo: object) -> Self:
        """Rows and messages are copied for each call of the user's code. An image is constant."""
        return self


@dataclass(frozen=True, slots=True)
class Task:
    id: str
    row: dict[str, Any]
    origin: str = ""
    """Where the user can find this task, such as `train.jsonl:12`. Messages quote it."""


class Slice(NamedTuple):
    """The tasks of an evaluation set that share a value in a column."""

    column: str
    value: str
    tasks: Sequence[str]
    """Their ids."""


class SplitReply:
    """A record of a reply, which also gives its thinking and its answer apart."""

    __slots__ = ()

    def _parts(self) -> ReplyParts:
        raise NotImplementedError

    @property
    def thinking(self) -> str:
        return self._parts().thinking.strip()

    @property
    def answer(self) -> str:
        """The reply without its thinking and its calls. Empty if the thinking never ended."""
        return self._parts().answer.strip()

    @property
    def has_unfinished_thinking(self) -> bool:
        return self._parts().is_unfinished


@dataclass(frozen=True, slots=True)
class TrainerState:
    """How far training has come, under the names that `transformers.TrainerState` has."""

    global_step: int = 0
    """The number of steps that the stage has finished."""
    max_steps: int = 0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True

    @classmethod
    def for_evaluation(cls, steps: int) -> Self:
        """Every evaluation of a run gets the state at its end. A reward that changes with the step
        would otherwise show a gain where the model has not changed."""
        return cls(steps, steps)


@dataclass(frozen=True, slots=True)
class Attempt(SplitReply):
    """What a grader sees of an episode."""

    completion: str
    """The last reply, with its thinking in `<think>` tags unless its message has that apart. For an
    agent, it is what the agent printed."""
    messages: list[Message] = field(default_factory=list)
    token_count: int | None = None
    """The tokens sampled in the whole episode, or None if no model was involved."""
    group_seed: int = 0
    seed: int = 0
    """The rollout's own seed."""
    special_tokens: tuple[str, ...] = ()
    """Those that were sampled within the episode's replies."""
    token_ids: list[int] | None = None
    """The tokens after the prompt, if they are known. This field and the following ones are set
    only for a grader that takes batches."""
    trainer_state: TrainerState = TrainerState()
    prompt_length: int = 0
    """How many of the messages are the prompt."""
    is_conversational: bool = False
    """Whether the task gave its prompt as messages, and not as text."""
    turns: "Sequence[Turn]" = ()
    grade: "Grade | None" = None
    """What the environment and the graders of single replies have given."""

    @property
    def last_message(self) -> Message:
        """The assistant's last, which has the reply's calls. It is empty if there is none."""
        return next((each for each in reversed(self.messages) if each["role"] == "assistant"), {})

    def _parts(self) -> ReplyParts:
        return assistant_parts(self.last_message | {"content": self.completion})


@dataclass(frozen=True, slots=True)
class Grade:
    reward: float | None
    """None after an outage, which must not count as a wrong answer."""
    status: Literal["ok", "failed", "error"] = "ok"
    """`failed` is a failure that the reply caused, and `error` an outage."""
    detail: str = ""
    components: dict[str, float] = field(default_factory=dict)
    traceback: str = ""
    failed_components: list[str] = field(default_factory=list)
    """The graders that failed on the reply."""
    is_skipped: bool = False
    """Whether no grader applied to the reply. It is then not trained on. It stays in the means,
    with the reward of a failed reply, so a model gains nothing by making its graders abstain."""
    extras: dict[str, Any] = field(default_factory=dict)
    """What the graders said of the reply besides their scores, as JSON values."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The numbers that the graders logged for the reply's batch."""
    relative: float | None = None
    """The part of the reward that only compares the reply with its group, if anything did."""
    unreadable_components: list[str] = field(default_factory=list)
    """The graders of positive weight that found no answer, or not the form that they ask for."""
    is_unreadable: bool = field(default=False, compare=False, metadata={"is_saved": False})
    """How a single grader says so."""

    @property
    def absolute(self) -> float | None:
        """The reward without that part. Only this can be compared across groups."""
        if self.reward is None or not self.relative or self.status != "ok":
            return self.reward
        return rounded_sum([self.reward, -self.relative])

    @classmethod
    def error(cls, cause: str, traceback: str = "") -> Self:
        return cls(None, "error", cause, traceback=traceback)

    @classmethod
    def failed(cls, cause: str, traceback: str = "") -> Self:
        """Returns a failed grade. Its reward is 0 until `settle_failures` has seen the other
        scores."""
        return cls(0.0, "failed", cause, traceback=traceback)

    @classmethod
    def unreadable(cls, reason: str) -> Self:
        return cls(0.0, detail=reason, is_unreadable=True)

    def if_finite(self) -> "Grade":
        """Turns a reward that is NaN or infinite into an error."""
        if self.reward is None or math.isfinite(self.reward):
            return self
        return Grade.error(f"the reward is {self.reward}")

    def without_gain(self, penalties: float | None = None) -> "Grade":
        """The grade of a reply whose thinking never ended. The components keep their scores, but
        only the `penalties` among them count. By default, those are the negative ones."""
        if self.reward is None or self.detail.startswith(UNFINISHED_THINKING):
            return self
        if penalties is None:
            is_sum = math.isclose(sum(self.components.values()), self.reward)
            penalties = sum(min(each, 0.0) for each in self.components.values()) if is_sum else 0.0
        detail = "; ".join(filter(None, [UNFINISHED_THINKING, self.detail]))
        reward, relative = min(self.reward, penalties, 0.0), self.relative and min(self.relative, 0)
        return replace(self, reward=reward, detail=detail, relative=relative)

    def joined(self, other: "Grade") -> "Grade":
        """Adds the grade that other graders gave the same reply."""
        parts, reward = (self, other), (self.reward or 0.0) + (other.reward or 0.0)
        worst = max(parts, key=lambda each: ("ok", "error", "failed").index(each.status)).status
        shown = [each for each in parts if each.status != "ok"] or parts
        details = [each.detail for each in shown]
        if details[0].startswith(UNFINISHED_THINKING):
            details[1:] = [d.removeprefix(UNFINISHED_THINKING).lstrip("; ") for d in details[1:]]
        relative = [each.relative for each in parts if each.relative is not None]
        return Grade(
            {"ok": reward, "error": None, "failed": min(reward, 0.0)}[worst],
            worst,
            "; ".join(filter(None, details)),
            self.components | other.components,
            self.traceback or other.traceback,
            self.failed_components + other.failed_components,
            other.is_skipped and worst == "ok",
            self.extras | other.extras,
            self.metrics | other.metrics,
            sum(relative) if relative else None,
            self.unreadable_components + other.unreadable_components,
        ).if_finite()

    def plus(self, component: str, amount: float) -> "Grade":
        """Adds a bonus or a penalty. A reply that failed gets penalties, but no bonuses."""
        if self.reward is None:
            return self
        reward = self.reward + (min(amount, 0.0) if self.status == "failed" else amount)
        components = {**self.components, component: amount}
        return replace(self, reward=reward, components=components).if_finite()


def named_score(grader: str, key: str) -> str:
    """The name under which an entry of a grader's dict is saved. No grader's name has a slash."""
    return f"{grader}/{key}"


def grader_of(score: str) -> str:
    """The grader that gives the score of this name."""
    return score.partition("/")[0]


def settle_failures(grades: Sequence[Grade]) -> list[Grade]:
    """Gives each failed reply the lower of 0 and the lowest of these rewards. It does the same for
    each component that the reply has no score for. A skipped reply gets that reward too."""
    scored = [grade for grade in grades if grade.reward is not None]
    lowest = min([0.0, *(grade.reward or 0.0 for grade in scored)])
    floors: dict[str, float] = {}
    for grade in scored:
        for name, value in grade.components.items():
            floors[name] = min(floors.get(name, 0.0), value)

    def settled(grade: Grade) -> Grade:
        blamed = grade.failed_components
        if grade.status == "failed":
            own = {k: v for k, v in grade.components.items() if k not in blamed}
            return replace(grade, reward=lowest, components=floors | own)
        if blamed:  # by graders of weight 0, which leave the reward alone
            lost = {k: v for k, v in floors.items() if grader_of(k) in blamed}
            grade = replace(grade, components=grade.components | lost)
        return replace(grade, reward=lowest) if grade.is_skipped else grade

    return list(map(settled, grades))


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """The tokens of a sequence from an image's first placeholder to its last. A model that cuts an
    image into tiles has ordinary tokens between them."""

    image: Image
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class ModelInput:
    """A sequence as an engine or a trainer receives it, with its images' placeholders expanded."""

    token_ids: tuple[int, ...]
    images: tuple[ImageSpan, ...] = ()

    @classmethod
    def from_tokens(cls, token_ids: Iterable[int], images: Iterable[ImageSpan] = ()) -> Self:
        return cls(tuple(token_ids), tuple(images))

    def __len__(self) -> int:
        return len(self.token_ids)


@dataclass(slots=True)
class Segment:
    """One unbroken context. The last three lists have the same length, and `loss_mask` is 1 where
    the model sampled the token and 0 where the environment supplied it."""

    prompt_token_ids: list[int]
    response_token_ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    images: list[ImageSpan] = field(default_factory=list, metadata={"is_saved": "unless empty"})
    """In order, with their positions in `token_ids`."""

    @property
    def token_ids(self) -> list[int]:
        return self.prompt_token_ids + self.response_token_ids

    @property
    def prompt(self) -> ModelInput:
        images = (span for span in self.images if span.start < len(self.prompt_token_ids))
        return ModelInput.from_tokens(self.prompt_token_ids, images)

    @property
    def response(self) -> ModelInput:
        """Its images' positions count from its own start."""
        offset = len(self.prompt_token_ids)
        images = (
            ImageSpan(span.image, span.start - offset, span.stop - offset)
            for span in self.images
            if span.start >= offset
        )
        return ModelInput.from_tokens(self.response_token_ids, images)


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    fault: str = ""
    """Why the call could not be parsed, worded for the model. It is empty for a valid call."""

    def result(self, content: str) -> Message:
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": content}


@dataclass(slots=True)
class Turn(SplitReply):
    """One reply of the model."""

    text: str
    """The whole reply, with its tool calls. Thinking is in `<think>` tags, unless it came apart."""
    token_count: int
    finish_reason: FinishReason
    weights_version: int
    reward: float = 0.0
    tool_calls: list[ToolCall] = field(default_factory=list)
    context_start: int = 0
    """The index of the first message that the model saw. It is 0 until the conversation is
    reset."""
    info: dict[str, Any] = field(default_factory=dict)
    """Extra data from the environment, as JSON values."""
    snapshot: str | None = None
    """The id of the environment's state after this turn."""
    special_tokens: list[str] = field(default_factory=list)
    """The tokenizer's special tokens that were sampled before the reply's end."""
    token_texts: list[str] | None = None
    """What `tokens` gives. Only a session that `reads_tokens` has them recorded."""
    token_rewards: list[float] | None = None
    """The reward of each token, if the environment gave one. `reward` is their sum."""
    advantage: float | None = None
    """The mean over its tokens, in a step whose advantages differ within a rollout."""
    message: Message | None = field(default=None, compare=False, metadata={"is_saved": False})
    """The reply as a message. A saved rollout has it in its messages."""
    seat: str | None = field(default=None, compare=False, metadata={"is_saved": False})
    """The seat that made it. A saved rollout has that once."""

    @property
    def tokens(self) -> list[str]:
        """The text of each sampled token, including the one that ended the reply."""
        if self.token_texts is None:
            raise RunError(
                "the environment reads `turn.tokens`, but an endpoint does not give a reply's "
                "tokens; evaluate the model's weights instead"
            )
        return self.token_texts

    def _parts(self) -> ReplyParts:
        return assistant_parts(self.message or {"content": self.text})


@dataclass(slots=True)
class Rollout:
    """One episode on one task, or one seat of it, with its tokens and its grade."""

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
    """The mean over its tokens, or None if the rollout was not trained on."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    failed_operation: str | None = None
    completion: str | None = None
    """What an agent printed. Graders score it in place of the last reply."""
    stderr: str = ""
    """The end of what an agent wrote there."""
    own_grade: Grade | None = None
    """What the environment itself gave, if anything was added to that. It `is_skipped` if the
    environment gave no reward."""
    seat: str | None = None
    """Set if the episode had several. Its seats' rollouts have the same `sample`, and a seat that
    never moved has no turns."""
    seat_rewards: dict[str, float] = field(default_factory=dict)
    """The environment's own reward for each of the episode's seats, including the fixed ones."""
    gold: dict[str, str] = field(default_factory=dict)
    """In an evaluation, the task's gold answers by column, for the reports to show."""

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        """Reads a saved rollout, without its tokens, which no grader or environment sees."""
        plain = ("task_id", "environment", "sample", "seed", "messages", "stop_reason")
        turns = [
            Turn(**turn | {"tool_calls": [ToolCall(**call) for call in turn.get("tool_calls", ())]})
            for turn in saved["turns"]
        ]
        return cls(
            **{key: saved[key] for key in plain},
            segments=[],
            turns=turns,
            grade=Grade(**saved["grade"]),
            weights_version=saved["weights_version"],
            completion=saved.get("completion"),
            own_grade=Grade(**own) if (own := saved.get("own_grade")) else None,
            seat=saved.get("seat"),
            seat_rewards=saved.get("seat_rewards", {}),
            gold=saved.get("gold", {}),
        )

    @property
    def token_count(self) -> int:
        return sum(turn.token_count for turn in self.turns)

    @property
    def sampler_logprobs(self) -> list[float]:
        """The logprob that the inference engine reported for each trained token."""
        return [value for s in self.segments for value in compress(s.logprobs, s.loss_mask)]

    @property
    def turn_spans(self) -> list[range]:
        """The indices of each turn's tokens among the trained tokens of all segments."""
        ends = accumulate((turn.token_count for turn in self.turns), initial=0)
        return [range(start, end) for start, end in pairwise(ends)]

    @property
    def token_rewards(self) -> list[float]:
        """The reward of each trained token. They add up to the grade's.

        A turn's reward is on its last token, unless the environment gave one for each. The overlong
        penalty is on the turn that earned it, and the graders' reward on the last token of all. An
        episode that failed keeps nothing of what its turns earned, and has only its score."""
        assert self.grade.reward is not None
        rewards, spans = [0.0] * self.token_count, self.turn_spans
        if not rewards:
            return rewards
        if self.grade.status != "failed":
            for turn, span in zip(self.turns, spans, strict=True):
                if turn.token_rewards:
                    rewards[span.start : span.stop] = turn.token_rewards
                else:
                    rewards[max(span.stop - 1, 0)] += turn.reward
            rewards[max(spans, key=len)[-1]] += self.grade.components.get(OVERLONG_PENALTY, 0.0)
        rest = rounded_sum([self.grade.reward, *(-each for each in rewards)])
        rewards[-1] = rounded_sum([rewards[-1], rest])
        return rewards

    @property
    def truncated(self) -> bool:
        return self.stop_reason == "length" or any(
            turn.finish_reason == "length" for turn in self.turns
        )

    @property
    def forfeits_gains(self) -> bool:
        """Whether only the penalties among its scores count, since its thinking never ended."""
        return self.turns[-1].has_unfinished_thinking

    @property
    def has_no_answer(self) -> bool:
        """Whether no grader could have read it: it is empty, or all its calls are malformed."""
        if self.completion and self.completion.strip():
            return False
        if calls := [call for turn in self.turns for call in turn.tool_calls]:
            return all(call.fault for call in calls)
        return bool(self.turns) and not any(turn.answer for turn in self.turns)


def settle_rollouts(rollouts: Sequence[Rollout]) -> None:
    """Applies `settle_failures` to the rollouts of one step or evaluation, for each environment.
    One group would be too few: if all its replies fail, 0 may be the best reward possible."""
    for environment in {rollout.environment for rollout in rollouts}:
        own = [rollout for rollout in rollouts if rollout.environment == environment]
        for rollout, grade in zip(own, settle_failures([each.grade for each in own]), strict=True):
            rollout.grade = grade


@dataclass(frozen=True, slots=True)
class Group:
    """Rollouts of one task. Those of the same seat serve as each other's baseline."""

    rollouts: list[Rollout]
    weight: int = 1
    """How many groups it stands for in an unbiased mean. A task that a curriculum repeats has 0,
    and the environment's next task that is no repeat makes up for it."""

    @property
    def scored(self) -> list[Rollout]:
        return [rollout for rollout in self.rollouts if rollout.grade.reward is not None]

    @property
    def trainable(self) -> list[Rollout]:
        """A seat that never moved did nothing to earn its reward."""
        moved = (rollout for rollout in self.scored if rollout.turns or rollout.seat is None)
        return [rollout for rollout in moved if not rollout.grade.is_skipped]

    @property
    def rewards(self) -> list[float]:
        return [r.grade.reward for r in self.rollouts if r.grade.reward is not None]

    @property
    def has_signal(self) -> bool:
        return any(rewards_differ(Group(each.trainable).rewards) for each in self.by_seat())

    def by_seat(self) -> "list[Group]":
        """A group for each seat. Without seats, that is this one."""
        seats = dict.fromkeys(rollout.seat for rollout in self.rollouts)
        if len(seats) < 2:
            return [self]
        return [Group([r for r in self.rollouts if r.seat == seat], self.weight) for seat in seats]


def split_by_seat(groups: Iterable[Group]) -> list[Group]:
    return [own for group in groups for own in group.by_seat()]


def rewards_differ(rewards: list[float]) -> bool:
    """Whether the rewards differ by more than rounding error. 0.1 + 0.2 and 0.3 do not."""
    return bool(rewards) and max(rewards) - min(rewards) > ROUNDING_ERROR * max(map(abs, rewards))


def rounded_sum(terms: list[float]) -> float:
    """The sum, which is exactly 0 if the terms cancel but for rounding error."""
    total = math.fsum(terms)
    return total if abs(total) > ROUNDING_ERROR * max(map(abs, terms), default=0) else 0.0
