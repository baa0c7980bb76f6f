"""The state of one episode, and the loop that runs it turn by turn."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from orchestrator.environments.base import Environment, Session, ToolRun
from orchestrator.environments.tools import ToolUnavailableError
from orchestrator.errors import NoScoreError, RunError, describe_error, user_traceback
from orchestrator.graders.failures import is_outage
from orchestrator.inference.engine import ContextLimitError, ReplyError, SamplingParams
from orchestrator.plain_data import to_plain_data
from orchestrator.records import Grade, Message, Rollout, StopReason, Task, Turn, rounded_sum
from orchestrator.redaction import redact, redact_data
from orchestrator.rollout.chat_model import ChatModel, ChatRequest, OnText, Reply
from orchestrator.rollout.lockstep import LockstepBarrier
from orchestrator.runtime.concurrency import PausableTimeout
from orchestrator.seeding import derive_seed
from orchestrator.thinking import assistant_parts
from orchestrator.wording import counted

SaveState = Callable[[bytes, str, str | None], str]
"""Saves a session's state and returns its id. It is given the state, the name of the task, and the
id of the previous state."""
Result = TypeVar("Result")

TOOL_TIMEOUT_S = 60.0


@dataclass(frozen=True, slots=True)
class EpisodeLimits:
    """The sampling settings and limits that an episode runs under."""

    sampling: SamplingParams
    max_turns: int
    max_total_tokens: int
    timeout_s: float
    max_observation_tokens: int | None = None
    save_state: SaveState | None = None
    tool_timeout_s: float | None = None


@dataclass(frozen=True, slots=True)
class EpisodeRequest:
    """One rollout of a group. `sample` is its number within the group."""

    environment: Environment
    task: Task
    group_seed: int
    sample: int

    @property
    def seed(self) -> int:
        return derive_seed(self.group_seed, self.sample)


@dataclass(eq=False)
class SessionError(Exception):
    """An error that ends one episode. An engine's failure, by contrast, ends the run."""

    operation: str
    cause: str
    stop_reason: StopReason = "error"
    traceback: str = ""
    is_outage: bool = False
    """Whether it is known to be an outage. If not, the model's replies may have caused it."""
    tool: str | None = None

    def __str__(self) -> str:
        return f"{self.operation}: {self.cause}"


@dataclass
class EpisodeResult:
    """A rollout, together with what is needed to replay it."""

    request: EpisodeRequest
    limits: EpisodeLimits
    rollout: Rollout
    replies: list[Reply]
    request_count: int
    """How often a reply was requested, including requests that exceeded the context."""
    tools_run: list[ToolRun]
    error: SessionError | None

    @property
    def tools_that_worked(self) -> set[str]:
        return {run.tool for run in self.tools_run if not run.error}


def failed_grade(error: SessionError, turns: list[Turn]) -> Grade:
    return _with_turn_rewards(Grade.failed(str(error), error.traceback), turns)


def _with_turn_rewards(grade: Grade, turns: list[Turn]) -> Grade:
    earned = sum(turn.reward for turn in turns)
    return grade.plus("turns", earned) if earned else grade


