"""Serves one model to any client that is authorized."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from orchestrator.errors import describe_error
from orchestrator.images.messages import images_in
from orchestrator.inference.engine import ContextLimitError, LogprobRecord, ReplyError
from orchestrator.rollout.chat_model import ChatModel, ChatRequest, cannot_see
from orchestrator.rollout.tape import TokenChatModel
from orchestrator.runtime.concurrency import map_concurrently
from orchestrator.seeding import derive_seed
from orchestrator.serving.access import refuse_web_pages, require_key
from orchestrator.serving.chat_api import ChatApi, OnChoiceText, error_body, is_anthropic
from orchestrator.serving.dialects.base import Choice, ClientRequest, Piece
from orchestrator.serving.http_server import (
    ApiError,
    HttpServer,
    ServerThread,
    unsupported_parameter,
)
from orchestrator.serving.logprobs import Speller, SpeltToken
from orchestrator.serving.response_format import JsonChecker
from orchestrator.serving.token_api import TokenApi

log = logging.getLogger(__name__)

NEEDS_WEIGHTS = "needs the model's weights, and this server passes requests on to an endpoint"


@dataclass
class ChatService:
    """Answers chat requests from one model."""

    model: ChatModel
    context_length: int
    seed: int = 0
    _requests: "count[int]" = field(default_factory=count)

    def count_tokens(self, chat: ChatRequest) -> int:
        self._require_sight(chat)
        return self.model.count_tokens(chat)

    async def complete(self, parsed: ClientRequest, on_text: OnChoiceText | None) -> list[Choice]:
        if parsed.unsupported:
            raise unsupported_parameter(parsed.unsupported[0])
        self._require_sight(parsed.chat)
        if parsed.top_logprobs is not None and not isinstance(self.model, TokenChatModel):
            raise unsupported_parameter("logprobs", NEEDS_WEIGHTS)
        if wanted := parsed.json_format:
            checker = await asyncio.to_thread(JsonChecker, wanted)
            asked = replace(parsed, chat=parsed.chat_with_format, json_format=None)
            # Nothing is streamed until it has passed.
            return [
                Choice(await asyncio.to_thread(checker.checked, reply), logprobs)
                for reply, logprobs in await self.complete(asked, None)
            ]
        seed = derive_seed(self.seed, next(self._requests)) if parsed.seed is None else parsed.seed
        refusals: list[ContextLimitError] = []

        async def choose(index: int) -> Choice:
            if refusals:  # each choice would otherwise measure the same oversized prompt
                raise refusals[0]
            try:
                return await self._choice(parsed, on_text, seed, index)
            except ContextLimitError as error:
                refusals.append(error)
                raise

        try:
            return await map_concurrently(choose, range(parsed.choices), parsed.choices)
        except Exception as error:
            if not isinstance(error, ReplyError):
                log.warning("a request failed: %s", describe_error(error))
            raise

    def _require_sight(self, chat: ChatRequest) -> None:
        if images_in(chat.messages) and not self.model.sees_images:
            raise ReplyError(cannot_see(self.model))

    async def _choice(
        self, parsed: ClientRequest, on_text: OnChoiceText | None, seed: int, index: int
    ) -> Choice:
        chat, logprobs = parsed.chat, list[SpeltToken]()
        record = None if parsed.top_logprobs is None else LogprobRecord(parsed.top_logprobs)

        def stream(text: str) -> None:
            assert on_text
            new = self._spell(record, len(logprobs))
            logprobs.extend(new)
            on_text(Piece(index, self.model.thinks, text, new))

        # A client sends one seed with every turn, and the ids of calls derive from it.
        seed = derive_seed(seed, len(chat.messages), index)
        reply = await self.model.start_conversation(self.context_length).reply(
            replace(chat, sampling=replace(chat.sampling, seed=seed, record=record)),
            stream if on_text else None,
        )
        return Choice(reply, logprobs + self._spell(record, len(logprobs)) if record else None)

    def _spell(self, record: LogprobRecord | None, start: int) -> list[SpeltToken]:
        """As with OpenAI, the token that ends the turn is left out."""
        if not (record and isinstance(self.model, TokenChatModel)):
            return []
        ends = self.model.renderer.eos_ids
        return self._speller.spell(each for each in record.tokens[start:] if each.token not in ends)

    @cached_property
    def _speller(self) -> Speller:
        assert isinstance(self.model, TokenChatModel)
        return Speller(self.model.renderer)


@asynccontextmanager
async def run_model_server(
    served: ChatService, listener: socket.socket, key: str, tokens: TokenApi | None = None
) -> AsyncIterator[None]:
    """Serves until the block ends. Without a key, only this machine's programs are served."""
    api = ChatApi(served.model.name, served.complete, served.count_tokens, served.context_length)

    async def handle(request: Request, send: Send) -> Response | None:
        path = request.scope["path"]
        if not key:
            refuse_web_pages(request)
        elif path != "/health":
            require_key(request, key)
        if tokens and tokens.serves(path) and not (path == "/v1/models" and is_anthropic(request)):
            return await tokens.handle(path, request, send)
        if path == "/v1/completions":
            raise ApiError(404, f"this URL {NEEDS_WEIGHTS}", "unknown_url")
        return await api.handle(path, request, send)

    server = ServerThread(HttpServer(listener, handle, error_body))
    try:
        await server.start()
        yield
    finally:
        await api.close(ApiError(503, "the server is stopping"))
        await server.close()
