"""Calls an OpenAI-compatible endpoint, for `engine = "openai"`, judges and teachers."""

import asyncio
import json
import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

from orchestrator.errors import InputError
from orchestrator.images.messages import images_in
from orchestrator.openai_api.image_parts import with_image_parts
from orchestrator.openai_api.refusals import (
    BAD_KEY,
    FULL_CONTEXT,
    NO_CREDIT,
    NO_IMAGES,
    OUTPUT_LIMIT,
    RATE_LIMIT,
    ProviderHttpClient,
    adapted,
    dropped_settings,
)
from orchestrator.runtime.concurrency import holding_slot, timeout_paused
from orchestrator.runtime.http import HttpError, RetryRule, read_api_key
from orchestrator.runtime.retries import Backoff, pause, retry

log = logging.getLogger(__name__)

RETRIES = 5
"""Retries after a 429 do not count."""
FIRST_DELAY_S, MAX_DELAY_S = 0.1, 8.0
RETRY_WINDOW_S = 300.0
"""No retry begins later than this after the first try."""
PROBE_S = 10.0
MAX_LOST_IN_A_ROW = 32

ROUTE = "/chat/completions"
GREETING = [{"role": "user", "content": "Say hello, and nothing else."}]
GREETING_TOKENS = 16

Result = TypeVar("Result")
Failure = Literal["too_long", "refused", "no_images", "rate_limited", "lost", "unusable"]