class Episode:
    """The state of one conversation, whether a session or a harness drives it."""

    def __init__(
        self,
        request: EpisodeRequest,
        model: ChatModel,
        limits: EpisodeLimits,
        barrier: LockstepBarrier,
        position: int,
    ) -> None:
        self.request, self.limits, self.seed = request, limits, request.seed
        self.model = model
        self.messages: list[Message] = []
        self.context_start = 0
        self.tools: list[dict[str, Any]] = []
        self.turns: list[Turn] = []
        self.tools_run: list[ToolRun] = []
        self.completion: str | None = None
        self.stderr = ""
        self._replies: list[Reply] = []
        self._request_count = 0
        self.timeout = PausableTimeout(limits.timeout_s)
        self.done_sampling = barrier.leave
        self._barrier, self._position = barrier, position
        self._conversation = model.start_conversation(
            limits.max_total_tokens, str(request.group_seed), has_turns=limits.max_turns > 1
        )

    @property
    def context(self) -> list[Message]:
        return self.messages[self.context_start :]

    def prepare_observation(self, message: Message) -> Message:
        return self._conversation.prepare_observation(
            redact_data(message), self.limits.max_observation_tokens
        )

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        sampling = replace(request.sampling, seed=derive_seed(self.seed, len(self.turns)))
        self._request_count += 1
        try:
            async with self._barrier.turn(self._position):
                return await self._conversation.reply(replace(request, sampling=sampling), on_text)
        except asyncio.CancelledError:  # a replay answers at once, so its client would not give up
            self._request_count -= 1
            raise

    def add(self, reply: Reply) -> Turn:
        reply.turn.context_start, reply.turn.message = self.context_start, reply.message
        if reply.turn.has_unfinished_thinking:
            reply.turn.tool_calls = []
        self.turns.append(reply.turn)
        self._replies.append(reply)
        self.messages.append(reply.message)
        return reply.turn

    async def wait_for(self, operation: str, call: Awaitable[Result]) -> Result:
        """Awaits a call to the session, under the episode's timeout. Sampling does not count
        against the timeout, since it takes as long as the whole batch does."""
        try:
            async with self.timeout.running():
                return await call
        except RunError:
            raise
        except Exception as error:
            if self.timeout.has_expired:
                cause = f"over rollout.timeout_s ({self.limits.timeout_s:g})"
                raise SessionError(operation, cause, "timeout") from None
            raise self._session_error(operation, error) from error

    def _session_error(self, operation: str, error: Exception) -> SessionError:
        traceback = user_traceback(error)
        if not isinstance(error, ToolUnavailableError):
            cause, is_known = describe_error(error), is_outage(error)
            return SessionError(operation, cause, traceback=traceback, is_outage=is_known)
        # The model chooses a tool's arguments, so even a refused connection may be its doing.
        cause = describe_error(error.__cause__ or error)
        self.tools_run.append(ToolRun(error.tool, cause, traceback))
        cause = f"the tool `{error.tool}`: {cause}"
        return SessionError(operation, cause, traceback=traceback, tool=error.tool)

    async def record(self, running: Awaitable[tuple[StopReason, Grade]]) -> EpisodeResult:
        """Awaits the episode's end, and returns its rollout even if the session failed."""
        error = None
        try:
            stop_reason, grade = await running
        except SessionError as raised:
            # Keep a copy, since the exception refers to the episode's frames and so its KV cache.
            error = replace(raised)
            stop_reason, grade = error.stop_reason, Grade.error(str(error), error.traceback)
            if stop_reason in ("max_turns", "length") and self.turns:
                grade = failed_grade(error, self.turns)
        rollout = Rollout(
            task_id=self.request.task.id,
            environment=self.request.environment.name,
            sample=self.request.sample,
            seed=self.seed,
            messages=self.messages,
            segments=self._conversation.segments,
            turns=self.turns,
            grade=replace(grade, detail=redact(grade.detail)),
            stop_reason=stop_reason,
            weights_version=min((turn.weights_version for turn in self.turns), default=0),
            tools=self.tools,
            failed_operation=error.operation if error else None,
            completion=self.completion,
            stderr=self.stderr,
        )
        return EpisodeResult(
            self.request,
            self.limits,
            rollout,
            self._replies,
            self._request_count,
            self.tools_run,
            error,
        )


async def run_session(episode: Episode, session: Session) -> tuple[StopReason, Grade]:
    """Alternates the model's replies with the session's responses, and then grades the episode."""
    limits = episode.limits
    session.tool_timeout_s = limits.tool_timeout_s or min(TOOL_TIMEOUT_S, limits.timeout_s / 2)
    try:
        stop_reason = await _take_turns(episode, session)
    finally:
        episode.done_sampling()
    if not episode.turns:
        return stop_reason, Grade.error("the prompt leaves no room for a reply")
    grade = await episode.wait_for("grade", _grade(episode, session))
    earlier = (n for n, turn in enumerate(episode.turns[:-1], 1) if "withheld_reward" in turn.info)
    notes = [f"the thinking of turn {number} never ends, so it earns nothing" for number in earlier]
    grade = replace(grade, detail="; ".join(filter(None, [grade.detail, *notes])))
    return stop_reason, _with_turn_rewards(grade, episode.turns)


