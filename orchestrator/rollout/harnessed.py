"""An episode whose loop is a harness's own. Its calls to the chat endpoint are the turns."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace

from orchestrator.environments.protocol import ChatAccess, Harness
from orchestrator.records import Grade, Message, StopReason
from orchestrator.redaction import redact_data
from orchestrator.rollout.episode import Episode, SessionError
from orchestrator.rollout.policy import ChatRequest, NoRoomError, OnText, Reply, ReplyError

Answer = Callable[[ChatRequest, OnText | None], Awaitable[Reply]]
Recorder = Callable[[Answer], AbstractAsyncContextManager[str]]
"""Gives a URL whose chat requests go to the function. At its end they are cancelled."""


class HarnessedEpisode:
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
                access = ChatAccess(url, model, *settings, episode.rules.max_turns)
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
                raise NoRoomError(f"the episode has had its {episode.rules.max_turns} turns")
            request = self._held_to_rules(request)
            try:
                with episode.allowance.paused():
                    reply = await episode.reply(request, on_text)
            except NoRoomError:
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
        if list(map(_gist, messages[: len(known)])) == list(map(_gist, known)):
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


def _gist(message: Message) -> object:
    calls = [call.get("function") for call in message.get("tool_calls") or ()]
    return message["role"], (message.get("content") or "").strip(), calls
