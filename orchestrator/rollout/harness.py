"""Runs an episode under a harness, which has a loop of its own and calls the model by HTTP."""

import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from functools import partial

from orchestrator.environments.base import ChatEndpointInfo, Harness
from orchestrator.inference.engine import ContextLimitError, ReplyError
from orchestrator.records import Grade, Message, StopReason
from orchestrator.redaction import redact_data
from orchestrator.rollout.chat_model import ChatRequest, OnPiece, Reply
from orchestrator.rollout.client_calls import ClientCalls
from orchestrator.rollout.episode import Episode, SessionError
from orchestrator.rollout.sent_replies import SentReplies, message_key

ChatHandler = Callable[[ChatRequest, OnPiece | None], Awaitable[Reply]]
Recorder = Callable[[ChatHandler], AbstractAsyncContextManager[str]]
"""Yields a URL whose chat requests go to the handler, and cancels those in flight on exit."""


class HarnessEpisode:
    """An episode whose loop belongs to a harness. Its requests to the chat URL become the turns."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._calls = ClientCalls()
        self._limit: StopReason | None = None
        self._failure: Exception | None = None
        self._sent = SentReplies()

    async def run(
        self, harness: Harness, recorder: Recorder, model: str
    ) -> tuple[StopReason, Grade]:
        episode, sampling = self._episode, self._episode.limits.sampling
        settings = sampling.temperature, sampling.top_p, sampling.max_new_tokens
        url = ""
        try:
            async with recorder(self._handle_request) as url:
                access = ChatEndpointInfo(url, model, *settings, episode.limits.max_turns)
                grade = await episode.wait_for("run", harness.run(access))
        except SessionError as error:
            self._raise_if_failed()
            raise self._explained(error, url) from error
        finally:
            episode.done_sampling()
            episode.completion, episode.stderr = harness.completion, _hide_url(harness.stderr, url)
        self._raise_if_failed()
        if grade.reward is None or not math.isfinite(grade.reward):
            cause = grade.if_finite().detail
            raise self._explained(SessionError("run", cause, traceback=grade.traceback), url)
        if not episode.turns:  # it may have mistaken an outage for a wrong answer
            raise SessionError("run", "the harness gave a reward without a reply from the model")
        if episode.turns[-1].has_unfinished_thinking:
            grade = grade.without_gain()
        is_cut_off = episode.turns[-1].finish_reason == "length"
        return self._limit or ("length" if is_cut_off else "done"), grade

    async def _handle_request(self, request: ChatRequest, on_piece: OnPiece | None) -> Reply:
        return await self._calls.answer(request, partial(self._take_turn, request, on_piece))

    async def _take_turn(self, request: ChatRequest, on_piece: OnPiece | None) -> Reply:
        episode = self._episode
        on_text = partial(on_piece, episode.model.thinks) if on_piece else None
        if len(episode.turns) >= episode.limits.max_turns:
            self._limit = "max_turns"
            raise ContextLimitError(f"the episode has had its {episode.limits.max_turns} turns")
        request = self._within_limits(request)
        try:
            with nullcontext() if self._calls.keeps_giving_up else episode.timeout.paused():
                reply = self._calls.marked(await episode.reply(request, on_text), request)
        except ContextLimitError:
            self._limit = "length"
            raise
        except Exception as error:
            self._failure = error
            raise
        is_started = request.continue_final_message  # the reply then includes its start
        self._append_new_messages(request.messages[:-1] if is_started else request.messages)
        episode.tools = request.tools or episode.tools
        episode.add(reply)
        self._sent.add(reply)
        return reply

    def _within_limits(self, request: ChatRequest) -> ChatRequest:
        """Applies the run's sampling settings, since the trainer's logprobs assume them."""
        own, requested = self._episode.limits.sampling, request.sampling
        sampling = replace(
            own,
            max_new_tokens=min(own.max_new_tokens, requested.max_new_tokens),
            stop=(*own.stop, *requested.stop),
            kept_stop=tuple(string for string in own.kept_stop if string not in requested.stop),
        )
        messages, has_replied = [], False
        for message in self._sent.restored(request.messages, self._episode.context):
            has_replied |= (is_reply := message["role"] == "assistant")
            show = (
                self._episode.prepare_observation if has_replied and not is_reply else redact_data
            )
            messages.append(show(message))
        tools = redact_data(request.tools)
        return replace(request, messages=messages, sampling=sampling, tools=tools)

    def _append_new_messages(self, messages: list[Message]) -> None:
        """Starts a new context if the harness has rewritten the conversation so far."""
        episode, known = self._episode, self._episode.context
        if list(map(message_key, messages[: len(known)])) == list(map(message_key, known)):
            episode.messages += messages[len(known) :]
        else:
            episode.context_start = len(episode.messages)
            episode.messages += messages

    def _raise_if_failed(self) -> None:
        """If the model failed to reply, the harness's reward is not valid, whatever it is."""
        if isinstance(self._failure, ReplyError):
            raise SessionError("model", str(self._failure), is_outage=True)
        if self._failure:
            raise self._failure

    def _explained(self, error: SessionError, url: str) -> SessionError:
        cause, traceback = (_hide_url(text, url) for text in (error.cause, error.traceback))
        error = replace(error, cause=cause, traceback=traceback)
        if not self._limit or error.is_outage:
            return error
        key = "rollout.max_turns" if self._limit == "max_turns" else "rollout.max_total_tokens"
        cause = f"the harness gave no reward once it was stopped at {key} ({cause})"
        return replace(error, cause=cause, stop_reason=self._limit)


def _hide_url(text: str, url: str) -> str:
    """The chat URL is a secret, and would make every rollout's error unique."""
    return text.replace(url, "[chat URL]") if url else text
