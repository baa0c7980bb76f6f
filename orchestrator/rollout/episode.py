"""The state of one episode, and the loop that runs it turn by turn."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from orchestrator.config.seats import FixedSeat
from orchestrator.environments.base import Environment, Session, StepResult, ToolRun
from orchestrator.environments.tools import ToolUnavailableError
from orchestrator.errors import NoScoreError, RunError, describe_error, user_traceback
from orchestrator.graders.failures import is_outage
from orchestrator.inference.engine import ContextLimitError, ReplyError, SamplingParams
from orchestrator.plain_data import to_plain_data
from orchestrator.records import Grade, Message, Rollout, StopReason, Task, Turn
from orchestrator.redaction import redact, redact_data
from orchestrator.rollout.ambiguous_rewards import reject_undeclared_seats
from orchestrator.rollout.chat_model import ChatModel, ChatRequest, OnText, Reply
from orchestrator.rollout.lockstep import LockstepBarrier
from orchestrator.rollout.seat import Seat, SeatName, with_turn_rewards
from orchestrator.runtime.concurrency import PausableTimeout
from orchestrator.seeding import derive_seed
from orchestrator.thinking import assistant_parts

SaveState = Callable[[bytes, str, str | None], str]
"""Saves a session's state and returns its id. It is given the state, the name of the task, and the
id of the previous state."""
Result = TypeVar("Result")

TOOL_TIMEOUT_S = 60.0
SEAT_FUNCTION = "seat"
"""The operation in which a function plays a fixed seat."""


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
    """One episode of a group. `sample` is its number within the group."""

    environment: Environment
    task: Task
    group_seed: int
    sample: int
    own_seat: str | None = None
    """In an evaluation against an opponent, the only seat that the policy plays."""

    @property
    def seed(self) -> int:
        return derive_seed(self.group_seed, self.sample)

    @property
    def seats(self) -> dict[SeatName, FixedSeat | None]:
        """The episode's seats, each with what plays it if the policy does not."""
        if not (seating := self.environment.seating):
            return {None: None}
        fixed = seating.fixed_in_episode(self.own_seat)
        return {seat: fixed.get(seat) for seat in seating.seats or ()}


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


class UnansweredCallError(SessionError):
    """A harness has ended with a call unanswered. It may have timed out, or had no need of it."""


@dataclass
class EpisodeResult:
    """An episode's rollouts, together with what is needed to replay it."""

    request: EpisodeRequest
    limits: EpisodeLimits
    rollouts: list[Rollout]
    """One for each seat that the policy played."""
    replies: dict[SeatName, list[Reply]]
    request_count: int
    """How often a reply was requested, including requests that exceeded the context."""
    tools_run: list[ToolRun]
    error: SessionError | None
    suspects: tuple[SeatName, ...] = ()
    """The policy's seats that the error is charged to, unless it is an outage."""

    @property
    def tools_that_worked(self) -> set[str]:
        return {run.tool for run in self.tools_run if not run.error}

    @property
    def is_scored(self) -> bool:
        return all(rollout.grade.reward is not None for rollout in self.rollouts)

    @property
    def reply_count(self) -> int:
        return sum(map(len, self.replies.values()))

    def break_off(self, error: SessionError, suspects: tuple[SeatName, ...] = ()) -> None:
        """Takes back the rewards of an episode that had ended well."""
        self.error, self.suspects = replace(error), suspects
        for rollout in self.rollouts:
            rollout.grade = Grade.error(redact(str(error)), error.traceback)
            rollout.stop_reason, rollout.failed_operation = error.stop_reason, error.operation

    def charge_error(self) -> None:
        """The suspects fail. The other seats never got an outcome, so they are not trained on."""
        assert self.error
        failed = Grade.failed(str(self.error), self.error.traceback)
        detail = f"the episode broke off through another seat's fault: {self.error}"
        for rollout in self.rollouts:
            if rollout.seat in self.suspects:
                grade = with_turn_rewards(failed, sum(turn.reward for turn in rollout.turns))
            else:
                grade = Grade(0.0, detail=detail, is_skipped=True)
            rollout.grade = replace(grade, detail=redact(grade.detail))


Ending = tuple[StopReason, Mapping[SeatName, Grade]]
"""Why an episode ended, and the grade of each of the policy's seats."""


