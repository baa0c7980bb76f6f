"""The episode loop. A single turn is its shortest case."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from orchestrator.environments.protocol import Environment, Session
from orchestrator.errors import RunError, describe
from orchestrator.inference.protocol import SamplingParams
from orchestrator.plain_data import plain
from orchestrator.processes.clock import Allowance
from orchestrator.records import Grade, Message, Rollout, StopReason, Task, Turn
from orchestrator.rollout.policy import ChatRequest, NoRoomError, OnText, Policy, Reply, ReplyError
from orchestrator.rollout.waves import Waves
from orchestrator.seeding import derive_seed

SaveState = Callable[[bytes, str, str | None], str]
"""Takes the state, what it is a state of, and the id of the state before. Gives its id."""
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Rules:
    sampling: SamplingParams
    max_turns: int
    max_total_tokens: int
    timeout_s: float
    max_observation_tokens: int | None = None
    save_state: SaveState | None = None


@dataclass(frozen=True, slots=True)
class Assignment:
    environment: Environment
    task: Task
    group_seed: int
    sample: int

    @property
    def seed(self) -> int:
        return derive_seed(self.group_seed, self.sample)


class SessionError(Exception):
    """Costs one rollout its reward. An engine's failure, by contrast, ends the run."""

    def __init__(self, operation: str, cause: str, stop_reason: StopReason = "error") -> None:
        super().__init__(f"{operation}: {cause}")
        self.operation, self.stop_reason = operation, stop_reason


class Episode:
    """What has been said and sampled so far, whoever drives the loop."""

    def __init__(
        self, assignment: Assignment, policy: Policy, rules: Rules, waves: Waves, position: int
    ) -> None:
        self.assignment, self.rules, self.seed = assignment, rules, assignment.seed
        self.messages: list[Message] = []
        self.context_start = 0
        self.tools: list[dict[str, Any]] = []
        self.turns: list[Turn] = []
        self.allowance = Allowance(rules.timeout_s)
        self.done_sampling = waves.leave
        self._waves, self._position = waves, position
        self._conversation = policy.converse(
            rules.max_total_tokens, str(assignment.group_seed), has_turns=rules.max_turns > 1
        )

    @property
    def context(self) -> list[Message]:
        return self.messages[self.context_start :]

    def observed(self, message: Message) -> Message:
        return self._conversation.observed(message, self.rules.max_observation_tokens)

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        sampling = replace(request.sampling, seed=derive_seed(self.seed, len(self.turns)))
        async with self._waves.turn(self._position):
            return await self._conversation.reply(replace(request, sampling=sampling), on_text)

    def add(self, reply: Reply) -> Turn:
        reply.turn.context_start = self.context_start
        self.turns.append(reply.turn)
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
            raise SessionError(operation, describe(error)) from error

    async def record(self, playing: Awaitable[tuple[StopReason, Grade]]) -> Rollout:
        failed_operation = None
        try:
            stop_reason, grade = await playing
        except SessionError as error:
            stop_reason, failed_operation = error.stop_reason, error.operation
            grade = Grade.error(str(error))
        return Rollout(
            task_id=self.assignment.task.id,
            environment=self.assignment.environment.name,
            sample=self.assignment.sample,
            seed=self.seed,
            messages=self.messages,
            segments=self._conversation.segments,
            turns=self.turns,
            grade=grade,
            stop_reason=stop_reason,
            weights_version=min((turn.weights_version for turn in self.turns), default=0),
            tools=self.tools,
            failed_operation=failed_operation,
        )


async def play_session(episode: Episode, session: Session) -> tuple[StopReason, Grade]:
    try:
        stop_reason = await _take_turns(episode, session)
    finally:
        episode.done_sampling()
    if not episode.turns:
        return stop_reason, Grade.error("the prompt leaves no room for a reply")
    grade = (await episode.wait_for("grade", session.grade(episode.messages))).if_finite()
    earned = sum(turn.reward for turn in episode.turns)
    return stop_reason, grade.plus("turns", earned) if earned else grade


async def _take_turns(episode: Episode, session: Session) -> StopReason:
    opening = await episode.wait_for("prepare", session.prepare())
    episode.messages += opening.messages
    episode.tools = opening.tools
    for _ in range(episode.rules.max_turns):
        request = ChatRequest(episode.context, episode.rules.sampling, episode.tools)
        try:
            turn = episode.add(await episode.reply(request))
        except NoRoomError:
            return "length"
        except ReplyError as error:
            raise SessionError("model", str(error)) from error
        is_done = await episode.wait_for("advance", _advance(episode, session, turn))
        await _save_state(episode, session, turn)
        if is_done:
            return "length" if turn.finish_reason == "length" else "done"
    return "max_turns"


async def _advance(episode: Episode, session: Session, turn: Turn) -> bool:
    outcome = await session.advance(turn)
    if not math.isfinite(outcome.reward):
        raise ValueError(f"the reward is {outcome.reward}")
    turn.reward, turn.info = float(outcome.reward), plain(outcome.info)
    if outcome.resets:
        episode.context_start = len(episode.messages)
    episode.messages += [episode.observed(plain(each)) for each in outcome.observations]
    return outcome.done


async def _save_state(episode: Episode, session: Session, turn: Turn) -> None:
    save, name = episode.rules.save_state, episode.assignment.environment.name
    if save and (state := await episode.wait_for("snapshot", session.snapshot())) is not None:
        before = episode.turns[-2].snapshot if len(episode.turns) > 1 else None
        turn.snapshot = save(state, f"{name}/{episode.assignment.task.id}", before)
