"""Gets a judge's answer, and gives a judge that thinks room for it. It is a separate module
because HTTP is slow to import."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from orchestrator.errors import InputError, NoScoreError, OutageError, RunError, TooLongError
from orchestrator.openai_api.client import ConfigKeys, Endpoint, EndpointError, OpenAIClient
from orchestrator.openai_api.types import ChatCompletion
from orchestrator.records import Message
from orchestrator.redaction import redact_data
from orchestrator.thinking import reply_parts

log = logging.getLogger(__name__)

KEYS = ConfigKeys("`url`", "`model`", "`api_key_env`", "`concurrency`", "`extra_body`")
GROWTH = 4
CANNOT_SEE = "; to have it judge by the text alone, set its `max_images = 0`"
FAILURES: dict[str, type[Exception]] = {"too_long": TooLongError, "refused": NoScoreError}


class _Answer(NamedTuple):
    text: str
    is_cut_off: bool
    has_thought: bool


class JudgeClient:
    """An endpoint counts thinking toward a request's limit. That limit therefore grows, by up to
    `max_thinking_tokens`, when a judge that thinks is cut off. It does not start out large, since a
    server refuses a limit that its context or the account has no room for."""

    def __init__(self, endpoint: Endpoint, max_tokens: int, max_thinking_tokens: int) -> None:
        self.client = OpenAIClient(endpoint, KEYS)
        self._first_limit = self._limit = max_tokens
        self._last_limit = max_tokens + max_thinking_tokens

    async def check(self, messages: list[Message]) -> None:
        """Raises `InputError` unless the judge answers this request."""
        try:
            await self.client.check(_body(messages, self._limit), _read)
        except InputError as error:
            advice = CANNOT_SEE if self.client.sees_images is False else ""
            raise InputError(f"the judge at {error}{advice}") from None
        except NoScoreError as error:
            raise InputError(f"`{self.client.endpoint.model}` was tried, and {error}") from None

    async def complete(self, messages: list[Message]) -> str:
        """Returns the text of the judge's answer."""
        with _as_grader_errors():
            limit = self._limit
            try:
                return await self._complete(messages, limit)
            except EndpointError as error:
                if error.kind != "too_long" or limit == self._first_limit:
                    raise
            # The room that another answer needed must not cost a long reply its score.
            return await self._complete(messages, self._first_limit)

    async def _complete(self, messages: list[Message], limit: int) -> str:
        while (answer := await self.client.complete(_body(messages, limit), _read)).is_cut_off:
            if not answer.has_thought:
                raise NoScoreError("the judge's answer was cut off; raise its `max_tokens`")
            if limit == self._last_limit:
                raise NoScoreError(
                    f"the judge was cut off after {limit:,} tokens, with its thinking; raise its "
                    "`max_thinking_tokens`, or have it think less through `extra_body`"
                )
            limit = min(GROWTH * limit, self._last_limit)
        if limit > self._limit:
            self._limit, model = limit, self.client.endpoint.model
            log.info("the judge `%s` now gets %d tokens, with its thinking", model, limit)
        return answer.text


@contextmanager
def _as_grader_errors() -> Iterator[None]:
    try:
        yield
    except EndpointError as error:
        if error.kind == "no_images":
            raise RunError(f"the judge at {error}{CANNOT_SEE}") from None
        # A reply can be too long for the judge, or be refused by its filter.
        failure = FAILURES.get(error.kind, OutageError)
        raise failure(f"the judge at {error}") from None


def _body(messages: list[Message], limit: int) -> dict[str, Any]:
    return {"messages": redact_data(messages), "temperature": 0, "max_tokens": limit}


def _read(reply: Any) -> _Answer:
    """An answer without text is not retried as an outage, since the judged reply may cause it."""
    try:
        completion = ChatCompletion.model_validate(reply)
        choice = completion.choices[0]
        text, thinking = choice.message.text_and_thinking()
    except ValueError:
        raise NoScoreError("the judge's answer has no text") from None
    is_cut_off = choice.finish_reason == "length"
    if choice.finish_reason == "content_filter":
        raise NoScoreError("the judge's answer was stopped by its content filter")
    if not (text or is_cut_off):
        raise NoScoreError("the judge's answer has no text")
    is_all_answer = bool(text) and reply_parts(text).answer == text
    has_thought = thinking or completion.usage.thinking_tokens or not is_all_answer
    return _Answer(text, is_cut_off, bool(has_thought))
