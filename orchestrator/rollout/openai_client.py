"""Asks an OpenAI-compatible endpoint, and tells a lost reply from a lost endpoint."""

import asyncio
import random
import re
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from orchestrator.errors import InputError, RunError
from orchestrator.heartbeat import expected
from orchestrator.http import HttpClient, HttpError, Retries, read_key
from orchestrator.rollout.policy import NoRoomError, ReplyError

RETRIES = 5
"""Not counting those after a 429."""
FIRST_DELAY_S, MAX_DELAY_S = 0.1, 8.0
PATIENCE_S = 300.0
"""No try begins later than this after the first."""
PROBE_S = 10.0
MAX_LOST_IN_A_ROW = 32

_NO_ROOM = re.compile(
    r"context[ _](length|window|size)|maximum model length|prompt is too long|`inputs` tokens"
)
_REFUSAL = re.compile(r"unsupported|not support|unknown|unrecognized|not permitted")
_PARAMETER = re.compile(r"\b(max_tokens|seed|temperature|top_p|stop|chat_template_kwargs)\b")

Result = TypeVar("Result")


class _Http(HttpClient):
    def error_code(self, body: bytearray) -> str:
        """Most servers say these things only in prose, which is read but never shown."""
        text = body[:4096].decode(errors="replace").lower()
        if _NO_ROOM.search(text):
            return "context_length_exceeded"
        if "max_completion_tokens" in text:
            return "unsupported_max_tokens"
        if _REFUSAL.search(text) and (parameter := _PARAMETER.search(text)):
            return f"unsupported_{parameter[0]}"
        return super().error_code(body)


class OpenAIClient:
    def __init__(self, url: str, key_env: str | None, connections: int, timeout_s: float) -> None:
        key = read_key(key_env)
        self._http, self._prober = _Http(url, connections, key), _Http(url, 1, key)
        self._key_env, self._timeout_s = key_env, timeout_s
        self._refused: set[str] = set()
        self._answered_at = self._calm_until = 0.0
        self._lost_in_a_row = 0

    async def start(self) -> None:
        """Raises `InputError` if the endpoint is not there. It need not list its models."""
        try:
            retries = Retries(_is_outage, times=2, first_delay_s=FIRST_DELAY_S)
            await self._prober.request("GET", "/models", timeout_s=PROBE_S, retries=retries)
        except HttpError as error:
            if error.status == 401 or _is_outage(error):
                raise InputError(self._advice(error)) from None

    async def complete(self, body: dict[str, Any], read: Callable[[Any], Result]) -> Result:
        """`read` raises `ValueError` for a garbled reply, which is asked for again."""
        began, failures, ceiling_s = time.monotonic(), 0, FIRST_DELAY_S
        while True:
            await _pause(self._calm_until - time.monotonic())
            sent = self._adapted(body)
            try:
                return await self._try(sent, read)
            except HttpError as error:
                refused = error.code.removeprefix("unsupported_")
                if error.status in (400, 422) and refused in {"max_tokens", "seed"} & sent.keys():
                    self._refused.add(refused)
                    continue
                self._raise_if_final(error, body["model"])
                failures += error.status != 429
                if failures > RETRIES or time.monotonic() + error.wait_s > began + PATIENCE_S:
                    await self._give_up(error, began)
                self._calm_until = max(self._calm_until, time.monotonic() + error.wait_s)
                await _pause(error.wait_s + random.uniform(0, ceiling_s))
                ceiling_s = min(2 * ceiling_s, MAX_DELAY_S)

    async def close(self) -> None:
        await self._http.close()
        await self._prober.close()

    def _adapted(self, body: dict[str, Any]) -> dict[str, Any]:
        sent = {key: value for key, value in body.items() if key not in self._refused}
        if "max_tokens" in self._refused & body.keys():
            sent["max_completion_tokens"] = body["max_tokens"]
        return sent

    async def _try(self, body: dict[str, Any], read: Callable[[Any], Result]) -> Result:
        path = "/chat/completions"
        reply = await self._http.request("POST", path, body, timeout_s=self._timeout_s)
        try:
            result = read(reply)
        except ValueError:
            message = f"{self._http.url}{path} sent a reply that is no chat completion"
            raise HttpError("malformed", message) from None
        self._answered_at, self._lost_in_a_row = time.monotonic(), 0
        return result

    def _raise_if_final(self, error: HttpError, model: str) -> None:
        status, code = error.status, error.code
        if status == 413 or (code == "context_length_exceeded" and status != 429):
            raise NoRoomError(str(error))
        if status in (401, 402, 403) or code == "insufficient_quota":
            raise RunError(self._advice(error))
        if status in (404, 405) or 300 <= status < 400 or code == "model_not_found":
            raise RunError(
                f"{error}; check that topology.url is right and ends in /v1, and that it serves "
                f"`{model}` (model.base)"
            )
        if 400 <= status < 500 and status not in (408, 409, 429):
            raise ReplyError(str(error))

    async def _give_up(self, error: HttpError, began: float) -> NoReturn:
        self._lost_in_a_row += 1
        if error.wait_s > PATIENCE_S:
            raise RunError(f"{error}, and asks for a wait of {error.wait_s:.0f} s; try again later")
        is_hopeless = error.status == 429 or self._lost_in_a_row >= MAX_LOST_IN_A_ROW
        if error.kind == "unreachable" or (is_hopeless and self._answered_at < began):
            raise RunError(self._advice(error))
        try:
            await self.start()
        except InputError as outage:
            raise RunError(str(outage)) from None
        raise ReplyError(str(error), is_transient=True)

    def _advice(self, error: HttpError) -> str:
        if error.status in (402, 429):
            return f"{error}; check the account's limits, or lower rollout.concurrency"
        if error.status not in (401, 403):
            return f"{error}; check topology.url, and that the server is up"
        if self._key_env:
            return f"{error}; check the key in {self._key_env}"
        return f"{error}; name the variable that holds its key in topology.api_key_env"


def _is_outage(error: HttpError) -> bool:
    return error.kind in ("unreachable", "timeout", "broken") or error.status in (502, 503, 504)


async def _pause(seconds: float) -> None:
    if seconds > 0:
        with expected(seconds):
            await asyncio.sleep(seconds)