async def _grade(episode: Episode, session: Session) -> Grade:
    messages, is_unfinished = episode.messages, episode.turns[-1].has_unfinished_thinking
    if is_unfinished and session.grades_actions and any(t.tool_calls for t in episode.turns):
        messages, is_unfinished = list(map(_blank_if_unfinished, messages)), False
    grade = await session.grade(messages)
    if grade.reward is not None and not math.isfinite(grade.reward):
        raise NoScoreError(f"the reward is {grade.reward}")
    return grade.without_gain() if is_unfinished else grade


def _blank_if_unfinished(message: Message) -> Message:
    is_unfinished = message["role"] == "assistant" and assistant_parts(message).is_unfinished
    return {"role": "assistant", "content": ""} if is_unfinished else message


async def _take_turns(episode: Episode, session: Session) -> StopReason:
    opening = await episode.wait_for("prepare", session.prepare())
    episode.messages += redact_data(opening.messages)
    episode.tools = redact_data(opening.tools)
    for _ in range(episode.limits.max_turns):
        is_started = opening.continue_final_message and not episode.turns
        chat = ChatRequest(
            episode.context,
            episode.limits.sampling,
            episode.tools,
            continue_final_message=is_started,
            wants_token_texts=session.reads_tokens,
        )
        try:
            reply = await episode.reply(chat)
        except ContextLimitError:
            return "length"
        except ReplyError as error:
            raise SessionError("model", str(error), is_outage=True) from error
        if is_started:  # the reply includes its start
            episode.messages.pop()
        turn = episode.add(reply)
        is_done = await episode.wait_for("advance", _advance(episode, session, turn))
        await _save_state(episode, session, turn)
        if is_done:
            return "length" if turn.finish_reason == "length" else "done"
    return "max_turns"


async def _advance(episode: Episode, session: Session, turn: Turn) -> bool:
    outcome = await session.advance(turn)
    episode.tools_run += outcome.tools_run
    turn.info = redact_data(to_plain_data(outcome.info))
    _set_reward(turn, outcome.reward)
    if outcome.resets:
        episode.context_start = len(episode.messages)
    episode.messages += [
        episode.prepare_observation(to_plain_data(each)) for each in outcome.observations
    ]
    return outcome.done


def _set_reward(turn: Turn, reward: float | list[float]) -> None:
    is_by_token = isinstance(reward, list)
    parts = [float(each) for each in reward] if isinstance(reward, list) else [float(reward)]
    # This ends the run. As an episode's error, it would be blamed on the replies that bring it out.
    if is_by_token and len(parts) != turn.token_count:
        raise RunError(
            f"the environment returned {counted(len(parts), 'reward')} for a reply of "
            f"{counted(turn.token_count, 'token')}; return one number, or one for each of "
            "`turn.tokens`, which include the token that ends the reply"
        )
    if not math.isfinite(sum(parts)):
        raise ValueError(f"the reward is {sum(parts)}")
    if (gain := sum(max(each, 0.0) for each in parts)) and turn.has_unfinished_thinking:
        parts, turn.info = [min(each, 0.0) for each in parts], turn.info | {"withheld_reward": gain}
    turn.reward, turn.token_rewards = rounded_sum(parts), parts if is_by_token else None


async def _save_state(episode: Episode, session: Session, turn: Turn) -> None:
    save, name = episode.limits.save_state, episode.request.environment.name
    if save and (state := await episode.wait_for("snapshot", session.snapshot())) is not None:
        before = episode.turns[-2].snapshot if len(episode.turns) > 1 else None
        turn.snapshot = save(state, f"{name}/{episode.request.task.id}", before)
