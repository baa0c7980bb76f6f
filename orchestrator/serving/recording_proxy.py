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
from orchestrator.serving.errors import unknown_url, unsupported_parameter
from orchestrator.serving.http_server import HttpServer

log = logging.getLogger(__name__)

_PATH = re.compile(r"/r/([^/]+)(/.*)")


class RecordingProxy:
    def __init__(self, config: EndpointConfig, model: str) -> None:
        self._config, self._model = config, model
        self._rollouts: dict[str, ChatApi] = {}
        self._server: HttpServer | None = None
        self._starting = asyncio.Lock()
        self._url = ""
        self._passed_over: set[str] = set()

    async def start(self) -> None:
        """Raises `InputError` if it can't listen. It may be called again."""
        async with self._starting:
            if not self._server:
                settings = "rollout.endpoint.host", "rollout.endpoint.port"
                listener = listen(self._config.host, self._config.port, *settings)
                self._url = (self._config.url or url_of(listener)).rstrip("/")
                self._server = HttpServer(listener, self._handle)
                await self._server.start()

    @asynccontextmanager
    async def record(self, answer: ChatHandler) -> AsyncIterator[str]:
        """A `Recorder`."""
        await self.start()
        name = secrets.token_hex(16)
        api = self._rollouts[name] = ChatApi(self._model, partial(self._complete, name, answer))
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
        answer: ChatHandler,
        asked: ChatCompletionRequest,
        on_text: OnChoiceText | None,
    ) -> list[Reply]:
        if asked.choices > 1:
            refusal = unsupported_parameter(
                "n", "a rollout has one reply a turn; raise rollout.group_size"
            )
            self._rollouts[name].refusal = refusal
            raise refusal
        chat, ignored = asked.chat, set(asked.unsupported)
        if request := _format_instruction(asked.response_format):
            first, *others = chat.messages
            first = first | {"content": f"{first['content']}\n\n{request}"}
            chat = replace(chat, messages=[first, *others])
            ignored.discard("response_format")
        for parameter in sorted(ignored - self._passed_over):
            self._passed_over.add(parameter)
            log.warning("a harness asks for `%s`, but the run's own sampling applies", parameter)
        return [await answer(chat, partial(on_text, 0) if on_text else None)]


def _format_instruction(response_format: object) -> str:
    """Sampling can't be held to a format, since the trainer needs the model's own probabilities.
    But a harness will score the format, so the model must be told of it."""
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            text = json.dumps(schema, ensure_ascii=False)
            return f"Reply with nothing but JSON that fits this JSON Schema: {text}"
        case {"type": "json_object" | "json_schema"}:
            return "Reply with nothing but a JSON object."
    return ""
