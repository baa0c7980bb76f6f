"""vLLM's HTTP API: the requests, the checks on each reply, and what failures mean.

vLLM ignores fields that it does not know, and answers 200 to much that went wrong, so each reply is
checked against its request."""

import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from orchestrator.errors import RunError
from orchestrator.inference.engine import Sample, SamplingParams
from orchestrator.inference.server import ServerGoneError
from orchestrator.records import FinishReason
from orchestrator.runtime.http import NO_RETRIES, HttpClient, HttpError, RetryRule

HEALTH_TIMEOUT_S = 30.0
CONTROL_CONNECTIONS = 4

COMPLETIONS, GENERATE = "/v1/completions", "/inference/v1/generate"
UPLOAD, IMAGE_NOT_FOUND = "/images", "image_not_found"
"""A route of `rlrun serve`, and its error code for an image that it does not have."""
_CACHE_MISS = "Cache miss for image"

_RETRY_BROKEN_CONNECTION = RetryRule(lambda error: error.kind == "broken", times=1)

_TOKEN_COUNTS = re.compile(r"^vllm:(?:generation|prompt)_tokens_total\b.*$", re.MULTILINE)
_LORA_SETTINGS = "start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
_DEV_SETTINGS = "it must be a supported vLLM, started with VLLM_SERVER_DEV_MODE=1"

LOGPROB_FLOOR = -9999.0
LOGPROB_ROUNDING = 1e-3
# A seed is a signed 64-bit number, and -1 stands for none.
SEEDS = 2**63


class NoRouteError(RunError):
    """The server was started without this endpoint."""


class MissingImageError(RunError):
    """The server lacks an image that the request named by its hash."""