class EndpointError(Exception):
    """A request got no reply.

    With `too_long` and `refused`, the request is the cause. With `rate_limited` and `lost`, it may
    get one later. With `unusable`, no other request will get one either, and with `no_images`, none
    that has an image.
    """

    def __init__(self, kind: Failure, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class ConfigKeys(NamedTuple):
    """The keys that set up a client, as its messages name them."""

    url: str
    model: str
    api_key_env: str
    concurrency: str
    extra_body: str


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    api_key_env: str | None
    concurrency: int
    timeout_s: float
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    """The user's own fields, which every request has as they are."""
    max_pixels: int | None = None
    """A larger image is scaled down before it is sent."""


class OpenAIClient:
    """Retries requests, and adapts the parameters that the endpoint refuses."""

    def __init__(self, endpoint: Endpoint, keys: ConfigKeys, route: str = ROUTE) -> None:
        self.endpoint, self._keys, self._route = endpoint, keys, route
        key = read_api_key(endpoint.api_key_env)
        self._http = ProviderHttpClient(endpoint.url, endpoint.concurrency, key)
        self._prober = ProviderHttpClient(endpoint.url, 1, key)
        self._slots: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None
        self._refusals: set[str] = set()
        self._reported: set[str] = set()
        self._answered_at = self._wait_until = 0.0
        self._lost_in_a_row = 0
        self.sees_images: bool | None = None
        """None until the endpoint has answered an image, or said that it takes none."""

    async def check(self, body: dict[str, Any], read: Callable[[Any], Result]) -> Result | None:
        """Makes one real request, and raises `InputError` if it fails. A rate limit is not waited
        for, since it shows that the endpoint is up and takes the key. The result is then None."""
        try:
            await self._require_reachable()
            return await self._complete(body, read, waits_for_limits=False)
        except EndpointError as error:
            if error.kind == "rate_limited":
                log.warning("`%s` could not be tried yet: %s", self.endpoint.model, error)
                return None
            own = f" and {self._keys.extra_body}" * bool(self.endpoint.extra_body)
            advice = f"; check {self._keys.model}{own}" * (error.kind != "unusable")
            raise InputError(f"{error}{advice}") from None

    async def complete(self, body: dict[str, Any], read: Callable[[Any], Result]) -> Result:
        """Raises `EndpointError`. `read` parses the reply, and if it raises `ValueError`, the
        request is retried. The body's `messages` may have `images`."""
        loop = asyncio.get_running_loop()
        if not self._slots or self._slots[0] is not loop:
            self._slots = loop, asyncio.Semaphore(self.endpoint.concurrency)
        # The slot is held during a pause, so an overloaded server gets fewer requests, and those
        # that are queued do not use up their time to retry.
        async with holding_slot(self._slots[1]):
            return await self._complete(body, read, waits_for_limits=True)

    async def served_models(self) -> list[dict[str, Any]]:
        """Returns the card of each model that the endpoint lists, if it lists any. Raises
        `InputError` if it is down or refuses the key."""
        try:
            reply = await self._list_models()
        except HttpError as error:
            if _is_outage(error) or _is_about_key(error):
                raise InputError(str(self._unusable(error))) from None
            return []
        cards = reply.get("data") if isinstance(reply, dict) else None
        return [each for each in cards if isinstance(each, dict)] if isinstance(cards, list) else []

    def dropped_settings(self, body: dict[str, Any]) -> dict[str, float]:
        """The sampling settings of this request that the endpoint is known to go without."""
        return dropped_settings(body, self._request(body, self._refusals))

    def redact(self, text: str) -> str:
        return self._http.redact(text)

    async def close(self) -> None:
        await self._http.close()
        await self._prober.close()

    async def _complete(
        self, body: dict[str, Any], read: Callable[[Any], Result], waits_for_limits: bool
    ) -> Result:
        if has_images := bool(images_in(messages := body.get("messages", ()))):
            parts = await asyncio.to_thread(with_image_parts, messages, self.endpoint.max_pixels)
            body = body | {"messages": parts}
        began, failures, sent = time.monotonic(), 0, body
        backoff = Backoff(math.inf, FIRST_DELAY_S, MAX_DELAY_S)
        # An error may only seem to be about a parameter, as when a tool's argument has its name.
        # So other requests adapt only once this one has been answered.
        refusals: set[str] = set()

        async def attempt() -> Result:
            nonlocal sent
            with timeout_paused():
                await pause(self._wait_until - time.monotonic())
            sent = self._request(body, self._refusals | refusals)
            reply = await self._post(self._route, sent)
            self._refusals |= refusals
            if has_images:
                self.sees_images = True
            self._report(dropped_settings(body, sent))
            return self._read(reply, read)

        async def pause_after(error: HttpError) -> float:
            nonlocal failures
            if has_images and error.code == NO_IMAGES and not self.sees_images:
                self.sees_images = False
                advice = f"choose a model that sees images in {self._keys.model}"
                raise EndpointError("no_images", f"{_with_reason(error)}; {advice}")
            if error.status in (400, 422):
                known = self._refusals | refusals
                if self._request(body, known | {error.code}) != self._request(body, known):
                    refusals.add(error.code)
                if self._request(body, self._refusals | refusals) != sent:
                    return 0.0
            await self._raise_if_final(error)
            if _is_rate_limit(error) and not waits_for_limits:
                raise EndpointError("rate_limited", _with_reason(error))
            failures += error.status != 429
            if failures > RETRIES or time.monotonic() + error.wait_s > began + RETRY_WINDOW_S:
                await self._give_up(error, began)
            self._wait_until = max(self._wait_until, time.monotonic() + error.wait_s)
            with timeout_paused():
                await pause(backoff.next_pause(error.wait_s) or 0.0)
            return 0.0

        return await retry(attempt, HttpError, pause_after)

    def _request(self, body: dict[str, Any], refusals: set[str]) -> dict[str, Any]:
        model, extra = self.endpoint.model, self.endpoint.extra_body
        return adapted({"model": model, **body, **extra}, refusals, kept=extra)

    async def _post(self, route: str, body: dict[str, Any]) -> Any:
        try:
            reply = await self._http.request("POST", route, body, timeout_s=self.endpoint.timeout_s)
        except HttpError as error:
            if error.code == OUTPUT_LIMIT:
                return _cut_off_while_thinking(body)
            raise
        match reply:  # OpenRouter has sent its status by the time that its provider fails
            case {"error": {"code": int(status)}} if not reply.get("choices") and status >= 400:
                raise self._http.status_error(route, status, bytearray(json.dumps(reply).encode()))
        return reply

    def _read(self, reply: Any, read: Callable[[Any], Result]) -> Result:
        try:
            result = read(reply)
        except ValueError:
            wanted = "is no chat completion" if self._route == ROUTE else "lacks what was asked for"
            message = f"{self._http.url}{self._route} sent a reply that {wanted}"
            raise HttpError("malformed", message) from None
        self._answered_at, self._lost_in_a_row = time.monotonic(), 0
        return result

    def _report(self, dropped: dict[str, float]) -> None:
        for key in sorted(dropped.keys() - self._reported):
            self._reported.add(key)
            log.warning(
                "`%s` refuses %s = %g, so it samples with its own default instead",
                self.endpoint.model,
                key,
                dropped[key],
            )

    async def _require_reachable(self) -> None:
        """Any answer will do, since some servers list no models, and some keys may not ask."""
        try:
            await self._list_models()
        except HttpError as error:
            if _is_outage(error):
                raise self._unusable(error) from None

    async def _list_models(self) -> Any:
        retries = RetryRule(_is_outage, times=2, first_delay_s=FIRST_DELAY_S)
        return await self._prober.request("GET", "/models", timeout_s=PROBE_S, retries=retries)

    async def _raise_if_final(self, error: HttpError) -> None:
        status, code = error.status, error.code
        if status in (400, 413, 422) and code == FULL_CONTEXT:
            raise EndpointError("too_long", _with_reason(error))
        if status == 403 and not await self._forbids_all():
            raise EndpointError("refused", _with_reason(error))
        is_about_account = _is_about_key(error) or status == 402 or code == NO_CREDIT
        if is_about_account or _is_not_found(error) or error.wait_s > RETRY_WINDOW_S:
            raise self._unusable(error)
        if 400 <= status < 500 and status not in (408, 409) and not _is_rate_limit(error):
            raise EndpointError("refused", _with_reason(error))

    async def _forbids_all(self) -> bool:
        """Tells a 403 for the key from one for a single prompt that a filter has flagged."""
        greeting = {"messages": GREETING, "max_tokens": GREETING_TOKENS}
        try:
            await self._post(ROUTE, self._request(greeting, self._refusals))
        except HttpError as error:
            return _is_about_key(error)
        return False

    async def _give_up(self, error: HttpError, began: float) -> NoReturn:
        self._lost_in_a_row += 1
        is_hopeless = error.status == 429 or self._lost_in_a_row >= MAX_LOST_IN_A_ROW
        if error.kind == "unreachable" or (is_hopeless and self._answered_at < began):
            raise self._unusable(error)
        await self._require_reachable()
        raise EndpointError("lost", _with_reason(error))

    def _unusable(self, error: HttpError) -> EndpointError:
        keys, variable = self._keys, self.endpoint.api_key_env
        if error.wait_s > RETRY_WINDOW_S:
            advice = f"it asks for a wait of {error.wait_s:.0f} s, so try again later"
        elif error.status == 402 or error.code == NO_CREDIT:
            advice = "check the account's limits and its credit"
        elif _is_rate_limit(error):
            advice = f"check the account's limits, or lower {keys.concurrency}"
        elif _is_about_key(error) and variable:
            advice = f"check the key in {variable}"
        elif _is_about_key(error):
            advice = f"name the variable that holds its key in {keys.api_key_env}"
        elif _is_not_found(error):
            advice = (
                f"check that {keys.url} is right and ends in /v1, and that it serves "
                f"`{self.endpoint.model}` ({keys.model})"
            )
        else:
            advice = f"check {keys.url}, and that the server is up"
        return EndpointError("unusable", f"{_with_reason(error)}; {advice}")


def _cut_off_while_thinking(body: dict[str, Any]) -> dict[str, Any]:
    """OpenAI may answer 400 where a model's hidden thinking took all of its tokens. This is the
    completion that it sends at other times."""
    tokens = body.get("max_completion_tokens") or body.get("max_tokens") or 1
    return {
        "choices": [{"message": {"content": ""}, "finish_reason": "length"}],
        "usage": {
            "completion_tokens": tokens,
            "completion_tokens_details": {"reasoning_tokens": tokens},
        },
    }


def _with_reason(error: HttpError) -> str:
    return f"{error}: {error.server_message.rstrip('.')}" if error.server_message else str(error)


def _is_outage(error: HttpError) -> bool:
    return error.kind in ("unreachable", "timeout", "broken") or error.status in (502, 503, 504)


def _is_rate_limit(error: HttpError) -> bool:
    """Groq answers 413 when a request needs more tokens than a plan allows in a minute."""
    return error.status == 429 or (error.status == 413 and error.code == RATE_LIMIT)


def _is_about_key(error: HttpError) -> bool:
    return error.status in (401, 403) or error.code == BAD_KEY


def _is_not_found(error: HttpError) -> bool:
    status = error.status
    return status in (404, 405) or 300 <= status < 400 or error.code == "model_not_found"
