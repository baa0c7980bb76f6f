"""The chat endpoint inside a run, which records a harness's requests as the turns of a rollout."""

import asyncio
import logging
import re
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from orchestrator.config.rollout import EndpointConfig
from orchestrator.rollout.chat_model import ChatRequest, estimate_tokens
from orchestrator.rollout.episode import SessionError, UnansweredCallError
from orchestrator.rollout.harness import ChatHandler
from orchestrator.serving.address import listen, url_of
from orchestrator.serving.chat_api import ChatApi, OnChoiceText, error_body
from orchestrator.serving.dialects.base import Choice, ClientRequest, Piece
from orchestrator.serving.http_server import (
    HttpServer,
    ServerThread,
    unknown_url,
    unsupported_parameter,
)

log = logging.getLogger(__name__)

_PATH = re.compile(r"/r/([^/]+)(/.*)")


class RecordingProxy:
    """Gives each rollout that a harness runs a secret chat URL of its own."""

    def __init__(self, config: EndpointConfig, model: str) -> None:
        self._config, self._model = config, model
        self._rollouts: dict[str, ChatApi] = {}
        self._server: ServerThread | None = None
        self._starting = asyncio.Lock()
        self._url = ""
        self._warned_about: set[str] = set()

    async def start(self) -> None:
        """Starts the server unless it is running. Raises `InputError` if it cannot listen."""
        async with self._starting:
            if not self._server:
                settings = "rollout.endpoint.host", "rollout.endpoint.port"
                listener = listen(self._config.host, self._config.port, *settings)
                self._url = (self._config.url or url_of(listener)).rstrip("/")
                self._server = ServerThread(HttpServer(listener, self._handle, error_body))
                await self._server.start()

    @asynccontextmanager
    async def record(
        self, handler: ChatHandler, count_tokens: Callable[[ChatRequest], int] = estimate_tokens
    ) -> AsyncIterator[str]:
        """Yields a URL whose chat requests go to the handler. This is the runner's `Recorder`."""
        await self.start()
        name = secrets.token_hex(16)
        complete = partial(self._complete, name, handler)
        api = self._rollouts[name] = ChatApi(self._model, complete, count_tokens)
        try:
            yield f"{self._url}/r/{name}"
        except SessionError:
            if not api.refusal:
                raise
        finally:
            del self._rollouts[name]
            await api.close(unknown_url())
        # The harness may have scored either as a wrong answer.
        if api.refusal:
            is_too_long = api.refusal.code in ("request_too_large", "context_length_exceeded")
            cause = f"the harness's chat request was refused: {api.refusal}"
            raise SessionError("run", cause, "length" if is_too_long else "error")
        if api.was_abandoned:
            raise UnansweredCallError(
                "run", "the harness hung up before a reply; raise its timeout"
            )

    async def close(self) -> None:
        if server := self._server:
            self._server = None
            await server.close()

    async def _handle(self, request: Request, send: Send) -> Response | None:
        """This runs on the server's thread."""
        found = _PATH.fullmatch(request.scope["path"])
        if not found or not (api := self._rollouts.get(found[1])):
            raise unknown_url()
        return await api.handle(found[2], request, send)

    async def _complete(
        self,
        name: str,
        handler: ChatHandler,
        parsed: ClientRequest,
        on_text: OnChoiceText | None,
    ) -> list[Choice]:
        if parsed.choices > 1:
            refusal = unsupported_parameter(
                "n", "a rollout has one reply a turn; raise rollout.group_size"
            )
            self._rollouts[name].refusal = refusal
            raise refusal
        ignored = {*parsed.unsupported, *["logprobs"] * (parsed.top_logprobs is not None)}
        for parameter in sorted(ignored - self._warned_about):
            self._warned_about.add(parameter)
            log.warning("a harness asks for `%s`, but the run's own sampling applies", parameter)
        on_piece = (lambda thinks, text: on_text(Piece(0, thinks, text))) if on_text else None
        # The reply is not checked against the format, since it is the harness's to score.
        return [Choice(await handler(parsed.chat_with_format, on_piece))]
