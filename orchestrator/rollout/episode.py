"""Runs one episode, either turn by turn or under a harness that has a loop of its own."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from orchestrator.environments.base import ChatEndpointInfo, Environment, Harness, Session, ToolRun
from orchestrator.environments.tools import ToolUnavailableError
from orchestrator.errors import NoScoreError, RunError, describe_error, user_traceback
from orchestrator.graders.failures import is_outage
from orchestrator.inference.engine import SamplingParams
from orchestrator.plain_data import to_plain_data
from orchestrator.records import Grade, Message, Rollout, StopReason, Task, Turn
from orchestrator.redaction import redact, redact_data
from orchestrator.rollout.chat_model import (
    ChatModel,
    ChatRequest,
    ContextLimitError,
    OnText,
    Reply,
    ReplyError,
)
from orchestrator.rollout.lockstep import LockstepBarrier
from orchestrator.runtime.concurrency import PausableTimeout
from orchestrator.seeding import derive_seed

SaveState = Callable[[bytes, str, str | None], str]
"""Takes the state, what it is a state of, and the id of the state before. Gives its id."""
Result = TypeVar("Result")

TOOL_TIMEOUT_S = 60.0


@dataclass(frozen=True, slots=True)
class EpisodeLimits:
    sampling: SamplingParams
    max_turns: int
    max_total_tokens: int
    timeout_s: float
    max_observation_tokens: int | None = None
    save_state: SaveState | None = None
    tool_timeout_s: float | None = None


@dataclass(frozen=True, slots=True)
class EpisodeRequest:
    environment: Environment
    task: Task
    group_seed: int
    sample: int

    @property
    def seed(self) -> int:
        return derive_seed(self.group_seed, self.sample)


@dataclass(eq=False)
class SessionError(Exception):
    """Ends one episode. An engine's failure, by contrast, ends the run."""

    operation: str
    cause: str
    stop_reason: StopReason = "error"
    traceback: str = ""
    is_outage: bool = False
    """Whether that is already known. If not, the replies may be to blame."""
    tool: str | None = None

    def __str__(self) -> str:
        return f"{self.operation}: {self.cause}"


@dataclass
class EpisodeResult:
    """A rollout, with what it takes to replay it."""

    assignment: EpisodeRequest
    rules: EpisodeLimits
    rollout: Rollout
    replies: list[Reply]
    requests: int
    """How often a reply was asked for, whether or not there was room for one."""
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
    """What has been said and sampled so far, whoever drives the loop."""

    def __init__(
        self,
        assignment: EpisodeRequest,
        policy: ChatModel,
        rules: EpisodeLimits,
        waves: LockstepBarrier,
        position: int,
    ) -> None:
        self.assignment, self.rules, self.seed = assignment, rules, assignment.seed
        self.messages: list[Message] = []
        self.context_start = 0
        self.tools: list[dict[str, Any]] = []
        self.turns: list[Turn] = []
        self.tools_run: list[ToolRun] = []
        self._replies: list[Reply] = []
        self._requests = 0
        self.allowance = PausableTimeout(rules.timeout_s)
        self.done_sampling = waves.leave
        self._waves, self._position = waves, position
        self._conversation = policy.converse(
            rules.max_total_tokens, str(assignment.group_seed), has_turns=rules.max_turns > 1
        )

    @property
    def context(self) -> list[Message]:
        return self.messages[self.context_start :]

    def observed(self, message: Message) -> Message:
        return self._conversation.observed(redact_data(message), self.rules.max_observation_tokens)

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        sampling = replace(request.sampling, seed=derive_seed(self.seed, len(self.turns)))
        self._requests += 1
        async with self._waves.turn(self._position):
            return await self._conversation.reply(replace(request, sampling=sampling), on_text)

    def add(self, reply: Reply) -> Turn:
        reply.turn.context_start = self.context_start
        self.turns.append(reply.turn)
        self._replies.append(reply)
        self.messages.append(reply.message)
        return reply.turn

    async def wait_for(self, operation: str, call: Awaitable[Result]) -> Result:
        """Only the session's time is on the clock: sampling takes as long as the batch does."""
        try:
            async with self.allowance.running():
                return await call
        except RunError:
            raise
        except Exception as error:
            if self.allowance.has_run_out:
                cause = f"over rollout.timeout_s ({self.rules.timeout_s:g})"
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

    async def record(self, playing: Awaitable[tuple[StopReason, Grade]]) -> EpisodeResult:
        error = None
        try:
            stop_reason, grade = await playing
        except SessionError as raised:
            # A copy, since the exception holds on to the episode's frames, and so its KV cache.
            error = replace(raised)
            stop_reason, grade = error.stop_reason, Grade.error(str(error), error.traceback)
            if stop_reason in ("max_turns", "length") and self.turns:
                grade = failed_grade(error, self.turns)
        rollout = Rollout(
            task_id=self.assignment.task.id,
            environment=self.assignment.environment.name,
            sample=self.assignment.sample,
            seed=self.seed,
            messages=self.messages,
            segments=self._conversation.segments,
            turns=self.turns,
            grade=replace(grade, detail=redact(grade.detail)),
            stop_reason=stop_reason,
            weights_version=min((turn.weights_version for turn in self.turns), default=0),
            tools=self.tools,
            failed_operation=error.operation if error else None,
        )
        return EpisodeResult(
            self.assignment,
            self.rules,
            rollout,
            self._replies,
            self._requests,
            self.tools_run,
            error,
        )