class Episode:
    """The state of one episode, whether a session or a harness drives it."""

    def __init__(
        self,
        request: EpisodeRequest,
        models: Mapping[SeatName, ChatModel],
        limits: EpisodeLimits,
        barrier: LockstepBarrier,
        position: int,
    ) -> None:
        self.request, self.limits, self.seed = request, limits, request.seed
        self.seats = {
            name: self._open_seat(name, models[name], fixed is not None)
            for name, fixed in request.seats.items()
        }
        self.policy_seats = [seat for seat in self.seats.values() if not seat.is_fixed]
        self.movers: list[Seat] = []
        """The seat of each turn so far."""
        self.tools_run: list[ToolRun] = []
        self.completion: str | None = None
        self.stderr = ""
        self.unanswered_call: SessionError | None = None
        """The episode's error, unless a replay shows that the harness does not wait for it."""
        self._seat_rewards: dict[str, float] = {}
        self._request_count = 0
        self.timeout = PausableTimeout(limits.timeout_s)
        self.done_sampling = barrier.leave
        self._barrier, self._position = barrier, position

    def _open_seat(self, name: SeatName, model: ChatModel, is_fixed: bool) -> Seat:
        limits, affinity = self.limits, f"{self.request.group_seed}{name or ''}"
        conversation = model.start_conversation(
            limits.max_total_tokens, affinity, has_turns=limits.max_turns > 1
        )
        return Seat(name, model, conversation, is_fixed, limits.max_observation_tokens)

    async def reply(self, seat: Seat, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        names = () if seat.name is None else (seat.name,)
        sampling = replace(request.sampling, seed=derive_seed(self.seed, *names, len(seat.turns)))
        request = replace(request, sampling=sampling, seat=seat.name)
        self._request_count += 1
        try:
            async with self._barrier.turn(self._position):
                return await seat.conversation.reply(request, on_text)
        except asyncio.CancelledError:  # a replay answers at once, so its client would not give up
            self._request_count -= 1
            raise

    def add(self, seat: Seat, reply: Reply) -> Turn:
        self.movers.append(seat)
        return seat.add(reply)

    def note_outcome(self, grades: Mapping[SeatName, Grade]) -> None:
        """Takes the environment's own grade of every seat, which decides who has won."""
        for name, grade in grades.items():
            if name is not None and grade.reward is not None:
                self._seat_rewards[name] = grade.reward + self.seats[name].earned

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
        self.tools_run.append(ToolRun(error.tool, cause, traceback, is_crash=error.is_crash))
        cause = f"the tool `{error.tool}`: {cause}"
        return SessionError(operation, cause, traceback=traceback, tool=error.tool)

    async def record(self, running: Awaitable[Ending]) -> EpisodeResult:
        """Awaits the episode's end, and returns its rollouts even if the session failed."""
        error, suspects = None, list[Seat]()
        try:
            stop_reason, grades = await running
        except SessionError as raised:
            # Keep a copy, since the exception refers to the episode's frames and so its KV cache.
            error, suspects = replace(raised), self._suspects(raised)
            if self.movers and not suspects and error.operation in ("advance", "run"):
                error.cause += f" (after a reply of the fixed seat `{self.movers[-1].name}`)"
            stop_reason = error.stop_reason
            grades = dict.fromkeys(self.seats, Grade.error(str(error), error.traceback))
        result = EpisodeResult(
            self.request,
            self.limits,
            [self._rollout(s, grades[s.name], stop_reason, error) for s in self.policy_seats],
            {name: seat.replies for name, seat in self.seats.items()},
            self._request_count,
            self.tools_run,
            error,
            tuple(seat.name for seat in suspects),
        )
        if suspects and stop_reason in ("max_turns", "length"):
            result.charge_error()
        return result

    def _suspects(self, error: SessionError) -> list[Seat]:
        """An error is charged to the seat that moved last, and is an outage if that is a fixed one.
        A seat's function or a harness, though, may be reacting to the policy's last reply."""
        own = [seat for seat in self.movers if not seat.is_fixed]
        if error.operation == "grade" or error.stop_reason in ("max_turns", "length"):
            return list(dict.fromkeys(own))  # no one reply is the cause
        is_harness = error.operation == "run" and self.request.own_seat is None
        if is_harness or error.operation == SEAT_FUNCTION:
            return own[-1:]
        return [seat for seat in self.movers[-1:] if not seat.is_fixed]

    def _rollout(
        self, seat: Seat, grade: Grade, stop_reason: StopReason, error: SessionError | None
    ) -> Rollout:
        is_cut_off = any(turn.finish_reason == "length" for turn in seat.turns[-1:])
        return Rollout(
            task_id=self.request.task.id,
            environment=self.request.environment.name,
            sample=self.request.sample,
            seed=self.seed,
            messages=seat.messages,
            segments=seat.conversation.segments,
            turns=seat.turns,
            grade=replace(grade, detail=redact(grade.detail)),
            stop_reason="length" if is_cut_off and stop_reason == "done" else stop_reason,
            weights_version=min((turn.weights_version for turn in seat.turns), default=0),
            tools=seat.tools,
            failed_operation=error.operation if error else None,
            completion=self.completion,
            stderr=self.stderr,
            seat=seat.name,
            seat_rewards=self._seat_rewards,
        )


async def run_session(episode: Episode, session: Session) -> Ending:
    """Alternates the seats' replies with the session's responses, and then grades the episode."""
    limits = episode.limits
    session.tool_timeout_s = limits.tool_timeout_s or min(TOOL_TIMEOUT_S, limits.timeout_s / 2)
    session.sees_images = all(seat.sees_images for seat in episode.seats.values())
    try:
        stop_reason = await _take_turns(episode, session)
    finally:
        episode.done_sampling()
        episode.stderr = session.stderr
    if stop_reason == "length" and not any(seat.turns for seat in episode.policy_seats):
        no_room = Grade.error("the prompt leaves no room for a reply")
        return stop_reason, dict.fromkeys(episode.seats, no_room)
    grades = await episode.wait_for("grade", _grade(episode, session))
    return stop_reason, {s.name: _with_turns(grades[s.name], s) for s in episode.policy_seats}


def _with_turns(grade: Grade, seat: Seat) -> Grade:
    earlier = (n for n, turn in enumerate(seat.turns[:-1], 1) if "withheld_reward" in turn.info)
    notes = [f"the thinking of turn {number} never ends, so it earns nothing" for number in earlier]
    grade = replace(grade, detail="; ".join(filter(None, [grade.detail, *notes])))
    return with_turn_rewards(grade, seat.earned)


async def _grade(episode: Episode, session: Session) -> dict[SeatName, Grade]:
    messages = {name: seat.messages for name, seat in episode.seats.items()}
    unfinished = {name for name, seat in episode.seats.items() if seat.ends_in_thinking}
    for name, seat in episode.seats.items():
        if name in unfinished and session.grades_actions and any(t.tool_calls for t in seat.turns):
            messages[name] = list(map(_blank_if_unfinished, seat.messages))
            unfinished.remove(name)
    grades: dict[SeatName, Grade] = {}
    if None in messages:
        grades[None] = await session.grade(messages[None])
        if episode.request.environment.takes_seats:
            reject_undeclared_seats(grades[None], episode.seats[None], is_harness=False)
    else:
        named = {str(name): own for name, own in messages.items()}
        grades.update((await session.grade_seats(named)).items())
    for grade in grades.values():
        if grade.reward is not None and not math.isfinite(grade.reward):
            raise NoScoreError(f"the reward is {grade.reward}")
    grades |= {name: grades[name].without_gain() for name in unfinished}
    episode.note_outcome(grades)
    return grades


def _blank_if_unfinished(message: Message) -> Message:
    is_unfinished = message["role"] == "assistant" and assistant_parts(message).is_unfinished
    return {"role": "assistant", "content": ""} if is_unfinished else message


async def _take_turns(episode: Episode, session: Session) -> StopReason:
    opening = await episode.wait_for("prepare", session.prepare())
    for name, own in ((session.seat, opening), *opening.others.items()):
        episode.seats[name].begin(own.messages, own.tools)
    while len((seat := episode.seats[session.seat]).turns) < episode.limits.max_turns:
        if seat.name is not None and not (seat.context or seat.is_fixed):
            raise RunError(f"the seat `{seat.name}` is to move, but has been told nothing")
        is_started = opening.continue_final_message and not episode.movers
        chat = ChatRequest(
            seat.context,
            episode.limits.sampling,
            seat.tools,
            continue_final_message=is_started,
            wants_token_texts=session.reads_tokens,
        )
        try:
            reply = await episode.reply(seat, chat)
        except ContextLimitError:
            return "length"
        except ReplyError as error:
            raise SessionError("model", str(error), is_outage=True) from error
        if is_started:  # the reply includes its start
            seat.messages.pop()
        turn = episode.add(seat, reply)
        is_done = await episode.wait_for("advance", _advance(episode, session, turn))
        await _save_state(episode, session, turn)
        if is_done:
            return "done"
    return "max_turns"


async def _advance(episode: Episode, session: Session, turn: Turn) -> bool:
    session.sees_images = episode.seats[turn.seat].sees_images
    outcome = await session.advance(turn)
    episode.tools_run += outcome.tools_run
    turn.info = redact_data(to_plain_data(outcome.info))
    for name, step in ((turn.seat, outcome), *outcome.others.items()):
        _tell(episode.seats[name], step)
    return outcome.done


def _tell(seat: Seat, step: StepResult) -> None:
    seat.reward(step.reward)
    seat.observe(map(_as_plain_data, step.observations), step.resets)


def _as_plain_data(message: Message) -> Message:
    plain: Message = to_plain_data({k: v for k, v in message.items() if k != "images"})
    return plain | {"images": message["images"]} if message.get("images") else plain


async def _save_state(episode: Episode, session: Session, turn: Turn) -> None:
    save, name = episode.limits.save_state, episode.request.environment.name
    if save and (state := await episode.wait_for("snapshot", session.snapshot())) is not None:
        turns = episode.seats[turn.seat].turns
        before = turns[-2].snapshot if len(turns) > 1 else None
        turn.snapshot = save(state, f"{name}/{episode.request.task.id}", before)
