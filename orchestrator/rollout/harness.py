"""Runs an episode under a harness, which has a loop of its own and calls the model by HTTP."""

import math
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from dataclasses import replace
from functools import partial

from orchestrator.environments.base import ChatEndpointInfo, Harness
from orchestrator.errors import RunError
from orchestrator.images.messages import images_in
from orchestrator.inference.engine import ContextLimitError, ReplyError
from orchestrator.records import Grade, Message, StopReason
from orchestrator.redaction import redact_data
from orchestrator.rollout.ambiguous_rewards import reject_undeclared_seats
from orchestrator.rollout.chat_model import ChatRequest, OnPiece, Reply, cannot_see
from orchestrator.rollout.client_calls import ClientCalls
from orchestrator.rollout.episode import Ending, Episode, SessionError, UnansweredCallError
from orchestrator.rollout.seat import Seat, SeatName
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
        self._sent = {name: SentReplies() for name in episode.seats}
        self._urls: dict[SeatName, str] = {}

    async def run(self, harness: Harness, recorder: Recorder, model: str) -> Ending:
        episode = self._episode
        try:
            async with AsyncExitStack() as stack:
                for name, handler in self._handlers().items():
                    self._urls[name] = await stack.enter_async_context(recorder(handler))
                given = await episode.wait_for("run", harness.run(self._access(model)))
        except UnansweredCallError as error:  # it is raised only once the harness has returned
            episode.unanswered_call = replace(error)
        except SessionError as error:
            self._raise_if_failed()
            raise self._explained(error) from error
        finally:
            episode.done_sampling()
            episode.completion = harness.completion
            episode.stderr = _hide_urls(harness.stderr, self._urls.values())
        self._raise_if_failed()
        if episode.unanswered_call and not episode.movers:
            raise episode.unanswered_call
        grades: dict[SeatName, Grade] = dict(
            [(None, given)] if isinstance(given, Grade) else given.items()
        )
        for grade in grades.values():
            if grade.reward is None or not math.isfinite(grade.reward):
                cause = grade.if_finite().detail
                raise self._explained(SessionError("run", cause, traceback=grade.traceback))
        if not episode.movers:  # it may have mistaken an outage for a wrong answer
            raise SessionError("run", "the harness gave a reward without a reply from the model")
        if episode.request.environment.takes_seats and (only := episode.seats.get(None)):
            reject_undeclared_seats(grades[None], only, is_harness=True)
        episode.note_outcome(grades)
        unfinished = (seat.name for seat in episode.policy_seats if seat.ends_in_thinking)
        grades |= {name: grades[name].without_gain() for name in unfinished}
        return self._limit or "done", grades

    def _handlers(self) -> dict[SeatName, ChatHandler]:
        """A URL that names no seat is the policy's, if that has only one."""
        episode, seating = self._episode, self._episode.request.environment.seating
        handlers: dict[SeatName, ChatHandler] = {
            name: partial(self._handle_request, seat) for name, seat in episode.seats.items()
        }
        if seating and len(seating.trained_seats) > 1:
            handlers[None] = self._refuse_without_seat
        return handlers

    def _access(self, model: str) -> ChatEndpointInfo:
        limits, urls = self._episode.limits, self._urls
        url = urls.get(None) or urls[self._episode.policy_seats[0].name]
        sampling = limits.sampling
        settings = sampling.temperature, sampling.top_p, sampling.max_new_tokens
        by_seat = {name: own for name, own in urls.items() if name is not None}
        return ChatEndpointInfo(url, model, *settings, limits.max_turns, by_seat)

    async def _refuse_without_seat(self, request: ChatRequest, on_piece: OnPiece | None) -> Reply:
        reason = (
            "the model plays several seats, and was called at a URL that names none of them; use "
            "each seat's URL from RLRUN_SEATS"
        )
        self._failure = RunError(reason)
        raise ReplyError(reason)

    async def _handle_request(
        self, seat: Seat, request: ChatRequest, on_piece: OnPiece | None
    ) -> Reply:
        request = replace(request, seat=seat.name)
        return await self._calls.answer(request, partial(self._take_turn, seat, request, on_piece))

    async def _take_turn(self, seat: Seat, request: ChatRequest, on_piece: OnPiece | None) -> Reply:
        """A stream begins only once its reply is a turn. Otherwise a harness could act on a part
        of a reply, hang up, and so keep it from being scored."""
        episode, pieces = self._episode, list[str]()
        if len(seat.turns) >= episode.limits.max_turns:
            self._limit = "max_turns"
            raise ContextLimitError(f"the episode has had its {episode.limits.max_turns} turns")
        if images_in(request.messages) and not seat.model.sees_images:
            reason = cannot_see(seat.model)
            self._failure = SessionError("run", f"the harness's chat request was refused: {reason}")
            raise ReplyError(reason)
        request = self._within_limits(seat, request)
        try:
            with nullcontext() if self._calls.keeps_giving_up else episode.timeout.paused():
                reply = await episode.reply(seat, request, pieces.append if on_piece else None)
        except ContextLimitError:
            self._limit = "length"
            raise
        except SessionError as error:  # a seat's function failed
            self._failure = error
            raise ReplyError(error.cause) from None
        except Exception as error:
            self._failure = error
            raise
        reply = replace(reply, request_key=request.key)
        is_started = request.continue_final_message  # the reply then includes its start
        _append_new_messages(seat, request.messages[:-1] if is_started else request.messages)
        seat.tools = request.tools or seat.tools
        episode.add(seat, reply)
        self._sent[seat.name].add(reply)
        if on_piece:
            for piece in pieces:
                on_piece(seat.model.thinks, piece)
        return reply

    def _within_limits(self, seat: Seat, request: ChatRequest) -> ChatRequest:
        """Applies the run's sampling settings, since the trainer's logprobs assume them."""
        own, requested = self._episode.limits.sampling, request.sampling
        sampling = replace(
            own,
            max_new_tokens=min(own.max_new_tokens, requested.max_new_tokens),
            stop=(*own.stop, *requested.stop),
            kept_stop=tuple(string for string in own.kept_stop if string not in requested.stop),
        )
        messages, has_replied = [], False
        for message in self._sent[seat.name].restored(request.messages, seat.context):
            has_replied |= (is_reply := message["role"] == "assistant")
            show = seat.prepare_observation if has_replied and not is_reply else redact_data
            messages.append(show(message))
        tools = redact_data(request.tools)
        return replace(request, messages=messages, sampling=sampling, tools=tools)

    def _raise_if_failed(self) -> None:
        """If the model failed to reply, the harness's reward is not valid, whatever it is."""
        if isinstance(self._failure, ReplyError):
            raise SessionError("model", str(self._failure), is_outage=True)
        if self._failure:
            raise self._failure

    def _explained(self, error: SessionError) -> SessionError:
        urls = self._urls.values()
        cause, traceback = (_hide_urls(text, urls) for text in (error.cause, error.traceback))
        error = replace(error, cause=cause, traceback=traceback)
        if not self._limit or error.is_outage:
            return error
        key = "rollout.max_turns" if self._limit == "max_turns" else "rollout.max_total_tokens"
        cause = f"the harness gave no reward once it was stopped at {key} ({cause})"
        return replace(error, cause=cause, stop_reason=self._limit)


def _append_new_messages(seat: Seat, messages: list[Message]) -> None:
    """Starts a new context if the harness has rewritten the conversation so far."""
    known = seat.context
    if list(map(message_key, messages[: len(known)])) == list(map(message_key, known)):
        seat.messages += messages[len(known) :]
    else:
        seat.context_start = len(seat.messages)
        seat.messages += messages


def _hide_urls(text: str, urls: Iterable[str]) -> str:
    """A chat URL is a secret, and would make every rollout's error unique."""
    for url in urls:
        text = text.replace(url, "[chat URL]")
    return text
