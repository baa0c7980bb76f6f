"""Calls an OpenAI-compatible endpoint, and tells a lost reply from a lost endpoint."""

import math
import re
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from orchestrator.errors import InputError, RunError
from orchestrator.inference.engine import ContextLimitError, ReplyError
from orchestrator.runtime.http import HttpClient, HttpError, RetryRule, read_api_key
from orchestrator.runtime.retries import Backoff, pause, retry

RETRIES = 5
"""Retries after a 429 do not count."""
FIRST_DELAY_S, MAX_DELAY_S = 0.1, 8.0
RETRY_WINDOW_S = 300.0
"""No retry begins later than this after the first try."""
PROBE_S = 10.0
MAX_LOST_IN_A_ROW = 32

_CONTEXT_LIMIT = re.compile(
    r"context[ _](length|window|size)|maximum model length|prompt is too long|`inputs` tokens"
    r"|maximum prompt length|exceeds the maximum number of tokens"
)
_RATE_LIMIT = re.compile(r"rate[ _]limit|tokens per (min|hour|day)")
_UNSUPPORTED = re.compile(r"unsupported|not support|unknown|unrecognized|not permitted")
_NOT_BOTH = re.compile(r"temperature\W+and\W+top_p\W+cannot both")
_PARAMETER = re.compile(r"\b(max_tokens|seed|temperature|top_p|stop|chat_template_kwargs)\b")
_NEUTRAL_AT_ONE = ("temperature", "top_p")

Result = TypeVar("Result")


class _Http(HttpClient):
    def error_code(self, body: bytearray) -> str:
        """Most servers report these errors only in prose, so this gives them codes."""
        text = body[:4096].decode(errors="replace").lower()
        if _RATE_LIMIT.search(text):
            return super().error_code(body) or "rate_limit_exceeded"
        if _CONTEXT_LIMIT.search(text):
            return "context_length_exceeded"
        if "max_completion_tokens" in text:
            return "unsupported_max_tokens"
        if _NOT_BOTH.search(text):
            return "unsupported_top_p"
        if _UNSUPPORTED.search(text) and (parameter := _PARAMETER.search(text)):
            return f"unsupported_{parameter[0]}"
        return super().error_code(body)


