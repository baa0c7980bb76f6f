"""The chat endpoint inside a run, which records a harness's requests as the turns of a rollout."""

import asyncio
import json
import logging
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from orchestrator.config.rollout import EndpointConfig
from orchestrator.rollout.chat_model import Reply
from orchestrator.rollout.episode import ChatHandler, SessionError
from orchestrator.serving.address import listen, url_of
from orchestrator.serving.chat_api import ChatApi, ChatCompletionRequest, OnChoiceText
from orchestrator.serving.http_server import HttpServer, unknown_url, unsupported_parameter

log = logging.getLogger(__name__)

_PATH = re.compile(r"/r/([^/]+)(/.*)")


class RecordingProxy:
    """Gives each rollout that a harness runs a secret chat URL of its own."""

    def __init__(self, config: EndpointConfig, model: str) -> None:
        self._config, self._model = config, model
        self._rollouts: dict[str, ChatApi] = {}
        self._server: HttpServer | None = None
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
                self._server = HttpServer(listener, self._handle)
                await self._server.start()

    @asynccontextmanager
    async def record(self, handler: ChatHandler) -> AsyncIterator[str]:
        """Yields a URL whose chat requests go to the handler. This is the runner's `Recorder`."""
        await self.start()
        name = secrets.token_hex(16)
        api = self._rollouts[name] = ChatApi(self._model, partial(self._complete, name, handler))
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
            raise SessionError("run", "the harness hung up before a reply; raise its timeout")

    async def close(self) -> None:
        if server := self._server:
            self._server = None
            await server.close()

    async def _handle(self, request: Request, send: Send) -> Response | None:
        found = _PATH.fullmatch(request.scope["path"])
        if not found or not (api := self._rollouts.get(found[1])):
            raise unknown_url()
        return await api.handle(found[2], request, send)

    async def _complete(
        self,
        name: str,
        handler: ChatHandler,
        parsed: ChatCompletionRequest,
        on_text: OnChoiceText | None,
    ) -> list[Reply]:
        if parsed.choices > 1:
            refusal = unsupported_parameter(
                "n", "a rollout has one reply a turn; raise rollout.group_size"
            )
            self._rollouts[name].refusal = refusal
            raise refusal
        chat, ignored = parsed.chat, set(parsed.unsupported)
        if request := _format_instruction(parsed.response_format):
            first, *others = chat.messages
            first = first | {"content": f"{first['content']}\n\n{request}"}
            chat = replace(chat, messages=[first, *others])
            ignored.discard("response_format")
        for parameter in sorted(ignored - self._warned_about):
            self._warned_about.add(parameter)
            log.warning("a harness asks for `%s`, but the run's own sampling applies", parameter)
        return [await handler(chat, partial(on_text, 0) if on_text else None)]


def _format_instruction(response_format: object) -> str:
    """Asks for a response format in the prompt. Sampling cannot be constrained to it, since the
    trainer needs the model's own probabilities, but the harness will still score the format."""
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            text = json.dumps(schema, ensure_ascii=False)
            return f"Reply with nothing but JSON that fits this JSON Schema: {text}"
        case {"type": "json_object" | "json_schema"}:
            return "Reply with nothing but a JSON object."
    return ""