class VllmApi:
    def __init__(
        self, url: str, key: str, connections: int, timeout_s: float, is_direct: bool = False
    ) -> None:
        root = url.rstrip("/").removesuffix("/v1")
        self._sampling = HttpClient(root, connections, key, is_direct=is_direct)
        # Separate pools, so that neither an update nor a health check queues behind samples.
        self._control = HttpClient(root, CONTROL_CONNECTIONS, key, is_direct=is_direct)
        self._monitor = HttpClient(root, 1, key, is_direct=is_direct)
        self._timeout_s = timeout_s
        self.url = self._control.url

    async def complete(self, body: object, path: str = COMPLETIONS) -> Any:
        try:
            return await self._sampling.request(
                "POST",
                path,
                body,
                timeout_s=self._timeout_s,
                retries=_RETRY_BROKEN_CONNECTION,
            )
        except HttpError as error:
            # Chain the server's own message, by which an out-of-memory error is recognized.
            raise await self._explained(error, path) from RuntimeError(error.server_message)

    async def get(self, path: str, field: str) -> Any:
        reply = await self._call("GET", path, None, HEALTH_TIMEOUT_S, _RETRY_BROKEN_CONNECTION)
        return reply.get(field) if isinstance(reply, dict) else None

    async def post(self, path: str, body: object = None, timeout_s: float | None = None) -> Any:
        return await self._call("POST", path, body, timeout_s or self._timeout_s, NO_RETRIES)

    async def is_alive(self) -> bool:
        """A server that is alive may still be asleep or paused."""
        try:
            await self._control.request(
                "GET", "/health", timeout_s=HEALTH_TIMEOUT_S, retries=_RETRY_BROKEN_CONNECTION
            )
        except HttpError:
            return False
        return True

    async def has_shut_down(self, timeout_s: float) -> bool:
        try:
            await self._monitor.request("GET", "/health", timeout_s=timeout_s, may_be_text=True)
        except HttpError as error:
            return error.kind == "unreachable" or error.status == 503
        return False

    async def token_counts(self, timeout_s: float) -> list[str]:
        text = await self._monitor.request("GET", "/metrics", timeout_s=timeout_s, may_be_text=True)
        return _TOKEN_COUNTS.findall(str(text))

    async def is_halted(self) -> bool:
        """Whether it is asleep or paused. A server that lacks this route cannot be either."""
        try:
            return bool(await self.get("/is_sleeping", "is_sleeping"))
        except NoRouteError:
            return False

    async def load_adapter(self, name: str, folder: Path, replaces: str | None = None) -> None:
        """vLLM samples from several adapters at once, and ignores `replaces`. It lets `rlrun serve`
        move the replies under way to the new adapter, and so not wait for them."""
        body = {"lora_name": name, "lora_path": str(folder), "replaces": replaces}
        await self.post("/v1/load_lora_adapter", body)
        match await self.get("/v1/models", "data"):
            case [*cards] if any(isinstance(c, dict) and c.get("id") == name for c in cards):
                return
        raise RunError(f"{self.url} does not list the adapter that it was given, from {folder}")

    async def unload_adapter(self, name: str) -> None:
        """A failure is harmless here, and the next sample will find out if the server is gone."""
        with suppress(RunError):
            await self.post("/v1/unload_lora_adapter", {"lora_name": name}, HEALTH_TIMEOUT_S)

    async def close(self) -> None:
        await self._sampling.close()
        await self._control.close()
        await self._monitor.close()

    async def _call(
        self, method: str, path: str, body: object, timeout_s: float, retries: RetryRule
    ) -> Any:
        try:
            return await self._control.request(
                method, path, body, timeout_s=timeout_s, retries=retries, may_be_text=True
            )
        except HttpError as error:
            raise await self._explained(error, path) from None

    async def _explained(self, error: HttpError, path: str) -> RunError:
        message = f"the sampling server failed: {error}" + (
            f": {error.server_message}" if error.server_message else ""
        )
        if error.code == IMAGE_NOT_FOUND or _CACHE_MISS in error.server_message:
            return MissingImageError(message)
        if error.kind in ("unreachable", "timeout", "broken") or error.status == 503:
            return ServerGoneError(message)
        # The requests under way when vLLM's engine dies get a plain 500.
        if error.status >= 500 and not await self.is_alive():
            return ServerGoneError(message)
        if path == GENERATE and error.status in (403, 404):
            return RunError(f"{message}; for images, vLLM must be started with --enable-scale-out")
        if error.status in (401, 403):
            return RunError(f"{message}; name its key's variable in topology.api_key_env")
        if error.status == 404 and not (error.server_message and path == COMPLETIONS):
            fix = "check topology.url" if path.startswith("/v1/") else _DEV_SETTINGS
            return NoRouteError(f"{message}; {_LORA_SETTINGS if 'lora' in path else fix}")
        return RunError(message)


@dataclass(frozen=True, slots=True)
class ServedVersion:
    """One version of the weights, as the server knows it."""

    model: str
    """The base model's name, or an adapter's."""
    label: str | None
    """The server's label for its full weights, if we gave it one."""
    version: int


class _Logprobs(BaseModel, strict=True):
    token_logprobs: list[float]


class _Span(BaseModel, strict=True):
    version: str


class _Choice(BaseModel, strict=True):
    prompt_token_ids: list[int]
    token_ids: list[NonNegativeInt]
    logprobs: _Logprobs
    finish_reason: str
    weight_versions: list[_Span] | None = None


class _Completion(BaseModel, strict=True):
    model: str
    choices: list[_Choice] = Field(min_length=1, max_length=1)


def completion_request(
    served: ServedVersion, prompt: Sequence[int], params: SamplingParams
) -> dict[str, Any]:
    return {
        "model": served.model,
        # Replies that continue across an update keep older keys and values in the prefix cache.
        "cache_salt": served.label,
        "prompt": list(prompt),
        "max_tokens": params.max_new_tokens,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "seed": params.seed % SEEDS,
        "stop": list(params.stop),
        "stop_token_ids": sorted(params.stop_token_ids),
        "ignore_eos": True,  # only the ids above end a reply
        "skip_special_tokens": False,  # a stop string may be one
        "spaces_between_special_tokens": False,
        "logprobs": 0,
        "return_token_ids": True,
        "return_weight_versions": True,
        # Left out, each would come from the server's defaults.
        "top_k": 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": False,
    }


