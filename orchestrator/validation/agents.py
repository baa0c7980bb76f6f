"""Starts an agent before any weights load, to see that it runs and calls the model."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from orchestrator.environments.agent.environment import AgentEnvironment, NoRewardError
from orchestrator.environments.base import ChatEndpointInfo
from orchestrator.errors import InputError, NoScoreError, OutageError
from orchestrator.records import Task, Turn
from orchestrator.rollout.chat_model import ChatRequest, OnPiece, Reply
from orchestrator.rollout.episode import EpisodeLimits, SessionError
from orchestrator.runtime.concurrency import clean_up, finishes_within

if TYPE_CHECKING:  # it needs an extra
    from orchestrator.serving.recording_proxy import RecordingProxy

log = logging.getLogger(__name__)

MAX_TRIALS = 8
"""An agent may fail on some of its rows, which is no reason to refuse all of them."""
SLOW_START_S = 15.0
"""After this long without a call, the next row is tried beside the earlier ones."""
FINISH_S = 10.0
"""How long an agent without graders is given to write a reward, after its first call."""
PLACEHOLDER_REPLY = "0"
SHOWN_STDERR_LINES = 30


class _Trial:
    """One run of the agent, whose calls get a placeholder for a reply."""

    def __init__(self, environment: AgentEnvironment, task: Task, limits: EpisodeLimits) -> None:
        self._environment, self._task, self._limits = environment, task, limits
        self._harness = environment.open(task, group_seed=0, seed=0)
        self._called: asyncio.Future[ChatRequest] = asyncio.get_running_loop().create_future()

    async def first_request(self, proxy: RecordingProxy, model: str) -> ChatRequest | str:
        """Returns why there was none. Raises `InputError` if no other row would do better."""
        running = asyncio.create_task(self._run(proxy, model))
        events: list[asyncio.Future[Any]] = [running, self._called]
        either = asyncio.create_task(asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED))
        try:
            await finishes_within(either, self._limits.timeout_s)
            if self._called.done() and self._environment.needs_own_reward:
                await finishes_within(running, FINISH_S)
        finally:
            either.cancel()
            running.cancel()
            await clean_up(_ended(running), "an agent's trial")
        failure = None if running.cancelled() else running.result()
        if not self._called.done():
            late = f"it was still running after rollout.timeout_s ({self._limits.timeout_s:g})"
            return self._describe_no_call(late if running.cancelled() else failure)
        if isinstance(failure, NoRewardError):
            raise InputError(
                f"{self._task.origin}: nothing gives `{self._environment.name}` a reward: "
                f"{failure}. Add [[environment.graders]], or write a reward whatever the reply "
                "is. For a stage that needs no rewards, set `own_reward = false`"
            )
        return self._called.result()

    async def _run(self, proxy: RecordingProxy, model: str) -> Exception | None:
        sampling, turns = self._limits.sampling, self._limits.max_turns
        settings = sampling.temperature, sampling.top_p, sampling.max_new_tokens
        seating = self._environment.seating
        failure: Exception | None = None
        try:
            async with proxy.record(self._answer) as url:
                try:
                    urls = dict.fromkeys((seating and seating.seats) or (), url)
                    await self._harness.run(ChatEndpointInfo(url, model, *settings, turns, urls))
                except (NoScoreError, OutageError) as error:
                    failure = error
        except SessionError as refusal:
            return NoScoreError(refusal.cause)
        return failure

    async def _answer(self, request: ChatRequest, on_piece: OnPiece | None) -> Reply:
        if not self._called.done():
            self._called.set_result(request)
        if not self._environment.needs_own_reward:
            await asyncio.Event().wait()  # it is about to be stopped, and need not act on a reply
        return Reply(Turn(PLACEHOLDER_REPLY, 1, "stop", 0), PLACEHOLDER_REPLY, prompt_tokens=1)

    def _describe_no_call(self, cause: object) -> str:
        if cause is None or isinstance(cause, NoRewardError):
            cause = "it exited normally. It must call OPENAI_BASE_URL or ANTHROPIC_BASE_URL"
        lines = "\n".join(self._harness.stderr.splitlines()[-SHOWN_STDERR_LINES:])
        stderr = f"Its stderr ends:\n{lines}" if lines else "It wrote nothing to stderr."
        name = self._environment.name
        return f"{self._task.origin}: `{name}` never called the model: {cause}\n{stderr}"


async def _ended(*tasks: asyncio.Task[object]) -> None:
    await asyncio.gather(*tasks, return_exceptions=True)


async def try_agent(
    environment: AgentEnvironment,
    tasks: Sequence[Task],
    limits: EpisodeLimits,
    proxy: RecordingProxy,
    model: str,
) -> ChatRequest:
    """Returns the agent's first request, or raises `InputError` with its stderr."""
    count = min(MAX_TRIALS, len(tasks))
    untried = [tasks[number * len(tasks) // count] for number in range(count)]
    trials: list[asyncio.Task[ChatRequest | str]] = []
    has_warned = False
    try:
        while True:
            outcomes = [each.result() for each in trials if each.done()]
            for outcome in outcomes:
                if isinstance(outcome, ChatRequest):
                    for failure in [each for each in outcomes if isinstance(each, str)][:1]:
                        log.warning("%s", failure)
                    return outcome
            if len(outcomes) == count:
                raise InputError(outcomes[0])
            if untried and len(trials) - len(outcomes) < (environment.capacity or count):
                trial = _Trial(environment, untried.pop(0), limits)
                trials.append(asyncio.create_task(trial.first_request(proxy, model)))
            running = [each for each in trials if not each.done()]
            ended, _ = await asyncio.wait(
                running, timeout=SLOW_START_S, return_when=asyncio.FIRST_COMPLETED
            )
            if not ended and not has_warned:
                has_warned = True
                log.warning(
                    "`%s` has not called the model yet; waiting up to rollout.timeout_s (%g)",
                    environment.name,
                    limits.timeout_s,
                )
    finally:
        for each in trials:
            each.cancel()
        await clean_up(_ended(*trials), "an agent's trial")
