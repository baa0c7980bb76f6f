"""Reads why an endpoint refused a request, and adapts the parameters that it does not take.

Providers agree on neither statuses nor codes, so most causes can only be told from their words.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from orchestrator.runtime.http import HttpClient

RATE_LIMIT = "rate_limit_exceeded"
NO_CREDIT = "insufficient_quota"
BAD_KEY = "invalid_api_key"
FULL_CONTEXT = "context_length_exceeded"
OUTPUT_LIMIT = "output_limit_reached"
NO_IMAGES = "images_not_supported"
NOT_BOTH = "temperature_with_top_p"
GREEDY_TOP_P = "top_p_with_greedy"
UNSUPPORTED = "unsupported_"

MAX_READ_CHARACTERS = 4096
MAX_WRAPPERS = 8

_CAUSES = {
    NO_CREDIT: r"insufficient_quota|credit balance is too low",
    RATE_LIMIT: r"rate[ _]limit|tokens per (min|hour|day)",
    BAD_KEY: r"pass a valid api key|incorrect api key",
    FULL_CONTEXT: r"context[ _](length|window|size)|maximum (model|prompt) length|`inputs` tokens"
    r"|prompt is too long|exceeds the maximum number of tokens",
    OUTPUT_LIMIT: r"max_tokens or model output limit was reached",
    f"{UNSUPPORTED}max_tokens": r"use \W?max_completion_tokens|unsupported parameter\W+max_tokens",
    NOT_BOTH: r"temperature\W+and\W+top_p\W+cannot both",
    GREEDY_TOP_P: r"top_p must be 1 when using greedy",
    NO_IMAGES: r"not an? (multi-?modal|vision)|at most 0 image|content\W+must be a string"
    r"|(not support|n't support|cannot (see|read)|found that support|required for|unknown variant)"
    r"\W+(images?(_url)?|vision|multi-?modal)\b(?! (format|type|size))"
    r"|(images?(_url)?|vision|multi-?modal)( inputs?| content)?\W+(is |are )?(not|only) supported",
}
_IS_UNSUPPORTED = re.compile(
    r"unsupported|not support|unknown|unrecognized|not permitted|not allowed|deprecated"
    r"|only be set|only \S+ is allowed|or unset|array too long"
)
_PARAMETER = re.compile(r"\b(seed|temperature|top_p|stop)\b")
_OPTIONAL = ("seed", "stop", "temperature", "top_p")


class ProviderHttpClient(HttpClient):
    """Knows the forms that providers give their errors."""

    def error_code(self, body: bytearray) -> str:
        own = super().error_code(body)
        text = f"{own} {self.error_reason(body)[:MAX_READ_CHARACTERS]}".lower()
        for code, words in _CAUSES.items():
            if re.search(words, text):
                return code
        if _IS_UNSUPPORTED.search(text) and (parameter := _PARAMETER.search(text)):
            return UNSUPPORTED + parameter[0]
        return own

    def error_reason(self, body: bytearray) -> str:
        return _reason(body.decode(errors="replace"), MAX_WRAPPERS)


def _reason(value: Any, depth: int) -> str:
    """Leaves out the parts of an error that repeat the request, which may say anything."""
    match value if depth else None:
        case str(text):
            try:
                decoded = json.loads(text)
            except (ValueError, RecursionError):
                return "" if text.lstrip().startswith("<") else text  # a proxy's web page
            return _reason(decoded, depth - 1)
        case list(errors):
            return "; ".join(filter(None, (_reason(each, depth - 1) for each in errors)))
        case {"loc": list(place), "msg": str(message)}:  # from Pydantic, as at Mistral
            return f"{'.'.join(map(str, place))}: {message}"
        case {"message": str(message), "metadata": {"raw": raw}}:  # OpenRouter quotes its provider
            return f"{message}: {_reason(raw, depth - 1)}"
        case dict(fields):
            inner = (fields.get(key) for key in ("error", "message", "detail"))
            return next(filter(None, (_reason(each, depth - 1) for each in inner)), "")
    return ""


def adapted(
    body: dict[str, Any], refusals: Collection[str], kept: Collection[str]
) -> dict[str, Any]:
    """Returns the request for an endpoint that has given the error codes in `refusals`. The fields
    in `kept` are the user's own, and stay as they are."""
    sent = {
        key: value
        for key, value in body.items()
        if key in kept or key not in _OPTIONAL or UNSUPPORTED + key not in refusals
    }
    if f"{UNSUPPORTED}max_tokens" in refusals and "max_tokens" in sent:
        sent["max_completion_tokens"] = sent.pop("max_tokens")
    if GREEDY_TOP_P in refusals and sent.get("temperature") == 0 and "top_p" not in kept:
        sent["top_p"] = 1
    if NOT_BOTH in refusals and {"temperature", "top_p"} <= sent.keys():
        only_top_p_matters = sent["temperature"] == 1 and sent["top_p"] != 1
        spare = "temperature" if only_top_p_matters or "top_p" in kept else "top_p"
        if spare not in kept:
            del sent[spare]
    return sent


def dropped_settings(body: dict[str, Any], sent: dict[str, Any]) -> dict[str, float]:
    """The settings of `body` that `sent` lacks, where that changes what is sampled."""
    is_greedy = sent.get("temperature") == 0
    keys = () if is_greedy else ("temperature", "top_p")
    return {key: body[key] for key in keys if key not in sent and body.get(key, 1) != 1}