def generate_request(
    completion: dict[str, Any], token_ids: list[int], content_parts: list[dict[str, str]]
) -> dict[str, Any]:
    """Rewrites a `completion_request` for the route that takes images."""
    outer = ("model", "cache_salt", "return_token_ids", "return_weight_versions")
    sampling = {key: each for key, each in completion.items() if key not in (*outer, "prompt")}
    return {key: completion[key] for key in outer} | {
        "token_ids": token_ids,
        "content_parts": content_parts,
        "sampling_params": sampling,
    }


def as_completion(reply: Any) -> Any:
    """Rewrites a reply of that route. `read_sample` names any field that it lacks."""
    match reply:
        case {"choices": [{"logprobs": {"content": [*tokens]}} as choice]}:
            values = [each.get("logprob") if isinstance(each, dict) else None for each in tokens]
            moved = {"prompt_token_ids": reply.get("prompt_token_ids")}
            return reply | {
                "choices": [{**choice, **moved, "logprobs": {"token_logprobs": values}}]
            }
    return reply


def was_aborted(reply: Any) -> bool:
    match reply:
        case {"choices": [{"finish_reason": "abort"}]}:
            return True
    return False


def read_sample(
    reply: Any,
    served: ServedVersion,
    prompt: Sequence[int],
    params: SamplingParams,
    later_labels: Collection[str] = (),
) -> Sample:
    """`served` is what the server had when the request was sent, and so the oldest weights that the
    reply can depend on. `later_labels` are those of the updates since."""
    try:
        completion = _Completion.model_validate(reply)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"])) or "body"
        raise _unusable(f"has no valid `{field}`; is the server a supported vLLM?") from None
    (choice,) = completion.choices
    ids, logprobs = choice.token_ids, choice.logprobs.token_logprobs
    labels = {span.version for span in choice.weight_versions or ()}.difference(later_labels)
    if completion.model != served.model or (served.label and labels - {served.label}):
        raise _unusable(f"is not from version {served.version}; does something else update it?")
    if choice.prompt_token_ids != list(prompt):
        raise _unusable("is for other token ids than were sent")
    if len(ids) != len(logprobs) or not 0 < len(ids) <= params.max_new_tokens:
        counts = f"{len(ids)} ids and {len(logprobs)} logprobs"
        raise _unusable(f"has {counts}, where 1 to {params.max_new_tokens} were asked for")
    if not all(math.isfinite(each) and each > LOGPROB_FLOOR for each in logprobs):
        raise RunError("the model's output is not finite; lower training.learning_rate")
    if max(logprobs) > LOGPROB_ROUNDING:
        raise _unusable("has logits for logprobs; use --logprobs-mode processed_logprobs")
    return Sample(ids, logprobs, _finish_reason(choice, params), served.version)


def _finish_reason(choice: _Choice, params: SamplingParams) -> FinishReason:
    ids, reason = choice.token_ids, choice.finish_reason
    if not params.stop_token_ids.isdisjoint(ids[:-1]):
        raise _unusable("goes on after a stop token")
    if reason not in ("stop", "length"):
        raise _unusable("ended for another reason than a stop or its length")
    if ids[-1] in params.stop_token_ids or (reason == "stop" and params.stop):
        return "stop"
    if reason == "stop":
        raise _unusable(f"stopped at id {ids[-1]}, which is no stop token of this model")
    if len(ids) < params.max_new_tokens:
        raise _unusable(
            f"was cut off after {len(ids)} of {params.max_new_tokens} tokens; "
            "lift the server's own limit, or lower rollout.max_new_tokens"
        )
    return "length"


def _unusable(problem: str) -> RunError:
    return RunError(f"the sampling server's reply {problem}")