class OpenAIClient:
    """Retries requests, and drops optional parameters that the endpoint does not support.

    It raises `ReplyError` when one reply is lost, and `RunError` when the whole endpoint is."""

    def __init__(self, url: str, key_env: str | None, connections: int, timeout_s: float) -> None:
        key = read_api_key(key_env)
        self._http, self._prober = _Http(url, connections, key), _Http(url, 1, key)
        self._key_env, self._timeout_s = key_env, timeout_s
        self._unsupported: set[str] = set()
        self._answered_at = self._wait_until = 0.0
        self._lost_in_a_row = 0

    async def start(self) -> None:
        """Raises `InputError` if the endpoint cannot be reached. It need not list its models."""
        try:
            retries = RetryRule(_is_outage, times=2, first_delay_s=FIRST_DELAY_S)
            await self._prober.request("GET", "/models", timeout_s=PROBE_S, retries=retries)
        except HttpError as error:
            if error.status == 401 or _is_outage(error):
                raise InputError(self._with_advice(error)) from None

    async def complete(self, body: dict[str, Any], read: Callable[[Any], Result]) -> Result:
        """`read` parses the reply. If it raises `ValueError`, the request is retried."""
        began, failures, sent = time.monotonic(), 0, body
        backoff = Backoff(math.inf, FIRST_DELAY_S, MAX_DELAY_S)

        async def attempt() -> Result:
            nonlocal sent
            await pause(self._wait_until - time.monotonic())
            sent = self._without_unsupported(body)
            return await self._try(sent, read)

        async def pause_after(error: HttpError) -> float | None:
            nonlocal failures
            refused = error.code.removeprefix("unsupported_")
            if error.status in (400, 422) and refused in _optional_parameters(sent):
                self._unsupported.add(refused)
                return 0.0
            if error.status == 403 and not await self._forbids_all(body["model"]):
                raise ReplyError(_with_reason(error)) from None
            self._raise_if_final(error, body["model"])
            failures += error.status != 429
            if failures > RETRIES or time.monotonic() + error.wait_s > began + RETRY_WINDOW_S:
                await self._give_up(error, began)
            self._wait_until = max(self._wait_until, time.monotonic() + error.wait_s)
            return backoff.next_pause(error.wait_s)

        return await retry(attempt, HttpError, pause_after)

    async def close(self) -> None:
        await self._http.close()
        await self._prober.close()

    def _without_unsupported(self, body: dict[str, Any]) -> dict[str, Any]:
        left_out = self._unsupported & _optional_parameters(body)
        sent = {key: value for key, value in body.items() if key not in left_out}
        if "max_tokens" in left_out:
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

    async def _forbids_all(self, model: str) -> bool:
        """Tells a 403 for the key from one for a single prompt that a filter has flagged."""
        greeting = {"model": model, "messages": [{"role": "user", "content": "Hello"}]}
        body = self._without_unsupported(greeting | {"max_tokens": 16})
        try:
            await self._http.request("POST", "/chat/completions", body, timeout_s=self._timeout_s)
        except HttpError as error:
            return error.status in (401, 403)
        return False

    def _raise_if_final(self, error: HttpError, model: str) -> None:
        status, code = error.status, error.code
        if status in (400, 413, 422) and code == "context_length_exceeded":
            raise ContextLimitError(str(error))
        if status in (401, 402, 403) or code == "insufficient_quota":
            raise RunError(self._with_advice(error))
        if status in (404, 405) or 300 <= status < 400 or code == "model_not_found":
            raise RunError(
                f"{error}; check that topology.url is right and ends in /v1, and that it serves "
                f"`{model}` (model.base)"
            )
        # Some providers answer 413 when a plan's tokens for the minute are used up.
        if 400 <= status < 500 and status not in (408, 409, 413, 429):
            refused = code.removeprefix("unsupported_")
            advice = f"; set evaluation.{refused} to 1" if refused in _NEUTRAL_AT_ONE else ""
            raise ReplyError(_with_reason(error) + advice)

    async def _give_up(self, error: HttpError, began: float) -> NoReturn:
        self._lost_in_a_row += 1
        if error.wait_s > RETRY_WINDOW_S:
            raise RunError(f"{error}, and asks for a wait of {error.wait_s:.0f} s; try again later")
        is_hopeless = error.status == 429 or self._lost_in_a_row >= MAX_LOST_IN_A_ROW
        if error.kind == "unreachable" or (is_hopeless and self._answered_at < began):
            raise RunError(self._with_advice(error))
        try:
            await self.start()
        except InputError as outage:
            raise RunError(str(outage)) from None
        raise ReplyError(_with_reason(error), is_transient=True)

    def _with_advice(self, error: HttpError) -> str:
        if error.status in (402, 429):
            return f"{error}; check the account's limits, or lower rollout.concurrency"
        if error.status not in (401, 403):
            return f"{error}; check topology.url, and that the server is up"
        if self._key_env:
            return f"{error}; check the key in {self._key_env}"
        return f"{error}; name the variable that holds its key in topology.api_key_env"


def _optional_parameters(body: dict[str, Any]) -> set[str]:
    """The parameters that a request can do without, or send under another name."""
    neutral = {key for key in _NEUTRAL_AT_ONE if body.get(key) == 1}
    return neutral | ({"max_tokens", "seed"} & body.keys())


def _with_reason(error: HttpError) -> str:
    return f"{error}: {error.server_message.rstrip('.')}" if error.server_message else str(error)


def _is_outage(error: HttpError) -> bool:
    return error.kind in ("unreachable", "timeout", "broken") or error.status in (502, 503, 504)
