"""The routes that need a model's weights: completions, and vLLM's controls for a run."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Send

from orchestrator.errors import describe_error
from orchestrator.inference.engine import Engine, EpisodeCache, Sample, SamplingParams, ScoredToken
from orchestrator.inference.vllm.api import UPLOAD
from orchestrator.openai_api.types import Usage, WireModel
from orchestrator.records import ImageSpan, ModelInput
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.runtime.concurrency import map_concurrently
from orchestrator.seeding import derive_seed
from orchestrator.serving.client_images import MAX_BYTES_WITH_IMAGES
from orchestrator.serving.completions import (
    CompletionBody,
    CompletionChoice,
    CompletionReader,
    CompletionWriter,
    Prompt,
)
from orchestrator.serving.dialects.chat_completions import model_card
from orchestrator.serving.http_server import (
    ApiError,
    Json,
    as_api_error,
    invalid_value,
    json_response,
    parse_body,
    parse_json_body,
    read_body,
    validate_body,
)
from orchestrator.serving.jobs import Jobs
from orchestrator.serving.logprobs import Speller
from orchestrator.serving.uploaded_images import UploadedImages

log = logging.getLogger(__name__)

MAX_ADAPTERS = 64

Route = tuple[str, Callable[[Request, Send], Awaitable[Response | None]]]
"""An HTTP method and its handler."""
_Name = Annotated[str, Field(min_length=1, max_length=256)]
_Folder = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]

BATCH_WAIT_S = 5.0


class ControlledEngine(Engine, Protocol):
    """An engine that clients can control. New full weights also unload its adapters."""

    max_batch: int
    is_paused: bool
    is_sleeping: bool
    error: str
    """Why the weights must not be sampled from, or empty if they are sound."""

    @property
    def adapters(self) -> list[str]: ...

    async def sample(
        self,
        prompt: ModelInput,
        params: SamplingParams,
        affinity: str = "",
        cache: EpisodeCache | None = None,
        on_token: Callable[[int], None] | None = None,
        adapter: str | None = None,
    ) -> Sample: ...

    async def score(
        self, prompt: Sequence[int], alternatives: int, adapter: str | None = None
    ) -> list[ScoredToken]:
        """Scores each token of the prompt but the first."""

    async def load_adapter(self, name: str, folder: Path, replaces: str | None = None) -> None:
        """If the adapter `replaces` one with the same layers, that one's requests get the new
        values too, from their next token on."""

    def unload_adapter(self, name: str) -> None: ...

    async def forget_prefixes(self) -> None: ...

    async def pause(self, drains: bool = True) -> None:
        """Holds new requests. The running ones continue, and `drains` waits for them."""

    async def resume(self) -> None: ...


@dataclass(frozen=True)
class ServedModel:
    """A model that this process has loaded and serves."""

    name: str
    engine: ControlledEngine
    renderer: Renderer
    vocabulary_size: int
    context_length: int
    seed: int = 0


class TokenApi:
    """It is made on the engine's event loop, and `handle` is called on the server's."""

    def __init__(self, served: ServedModel, allows_updates: bool) -> None:
        self._served, self._allows_updates = served, allows_updates
        self._reader = CompletionReader(
            served.renderer, served.vocabulary_size, served.context_length
        )
        self._speller = Speller(served.renderer)
        self._jobs, self._images = Jobs(), UploadedImages()
        self._controls = ControlRoutes(
            served, allows_updates, self._jobs, on_change=lambda: self._episodes.clear()
        )
        self._assembler = BatchAssembler()
        self._episodes: OrderedDict[str, EpisodeCache] = OrderedDict()
        self._requests, self._tokens = count(), 0
        self._routes: dict[str, Route] = self._controls.routes | {
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._metrics),
            "/v1/models": ("GET", self._models),
            "/v1/completions": ("POST", self._complete),
            UPLOAD: ("POST", self._upload),
        }

    def serves(self, path: str) -> bool:
        return path in self._routes

    async def handle(self, path: str, request: Request, send: Send) -> Response | None:
        """Returns the response, or None if it has been streamed. Raises `ApiError`."""
        method, answer = self._routes[path]
        if request.method != method:
            raise ApiError(405, f"this URL takes {method}", "method_not_allowed")
        return await answer(request, send)

    async def _health(self, *_: object) -> Response:
        if self._served.engine.error:
            raise ApiError(503, "an update of the weights has failed; send them again")
        return json_response({"status": "ok"})

    async def _metrics(self, *_: object) -> Response:
        return PlainTextResponse(f"vllm:generation_tokens_total {self._tokens}\n")

    async def _models(self, *_: object) -> Response:
        served = self._served
        base = model_card(served.name)
        adapters = [base | {"id": name, "parent": served.name} for name in served.engine.adapters]
        cards = [base | {"max_model_len": served.context_length}, *adapters]
        return json_response({"object": "list", "data": cards})

    async def _upload(self, request: Request, _: Send) -> Response:
        body = await read_body(request, MAX_BYTES_WITH_IMAGES)
        return json_response(await asyncio.to_thread(self._images.add, body))

    async def _complete(self, request: Request, send: Send) -> Response | None:
        body, prompts = await parse_body(request, self._reader.read)
        adapter = self._adapter(body.model)
        images = self._images.spans(body.images, len(prompts[0].ids))

        async def work(on_part: Callable[[Json], None]) -> Usage:
            try:
                return await self._choices(body, prompts, images, adapter, on_part)
            except Exception as error:
                log.warning("a request failed: %s", describe_error(error))
                raise

        writer = CompletionWriter(body, adapter or self._served.name)
        return await self._jobs.respond(request, send, work, writer)

    def _adapter(self, model: str) -> str | None:
        """Where adapters can be loaded, an unknown name may mean one, so it must not get the base
        model. Elsewhere any name will do, as in the chat API."""
        if model in ("", self._served.name) or not self._allows_updates:
            return None
        if model not in self._served.engine.adapters:
            raise unknown_model(model)
        return model

    async def _choices(
        self,
        body: CompletionBody,
        prompts: list[Prompt],
        images: list[ImageSpan],
        adapter: str | None,
        on_part: Callable[[Json], None],
    ) -> Usage:
        served, scores = self._served, [list[ScoredToken]() for _ in prompts]
        if body.echo and body.logprobs is not None:
            for prompt, own in zip(prompts, scores, strict=True):
                own.extend(await served.engine.score(prompt.ids, body.logprobs, adapter))
                await asyncio.sleep(0)  # scoring blocks the loop, so others get a turn in between

        async def choose(index: int) -> int:
            number, repeat = divmod(index, body.n)
            prompt = prompts[number]
            choice = CompletionChoice(
                index, body, prompt, scores[number], served.renderer, self._speller
            )
            params = replace(self._params(body, repeat), record=choice.record)

            def on_token(token: int) -> None:
                self._tokens += 1
                if body.stream and (part := choice.add(token, params)):
                    on_part(part)

            sample = Sample([], [], "length", 0)
            if batch := body.wave:
                await self._assembler.join(batch.id, batch.size, batch.position)
            if body.max_tokens:
                tokens = ModelInput.from_tokens(prompt.ids, images)
                cache = self._cache(body.episode)
                sample = await served.engine.sample(tokens, params, "", cache, on_token, adapter)
            versions = {"weight_versions": [{"version": self._controls.label}]}
            on_part(choice.end(sample, params) | versions)
            return len(sample.token_ids)

        total = len(prompts) * body.n
        sampled = sum(await map_concurrently(choose, range(total), total))
        return Usage(
            prompt_tokens=sum(len(each.ids) for each in prompts), completion_tokens=sampled
        )

    def _params(self, body: CompletionBody, repeat: int) -> SamplingParams:
        """A prompt's first choice has the seed as it was sent, as in a run's own process."""
        served = self._served
        seed = derive_seed(served.seed, next(self._requests)) if body.seed is None else body.seed
        stop_ids = frozenset(body.stop_token_ids).union(
            () if body.ignore_eos else served.renderer.eos_ids
        )
        seed = derive_seed(seed, repeat) if repeat else seed
        return replace(
            body.sampling(body.max_tokens, body.stop), stop_token_ids=stop_ids, seed=seed
        )

    def _cache(self, episode: str | None) -> EpisodeCache | None:
        """Keeps up to `max_batch` KV caches. Clients do not say when an episode ends, so the least
        recently used one is dropped."""
        if episode is None:
            return None
        cache = self._episodes[episode] = self._episodes.pop(episode, EpisodeCache())
        if len(self._episodes) > self._served.engine.max_batch:
            self._episodes.popitem(last=False)
        return cache


class _Unload(WireModel):
    lora_name: _Name


class _Load(_Unload):
    lora_path: _Folder
    replaces: _Name | None = None
    """This is rlrun's addition to vLLM's API."""


class _Weights(WireModel):
    weights_path: _Folder


class _Reload(WireModel):
    method: Literal["reload_weights"]
    weights: Annotated[_Weights, Field(alias="kwargs")]


class _Label(WireModel):
    new_version: _Name


class _Pause(WireModel):
    mode: Literal["abort", "wait", "keep"] = "wait"


def unknown_model(name: str) -> ApiError:
    return ApiError(404, f"no model or adapter is named `{name:.100}`", "model_not_found")


class ControlRoutes:
    """vLLM's routes that change a server's weights or state, and those that report it."""

    def __init__(
        self, served: ServedModel, allows_updates: bool, jobs: Jobs, on_change: Callable[[], None]
    ) -> None:
        self._name, self._engine, self._jobs = served.name, served.engine, jobs
        self._allows_updates, self._on_change = allows_updates, on_change
        self.label = "default"
        """The name that a client has given to the current weights."""
        engine = served.engine
        changes: dict[str, Callable[[Any], Awaitable[None]]] = {
            "/v1/load_lora_adapter": self._load_adapter,
            "/v1/unload_lora_adapter": self._unload_adapter,
            "/collective_rpc": self._reload,
            "/update_weight_version": self._relabel,
            "/reset_prefix_cache": lambda _: engine.forget_prefixes(),
            "/pause": self._pause,
            "/resume": lambda _: engine.resume(),
            "/sleep": lambda _: engine.sleep(),
            "/wake_up": lambda _: self._wake(),
        }
        self.routes: dict[str, Route] = {
            **{path: ("POST", partial(self._change, each)) for path, each in changes.items()},
            **dict.fromkeys(("/is_sleeping", "/is_paused", "/weight_info"), ("GET", self._state)),
        }

    async def _state(self, *_: object) -> Response:
        engine = self._engine
        is_halted = engine.is_sleeping or engine.is_paused  # vLLM reports both states alike
        return json_response(
            {"is_sleeping": is_halted, "is_paused": is_halted, "weight_version": self.label}
        )

    async def _change(
        self, change: Callable[[Any], Awaitable[None]], request: Request, _: Send
    ) -> Response:
        if not self._allows_updates:
            message = "this URL is served only by `rlrun serve --allow-updates`"
            raise ApiError(404, message, "unknown_url")
        fields = parse_json_body(await read_body(request) or b"{}")
        if isinstance(fields, dict):  # vLLM takes some in the query
            fields |= request.query_params

        async def apply() -> None:
            self._on_change()
            await change(fields)

        try:
            await self._jobs.run(apply())
        except ApiError:
            raise
        except Exception as error:
            log.warning("%s failed: %s", request.scope["path"], describe_error(error))
            raise as_api_error(error) from None
        return json_response({"success": True})

    async def _load_adapter(self, fields: Any) -> None:
        body, loaded = validate_body(_Load, fields), self._engine.adapters
        if body.lora_name in (self._name, *loaded):
            raise invalid_value("lora_name", "is taken; give each version a name of its own")
        if len(loaded) >= MAX_ADAPTERS:
            raise invalid_value("lora_name", f"{MAX_ADAPTERS} adapters are loaded; unload one")
        await self._engine.load_adapter(body.lora_name, Path(body.lora_path), body.replaces)

    async def _unload_adapter(self, fields: Any) -> None:
        if (name := validate_body(_Unload, fields).lora_name) not in self._engine.adapters:
            raise unknown_model(name)
        self._engine.unload_adapter(name)

    async def _reload(self, fields: Any) -> None:
        folder = Path(validate_body(_Reload, fields).weights.weights_path)
        await self._engine.update_weights(folder, version=0)

    async def _relabel(self, fields: Any) -> None:
        self.label = validate_body(_Label, fields).new_version

    async def _pause(self, fields: Any) -> None:
        await self._engine.pause(drains=validate_body(_Pause, fields).mode != "keep")

    async def _wake(self) -> None:
        await self._engine.wake()
        await self._engine.resume()


@dataclass
class _PendingBatch:
    members: list[tuple[int, asyncio.Future[None]]] = field(default_factory=list)
    release_timer: asyncio.TimerHandle | None = None


class BatchAssembler:
    """Reassembles a lockstep batch whose requests arrive over HTTP one by one."""

    def __init__(self) -> None:
        self._batches: dict[str, _PendingBatch] = {}

    async def join(self, name: str, size: int, position: int) -> None:
        """Waits until the batch is complete, or no member has arrived for `BATCH_WAIT_S`. All
        members then continue in one iteration of the event loop, in order of position."""
        loop, batch = asyncio.get_running_loop(), self._batches.setdefault(name, _PendingBatch())
        release = loop.create_future()
        batch.members.append((position, release))
        if batch.release_timer:
            batch.release_timer.cancel()
        # Always deferred, so that the last request to arrive is also released in order.
        delay_s = BATCH_WAIT_S if len(batch.members) < size else 0
        batch.release_timer = loop.call_later(delay_s, self._release, name, size)
        await release

    def _release(self, name: str, size: int) -> None:
        members = self._batches.pop(name).members
        if len(members) < size:
            log.warning("only %d of a batch of %d requests came", len(members), size)
        for _, release in sorted(members, key=lambda member: member[0]):
            if not release.cancelled():
                release.set_result(None)
