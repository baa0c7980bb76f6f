"""The routes of the chat APIs under one base URL, in all dialects."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from orchestrator.data.messages import MessageError
from orchestrator.inference.engine import ReplyError
from orchestrator.rollout.chat_model import ChatRequest
from orchestrator.serving.client_images import MAX_BYTES_WITH_IMAGES, ClientImages
from orchestrator.serving.dialects import chat_completions, messages, responses
from orchestrator.serving.dialects.base import (
    Choice,
    ClientRequest,
    Dialect,
    Exchange,
    Piece,
    Served,
)
from orchestrator.serving.http_server import (
    ApiError,
    Json,
    as_api_error,
    invalid_value,
    json_response,
    parse_body,
    parse_json_body,
    unknown_url,
)
from orchestrator.serving.jobs import Jobs

log = logging.getLogger(__name__)

MAX_MESSAGES = 2**15
"""The limit is the context length instead, if that is known to be larger."""

DIALECTS: dict[str, Dialect] = {
    "/chat/completions": chat_completions.ChatCompletionExchange,
    "/responses": responses.ResponsesExchange,
    "/messages": messages.MessagesExchange,
}
COUNTERS: dict[str, tuple[Dialect, Callable[[int], Json]]] = {
    "/responses/input_tokens": (responses.ResponsesExchange, responses.token_count),
    "/messages/count_tokens": (messages.MessagesExchange, messages.token_count),
}
RETRY_COUNT = "x-stainless-retry-count"
"""The header in which OpenAI's and Anthropic's clients number their tries."""
_VERSION = re.compile(r"\A(?:/v1)+")
"""OpenAI's clients expect it in the base URL, and Anthropic's add it, so it may come twice."""
_ANTHROPIC_ROUTE = re.compile(r"/messages(?:/count_tokens)?/?\Z")

OnChoiceText = Callable[[Piece], None]
Complete = Callable[[ClientRequest, OnChoiceText | None], Awaitable[list[Choice]]]


class ChatApi:
    """It is made and closed on the model's event loop, where `complete` runs too. `handle` is
    called on the server's."""

    def __init__(
        self,
        model: str,
        complete: Complete,
        count_tokens: Callable[[ChatRequest], int],
        context_length: int = 0,
    ) -> None:
        self._served, self._complete, self._jobs = Served(model, count_tokens), complete, Jobs()
        self._max_messages = max(MAX_MESSAGES, context_length)
        self.refusal: ApiError | None = None
        """The error of the last chat request that could not be parsed."""

    @property
    def was_abandoned(self) -> bool:
        """Whether a request was cancelled before its reply, and no reply has been made since."""
        return self._jobs.was_abandoned

    async def handle(self, path: str, request: Request, send: Send) -> Response | None:
        """Returns the response, or None if it has been streamed. Raises `ApiError`."""
        route = _VERSION.sub("", path).rstrip("/")
        if route in DIALECTS:
            _require_method(request, "POST")
            return await self._reply(DIALECTS[route], request, send)
        if route in COUNTERS:
            _require_method(request, "POST")
            return json_response(await self._count(*COUNTERS[route], request))
        return json_response(self._look_up(route, request))

    async def close(self, reason: ApiError) -> None:
        """Cancels the requests in flight. They, and later ones, get this error."""
        await self._jobs.close(reason)

    async def _reply(self, dialect: Dialect, request: Request, send: Send) -> Response | None:
        try:
            exchange = await self._exchange(dialect, request)
        except ApiError as error:
            self.refusal = error
            raise
        for parameter in exchange.request.ignored:
            _warn_once(parameter)

        asked = exchange.request
        if request.headers.get(RETRY_COUNT, "0") != "0":
            asked = replace(asked, chat=replace(asked.chat, is_retry=True))

        def work(on_text: OnChoiceText) -> Awaitable[list[Choice]]:
            return self._complete(asked, on_text if exchange.streams else None)

        return await self._jobs.respond(request, send, work, exchange)

    async def _count(
        self, dialect: Dialect, write: Callable[[int], Json], request: Request
    ) -> Json:
        chat = (await self._exchange(dialect, request)).request.chat_with_format
        try:
            return write(await asyncio.to_thread(self._served.count_tokens, chat))
        except ReplyError as error:
            raise as_api_error(error) from None

    def _look_up(self, route: str, request: Request) -> Json:
        served, dialect = self._served, messages if is_anthropic(request) else chat_completions
        match route.split("/")[1:]:
            case ["health"]:
                _require_method(request, "GET")
                return {"status": "ok"}
            case ["models", *name]:  # any name stands for the one model
                _require_method(request, "GET")
                card: Json = (dialect.model_card if name else dialect.model_list)(served.model)
                return card
            case ["responses", response] if request.method == "GET":
                return responses.stored_response(served.responses, response)
            case ["responses", response] if request.method == "DELETE":
                return responses.delete_response(served.responses, response)
        raise unknown_url()

    async def _exchange(self, dialect: Dialect, request: Request) -> Exchange:
        return await parse_body(request, partial(self._read, dialect), MAX_BYTES_WITH_IMAGES)

    def _read(self, dialect: Dialect, content: bytes) -> Exchange:
        images = ClientImages(content)
        images.read(fields := parse_json_body(content, self._limit_messages))
        try:
            exchange = dialect(fields, self._served)
        except MessageError as error:
            raise invalid_value(error.path, error.reason) from None
        ignored = (*exchange.request.ignored, *images.ignored)
        exchange.request = replace(exchange.request, ignored=ignored)
        return exchange

    def _limit_messages(self, fields: Any) -> None:
        for key in ("messages", "input") if isinstance(fields, dict) else ():
            if isinstance(listed := fields.get(key), list) and len(listed) > self._max_messages:
                message = f"there are more than {self._max_messages:,}"
                raise ApiError(400, message, "context_length_exceeded", key)


def is_anthropic(request: Request) -> bool:
    is_own_route = bool(_ANTHROPIC_ROUTE.search(request.scope["path"]))
    return is_own_route or "anthropic-version" in request.headers


def error_body(request: Request, error: ApiError) -> Json:
    return messages.error_body(error) if is_anthropic(request) else error.body


def _require_method(request: Request, method: str) -> None:
    if request.method != method:
        raise ApiError(405, f"this URL takes {method}", "method_not_allowed")


@cache
def _warn_once(parameter: str) -> None:
    log.warning("a client sets `%s`, which has no effect here", parameter)
