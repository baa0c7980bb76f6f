"""The judge grader's HTTP client. It is a separate module because HTTP is slow to import."""

from typing import Any

from orchestrator.errors import InputError, NoScoreError, OutageError
from orchestrator.records import Message
from orchestrator.redaction import redact_data
from orchestrator.runtime.http import HttpClient, HttpError, RetryRule, read_api_key

PROBE_DEADLINE_S = 10.0
MAX_REPLY_BYTES = 4 * 2**20
CONTENT_REFUSED_STATUSES = (400, 403, 413, 422)


def _is_transient(error: HttpError) -> bool:
    if error.kind == "status":
        return error.status in (408, 429) or (error.status >= 500 and error.status != 501)
    return error.kind != "too_large"


RETRIES = RetryRule(_is_transient, first_delay_s=0.5, max_sleep_s=120.0)


class JudgeClient:
    def __init__(
        self, url: str, model: str, api_key_env: str | None, concurrency: int, timeout_s: float
    ) -> None:
        self.http = HttpClient(url, concurrency, read_api_key(api_key_env), MAX_REPLY_BYTES)
        self._model, self._api_key_env, self._timeout_s = model, api_key_env, timeout_s

    async def require_reachable(self) -> None:
        try:
            await self._probe()
        except HttpError as error:
            if error.status == 429:
                return  # it is up, and has accepted the key
            if error.status in (401, 403):
                variable = self._api_key_env
                fix = f"check the key in {variable}" if variable else "set `api_key_env`"
            elif error.kind == "unreachable":
                fix = "start it, or correct `url`"
            else:
                fix = "check `model`, and that `url` ends in /v1"
            raise InputError(f"the judge at {error}; {fix}") from None

    async def complete(self, messages: list[Message], max_tokens: int) -> str:
        """Returns the text of the judge's answer."""
        try:
            return _response_text(await self._ask(messages, max_tokens, RETRIES))
        except HttpError as error:
            # A reply can be too long for the judge, or be refused by its filter.
            failure = NoScoreError if error.status in CONTENT_REFUSED_STATUSES else OutageError
            raise failure(f"the judge at {error}") from None

    async def _probe(self) -> None:
        retries = RetryRule(lambda error: error.status != 429 and _is_transient(error), times=1)
        try:
            await self.http.request("GET", "/models", timeout_s=PROBE_DEADLINE_S, retries=retries)
        except HttpError as error:
            if error.kind not in ("status", "malformed", "too_large") or error.status == 429:
                raise
            # Some servers have no list of models, and some keys may not read it.
            await self._ask([{"role": "user", "content": "Say yes."}], 1, retries)

    async def _ask(self, messages: list[Message], max_tokens: int, retries: RetryRule) -> Any:
        body = {
            "model": self._model,
            "messages": redact_data(messages),
            "temperature": 0,
            "max_tokens": max_tokens,
        }
        return await self.http.request(
            "POST", "/chat/completions", body, timeout_s=self._timeout_s, retries=retries
        )


def _response_text(answer: object) -> str:
    match answer:
        case {"choices": [{"finish_reason": "length"}, *_]}:
            raise NoScoreError("the judge's answer was cut off; raise its `max_tokens`")
        case {"choices": [{"finish_reason": "content_filter"}, *_]}:
            raise NoScoreError("the judge's answer was stopped by its content filter")
        case {"choices": [{"message": {"content": str(text)}}, *_]}:
            return text
    raise NoScoreError("the judge's answer has no text")