async def run_session(episode: Episode, session: Session) -> tuple[StopReason, Grade]:
    rules = episode.rules
    session.tool_timeout_s = rules.tool_timeout_s or min(TOOL_TIMEOUT_S, rules.timeout_s / 2)
    try:
        stop_reason = await _take_turns(episode, session)
    finally:
        episode.done_sampling()
    if not episode.turns:
        return stop_reason, Grade.error("the prompt leaves no room for a reply")
    grade = await episode.wait_for("grade", _grade(episode, session))
    return stop_reason, _with_turn_rewards(grade, episode.turns)


async def _grade(episode: Episode, session: Session) -> Grade:
    grade = await session.grade(episode.messages)
    if grade.reward is not None and not math.isfinite(grade.reward):
        raise NoScoreError(f"the reward is {grade.reward}")
    return grade


async def _take_turns(episode: Episode, session: Session) -> StopReason:
    opening = await episode.wait_for("prepare", session.prepare())
    episode.messages += redact_data(opening.messages)
    episode.tools = redact_data(opening.tools)
    for _ in range(episode.rules.max_turns):
        request = ChatRequest(episode.context, episode.rules.sampling, episode.tools)
        try:
            turn = episode.add(await episode.reply(request))
        except ContextLimitError:
            return "length"
        except ReplyError as error:
            raise SessionError("model", str(error), is_outage=True) from error
        is_done = await episode.wait_for("advance", _advance(episode, session, turn))
        await _save_state(episode, session, turn)
        if is_done:
            return "length" if turn.finish_reason == "length" else "done"
    return "max_turns"


async def _advance(episode: Episode, session: Session, turn: Turn) -> bool:
    outcome = await session.advance(turn)
    episode.tools_run += outcome.tools_run
    if not math.isfinite(outcome.reward):
        raise ValueError(f"the reward is {outcome.reward}")
    turn.reward, turn.info = float(outcome.reward), redact_data(to_plain_data(outcome.info))
    if outcome.resets:
        episode.context_start = len(episode.messages)
    episode.messages += [episode.observed(to_plain_data(each)) for each in outcome.observations]
    return outcome.done


async def _save_state(episode: Episode, session: Session, turn: Turn) -> None:
    save, name = episode.rules.save_state, episode.assignment.environment.name
    if save and (state := await episode.wait_for("snapshot", session.snapshot())) is not None:
        before = episode.turns[-2].snapshot if len(episode.turns) > 1 else None
        turn.snapshot = save(state, f"{name}/{episode.assignment.task.id}", before)


ChatHandler = Callable[[ChatRequest, OnText | None], Awaitable[Reply]]
Recorder = Callable[[ChatHandler], AbstractAsyncContextManager[str]]
"""Gives a URL whose chat requests go to the function. At its end they are cancelled."""


