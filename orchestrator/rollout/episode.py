"""The episode loop. A single turn is its shortest case."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from orchestrator.environments.protocol import Environment, Session
from orchestrator.errors import RunError, describe
from orchestrator.inference.protocol import Sample, SamplingParams
from orchestrator.processes.clock import Allowance
from orchestrator.records import Grade, Message, Rollout, StopReason, Task, Turn
from orchestrator.rollout.chat import Chat
from orchestrator.rollout.tape import Tape
from orchestrator.seeding import derive_seed

log = logging.getLogger(__name__)

CLOSE_DEADLINE_S = 10.0

Sampler = Callable[[Sequence[int], SamplingParams], Awaitable[Sample]]
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Rules:
    sampling: SamplingParams
    max_turns: int
    max_total_tokens: int
    timeout_s: float
    max_observation_tokens: int | None = None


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

    def __init__(self, stop_reason: StopReason, cause: str) -> None:
        super().__init__(cause)
        self.stop_reason = stop_reason


class Episode:
    def __init__(self, assignment: Assignment, chat: Chat, rules: Rules) -> None:
        self._assignment = assignment
        self._chat = chat
        self._rules = rules
        self._tape = Tape(chat)
        self._messages: list[Message] = []
        self._turns: list[Turn] = []
        self._allowance = Allowance(rules.timeout_s)

    async def play(self, sampler: Sampler, done_sampling: Callable[[], None]) -> Rollout:
        assignment = self._assignment
        session = assignment.environment.open(
            assignment.task, assignment.group_seed, assignment.seed
        )
        try:
            try:
                stop_reason = await self._take_turns(session, sampler)
            finally:
                done_sampling()
            grade = await self._final_grade(session)
        except SessionError as error:
            stop_reason, grade = error.stop_reason, Grade.error(str(error))
        finally:
            await _close(session)
        return Rollout(
            task_id=assignment.task.id,
            environment=assignment.environment.name,
            sample=assignment.sample,
            seed=assignment.seed,
            messages=self._messages,
            segments=self._tape.segments,
            turns=self._turns,
            grade=grade,
            stop_reason=stop_reason,
            weights_version=min((turn.weights_version for turn in self._turns), default=0),
        )

    async def _take_turns(self, session: Session, sampler: Sampler) -> StopReason:
        opening = await self._await("prepare", session.prepare())
        self._messages += opening.messages
        for number in range(self._rules.max_turns):
            prompt = self._chat.render(self._messages, opening.tools)
            context = self._tape.context_for(prompt)
            room = self._rules.max_total_tokens - len(context)
            if room <= 0:
                return "length"
            params = replace(
                self._rules.sampling,
                max_new_tokens=min(room, self._rules.sampling.max_new_tokens),
                seed=derive_seed(self._assignment.seed, number),
            )
            sample = await sampler(context, params)
            self._tape.record(prompt, context, sample)

            text = self._chat.reply_text(sample.token_ids, prompt, params.stop)
            turn = Turn(text, len(sample.token_ids), sample.finish_reason, sample.weights_version)
            self._turns.append(turn)
            self._messages.append({"role": "assistant", "content": text})

            outcome = await self._await("advance", session.advance(turn))
            if not math.isfinite(outcome.reward):
                raise SessionError("error", f"advance: the reward is {outcome.reward}")
            turn.reward = outcome.reward
            limit = self._rules.max_observation_tokens
            self._messages += [self._chat.shorten(each, limit) for each in outcome.observations]
            if outcome.done:
                return "length" if sample.finish_reason == "length" else "done"
        return "max_turns"

    async def _final_grade(self, session: Session) -> Grade:
        if not self._turns:
            return Grade.error("the prompt leaves no room for a reply")
        grade = (await self._await("grade", session.grade(self._messages))).if_finite()
        turn_rewards = sum(turn.reward for turn in self._turns)
        return grade.plus("turns", turn_rewards) if turn_rewards else grade

    async def _await(self, operation: str, call: Awaitable[Result]) -> Result:
        """Only the session's time is on the clock: sampling takes as long as the batch does."""
        try:
            async with self._allowance.running():
                return await call
        except RunError:
            raise
        except Exception as error:
            if self._allowance.has_run_out:
                cause = f"{operation}: over rollout.timeout_s ({self._rules.timeout_s:g})"
                raise SessionError("timeout", cause) from None
            raise SessionError("error", f"{operation}: {describe(error)}") from error


async def _close(session: Session) -> None:
    try:
        await asyncio.wait_for(session.close(), CLOSE_DEADLINE_S)
    except TimeoutError:
        log.warning("a session did not close within %g s", CLOSE_DEADLINE_S)
    except Exception as error:
        log.warning("a session failed to close: %s", describe(error))
