"""vLLM's token-level protocol, as far as a run needs it."""

import asyncio
import logging
import secrets
import time
from collections import OrderedDict
from dataclasses import replace
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from orchestrator.errors import describe
from orchestrator.inference.protocol import EpisodeCache, Sample, SamplingParams
from orchestrator.rollout.endpoint.api import json_response, parse_body
from orchestrator.rollout.endpoint.controls import Controls, Route, unknown_model
from orchestrator.rollout.endpoint.errors import ApiError, as_api_error, invalid, unsupported
from orchestrator.rollout.endpoint.gathering import Gathering
from orchestrator.rollout.endpoint.messages import Wire
from orchestrator.rollout.endpoint.replies import Json, model_list
from orchestrator.rollout.endpoint.requests import Sampled, read_json, validated
from orchestrator.rollout.endpoint.served import Served
from orchestrator.seeding import derive_seed

log = logging.getLogger(__name__)

MAX_STOP_IDS = 1024
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "echo": (False,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "min_p": (0,),
    "min_tokens": (0,),
    "n": (1,),
    "presence_penalty": (0,),
    "prompt_logprobs": (),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "stream": (False,),
    "structured_outputs": (),
    "top_k": (0, -1),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}
"""Each with the values that ask for nothing."""

_Name = Annotated[str, Field(max_length=64)]


class _Wave(Wire):
    id: _Name
    size: PositiveInt
    position: NonNegativeInt


class _Body(Sampled):
    model: str = ""
    prompt: list[NonNegativeInt] = Field(min_length=1)
    max_tokens: PositiveInt = 16
    stop_token_ids: list[NonNegativeInt] = Field(default_factory=list, max_length=MAX_STOP_IDS)
    ignore_eos: bool = False
    logprobs: Literal[0] | None = None
    wave: _Wave | None = None
    episode: _Name | None = None


class TokenApi:
    def __init__(self, served: Served, allows_updates: bool) -> None:
        self._served = served
        self._controls = Controls(served, allows_updates, on_change=lambda: self._episodes.clear())
        self._gathering = Gathering()
        self._episodes: OrderedDict[str, EpisodeCache] = OrderedDict()
        self._requests, self._tokens = count(), 0
        self._routes: dict[str, Route] = self._controls.routes | {
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._metrics),
            "/v1/models": ("GET", self._models),
            "/v1/completions": ("POST", self._complete),
        }

    def serves(self, path: str) -> bool:
        return path in self._routes

    async def handle(self, path: str, request: Request) -> Response:
        method, answer = self._routes[path]
        if request.method != method:
            raise ApiError(405, f"this URL takes {method}", "method_not_allowed")
        return await answer(request)

    async def _health(self, _: Request) -> Response:
        if self._served.engine.fault:
            raise ApiError(503, "an update of the weights has failed; send them again")
        return json_response({"status": "ok"})

    async def _metrics(self, _: Request) -> Response:
        return PlainTextResponse(f"vllm:generation_tokens_total {self._tokens}\n")

    async def _models(self, _: Request) -> Response:
        served = self._served
        (base,) = model_list(served.name)["data"]
        adapters = [base | {"id": name, "parent": served.name} for name in served.engine.adapters]
        cards = [base | {"max_model_len": served.context_length}, *adapters]
        return json_response({"object": "list", "data": cards})

    async def _complete(self, request: Request) -> Response:
        body = await parse_body(request, self._read)
        work = asyncio.create_task(self._sample(body))
        hang_up = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            was_cancelled = work.cancel()
        if was_cancelled:
            raise ApiError(503, "the request was cancelled")
        if error := work.exception():
            log.warning("a request failed: %s", describe(error))
            raise as_api_error(error)
        return json_response(work.result())

    def _read(self, content: bytes) -> _Body:
        served, fields = self._served, read_json(content, self._require_room)
        if isinstance(fields, dict) and isinstance(fields.get("prompt"), str):
            raise unsupported("prompt", "must be token ids; for text, use /v1/chat/completions")
        body = validated(_Body, fields)
        for name, idle in UNSUPPORTED.items():
            if fields.get(name) not in (None, *idle):
                raise unsupported(name)
        if (highest := max(body.prompt)) >= served.vocabulary_size:
            raise invalid("prompt", f"id {highest} is not below {served.vocabulary_size}")
        if len(body.prompt) + body.max_tokens > served.context_length:
            raise self._no_room()
        if body.wave and body.wave.position >= body.wave.size:
            raise invalid("wave.position", "must be below the size")
        return body

    def _require_room(self, fields: Any) -> None:
        match fields:
            case {"prompt": list(ids)} if len(ids) > self._served.context_length:
                raise self._no_room()

    def _no_room(self) -> ApiError:
        message = f"with the prompt, it is over the context of {self._served.context_length} tokens"
        return ApiError(400, message, "context_length_exceeded", "max_tokens")

    async def _sample(self, body: _Body) -> Json:
        served = self._served
        if wave := body.wave:
            await self._gathering.join(wave.id, wave.size, wave.position)
        adapter = None if body.model in ("", served.name) else body.model
        if adapter and adapter not in served.engine.adapters:
            raise unknown_model(adapter)
        sample = await served.engine.sample(
            body.prompt, self._params(body), "", self._cache(body.episode), self._count, adapter
        )
        return self._reply(body, sample)

    def _params(self, body: _Body) -> SamplingParams:
        served = self._served
        seed = derive_seed(served.seed, next(self._requests)) if body.seed is None else body.seed
        stop_ids = frozenset(body.stop_token_ids).union(
            () if body.ignore_eos else served.chat.eos_ids
        )
        return replace(body.sampling(body.max_tokens), stop_token_ids=stop_ids, seed=seed)

    def _cache(self, episode: str | None) -> EpisodeCache | None:
        """As many as a batch has rows. Nobody says when an episode ends, so the oldest goes."""
        if episode is None:
            return None
        cache = self._episodes[episode] = self._episodes.pop(episode, EpisodeCache())
        if len(self._episodes) > self._served.engine.max_batch:
            self._episodes.popitem(last=False)
        return cache

    def _count(self, _: int) -> None:
        self._tokens += 1

    def _reply(self, body: _Body, sample: Sample) -> Json:
        ids, served = sample.token_ids, self._served
        choice: dict[str, Any] = {
            "index": 0,
            "text": served.chat.reply_text(ids, "", tuple(body.stop)),
            "prompt_token_ids": body.prompt,
            "token_ids": ids,
            "logprobs": None if body.logprobs is None else {"token_logprobs": sample.logprobs},
            "finish_reason": sample.finish_reason,
            "weight_versions": [{"version": self._controls.label}],
        }
        counts = {"prompt_tokens": len(body.prompt), "completion_tokens": len(ids)}
        return {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": body.model or served.name,
            "choices": [choice],
            "usage": counts | {"total_tokens": sum(counts.values())},
        }