class HarnessEpisode:
    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._one_at_a_time = asyncio.Lock()
        self._limit: StopReason | None = None
        self._failure: Exception | None = None

    async def play(
        self, harness: Harness, recorder: Recorder, model: str
    ) -> tuple[StopReason, Grade]:
        episode, sampling = self._episode, self._episode.rules.sampling
        settings = sampling.temperature, sampling.top_p, sampling.max_new_tokens
        try:
            async with recorder(self._answer) as url:
                access = ChatEndpointInfo(url, model, *settings, episode.rules.max_turns)
                grade = await episode.wait_for("run", harness.run(access))
        except SessionError as error:
            self._raise_if_failed()
            raise self._explained(error, url) from error
        finally:
            episode.done_sampling()
        self._raise_if_failed()
        if grade.reward is None or not math.isfinite(grade.reward):
            cause = grade.if_finite().detail
            raise self._explained(SessionError("run", cause, traceback=grade.traceback), url)
        if not episode.turns:  # as where it takes an outage for a wrong answer
            raise SessionError("run", "the harness gave a reward without a reply from the model")
        is_cut_off = episode.turns[-1].finish_reason == "length"
        return self._limit or ("length" if is_cut_off else "done"), grade

    async def _answer(self, request: ChatRequest, on_text: OnText | None) -> Reply:
        episode = self._episode
        async with self._one_at_a_time:
            if len(episode.turns) >= episode.rules.max_turns:
                self._limit = "max_turns"
                raise ContextLimitError(f"the episode has had its {episode.rules.max_turns} turns")
            request = self._held_to_rules(request)
            try:
                with episode.allowance.paused():
                    reply = await episode.reply(request, on_text)
            except ContextLimitError:
                self._limit = "length"
                raise
            except Exception as error:
                self._failure = error
                raise
            self._follow(request.messages)
            episode.tools = request.tools or episode.tools
            episode.add(reply)
            return reply

    def _held_to_rules(self, request: ChatRequest) -> ChatRequest:
        """The trainer reckons with the run's temperature, whatever the harness asks for."""
        own, asked = self._episode.rules.sampling, request.sampling
        sampling = replace(
            own,
            max_new_tokens=min(own.max_new_tokens, asked.max_new_tokens),
            stop=(*own.stop, *asked.stop),
            kept_stop=tuple(string for string in own.kept_stop if string not in asked.stop),
        )
        messages, has_replied = [], False
        for message in request.messages:
            has_replied |= (is_reply := message["role"] == "assistant")
            show = self._episode.observed if has_replied and not is_reply else redact_data
            messages.append(show(message))
        tools = redact_data(request.tools)
        return replace(request, messages=messages, sampling=sampling, tools=tools)

    def _follow(self, messages: list[Message]) -> None:
        episode, known = self._episode, self._episode.context
        if list(map(_message_key, messages[: len(known)])) == list(map(_message_key, known)):
            episode.messages += messages[len(known) :]
        else:
            episode.context_start = len(episode.messages)
            episode.messages += messages

    def _raise_if_failed(self) -> None:
        """Whatever the harness has made of a reply that it did not get, it is no reward."""
        if isinstance(self._failure, ReplyError):
            raise SessionError("model", str(self._failure), is_outage=True)
        if self._failure:
            raise self._failure

    def _explained(self, error: SessionError, url: str) -> SessionError:
        """Without the URL, which is a secret and would make every rollout's error another."""
        cause, traceback = (t.replace(url, "[chat URL]") for t in (error.cause, error.traceback))
        error = replace(error, cause=cause, traceback=traceback)
        if not self._limit or error.is_outage:
            return error
        key = "rollout.max_turns" if self._limit == "max_turns" else "rollout.max_total_tokens"
        cause = f"the harness gave no reward once it was stopped at {key} ({cause})"
        return replace(error, cause=cause, stop_reason=self._limit)


def _message_key(message: Message) -> object:
    calls = [call.get("function") for call in message.get("tool_calls") or ()]
    return message["role"], (message.get("content") or "").strip(), calls
