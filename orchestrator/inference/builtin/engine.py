"""The built-in engine, which samples from a `transformers` model in this process."""

import asyncio
import math
import random
from collections import deque
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from orchestrator.errors import RunError, describe_error
from orchestrator.inference.builtin.gpu_memory import MAX_ROWS
from orchestrator.inference.builtin.paged_scheduler import PagedScheduler
from orchestrator.inference.builtin.prefix_sharing import cached_prefix
from orchestrator.inference.builtin.sampling import (
    Detokenize,
    Request,
    WeightsTag,
    fail,
    forwarding_errors,
)
from orchestrator.inference.builtin.scheduler import (
    FusedScheduler,
    GeneralScheduler,
    LoadedModel,
    Scheduler,
)
from orchestrator.inference.engine import EpisodeCache, NewWeights, Sample, SamplingParams
from orchestrator.models.architecture import uses_fused_path
from orchestrator.models.device import device_kind, empty_cache, upload
from orchestrator.models.loading import restore_weights
from orchestrator.models.text_model import Model, text_config
from orchestrator.models.vision import features
from orchestrator.models.vision.inputs import token_keys
from orchestrator.models.vision.tower import processor_of
from orchestrator.records import Image, ModelInput


class BuiltinEngine:
    """Decodes up to `max_batch` requests together. A new request joins at the next token, or
    on a GPU as soon as there is memory for it.

    It computes on the event loop's thread and yields between tokens, because a second thread would
    bring a second pool of math threads to compete for the cores. Requests that reach an idle engine
    in one iteration of the event loop start together, so timing cannot change their results.
    """

    def __init__(
        self, model: Model, detokenize: Detokenize, version: int = 0, max_batch: int | None = None
    ) -> None:
        if max_batch is not None and max_batch < 1:
            raise ValueError(f"max_batch must be at least 1, not {max_batch}")
        self._loaded = LoadedModel(model, WeightsTag(version), detokenize, _vision_ids(model))
        self._scheduler = _scheduler_for(self._loaded, max_batch)
        self._max_batch = max_batch or math.inf
        if device_kind(model.device) == "gpu":
            self._max_batch = min(self._max_batch, MAX_ROWS)
        self._waiting: deque[Request] = deque()
        self._server: asyncio.Task[None] | None = None
        self._busy = asyncio.Lock()
        self._error = ""
        self._awake = asyncio.Event()
        self._awake.set()

    async def sample(
        self,
        prompt: ModelInput,
        params: SamplingParams,
        affinity: str = "",
        cache: EpisodeCache | None = None,
        on_token: Callable[[int], None] | None = None,
    ) -> Sample:
        keys = token_keys(self._loaded.model, prompt)
        result: asyncio.Future[Sample] = asyncio.get_running_loop().create_future()
        rng = random.Random(params.seed)
        self._waiting.append(Request(keys, params, rng, result, cache, on_token, prompt.images))
        if self._server is None or self._server.done():
            self._server = asyncio.create_task(self._serve())
        return await result

    async def update_weights(self, weights: NewWeights, version: int) -> None:
        """Changes the weights between two tokens. Replies under way continue on the keys and values
        that they have, and record the version of their first token."""
        self._loaded.weights = WeightsTag(version)
        self._loaded.release()
        try:
            _copy_weights(weights, self._loaded.model)
        except Exception as error:
            reason = " ".join(describe_error(error).split())
            self._error = f"a weight update failed, perhaps halfway through: {reason:.300}"
            fail(self._scheduler.requests, RunError(self._error))
            raise
        self._error = ""

    async def sleep(self) -> None:
        """Admits no more requests, and waits for the running ones to finish."""
        self._awake.clear()
        async with self._busy:
            self._scheduler.release()
            self._loaded.release()
            empty_cache()

    async def wake(self) -> None:
        self._awake.set()

    async def _serve(self) -> None:
        while self._waiting:
            await asyncio.sleep(0)  # lets this loop iteration's other requests arrive
            await self._awake.wait()
            async with self._busy:
                await self._decode_until_idle()

    async def _decode_until_idle(self) -> None:
        scheduler = self._scheduler
        while True:
            arrived = await self._encode_images(self._take_waiting())
            if self._error:
                fail(arrived, RunError(self._error))
            scheduler.admit(arrived)
            if scheduler:
                await asyncio.sleep(0)
                scheduler.step()
            if not scheduler:
                scheduler.drop_ended()
                return

    def _take_waiting(self) -> list[Request]:
        taken: list[Request] = []
        if self._waiting and self._awake.is_set():
            room = self._max_batch - len(self._scheduler)
            while self._waiting and len(taken) < room:
                if (request := self._waiting.popleft()).is_open:
                    taken.append(request)
        return taken

    async def _encode_images(self, requests: list[Request]) -> list[Request]:
        """Puts their images' features in the cache, one image at a time, so that a bad one fails
        only its own requests and the event loop gets its turns. Returns the requests to start now.
        The others wait for the next token, since their features would push the first ones out."""
        encoded: dict[Image, int] = {}
        for index, request in enumerate(requests):
            new = [each for each in self._uncached_images(request) if each not in encoded]
            if new and sum(encoded.values()) > features.cache.max_bytes // 2:
                self._waiting.extendleft(reversed(requests[index:]))
                return requests[:index]
            for image in new:
                if request.is_open:
                    with forwarding_errors([request]), torch.no_grad():
                        encoded[image] = features.encoder_for(self._loaded.model)(image).nbytes
                    await asyncio.sleep(0)
        return requests

    def _uncached_images(self, request: Request) -> list[Image]:
        """Those that are not in the KV cache of the episode's last turn."""
        prefix = cached_prefix(request, self._loaded.weights) if request.images else None
        cached = prefix.reusable_tokens(request.prompt) if prefix else 0
        return [span.image for span in request.images if span.stop > cached]


def _vision_ids(model: Model) -> Tensor | None:
    """No reply may hold one, even to a prompt of text alone. A later turn may bring an image, and
    other programs pair images with placeholders by counting those."""
    processor = processor_of(model)
    ids = sorted(processor.token_ids) if processor else []
    known = [each for each in ids if each < text_config(model).vocab_size]
    return upload(known, model.device) if known else None


def _scheduler_for(loaded: LoadedModel, max_batch: int | None) -> Scheduler:
    if not uses_fused_path(loaded.model):
        return GeneralScheduler(loaded)
    is_on_gpu = device_kind(loaded.model.device) == "gpu"
    return PagedScheduler(loaded, max_batch) if is_on_gpu else FusedScheduler(loaded)


def _copy_weights(weights: NewWeights, model: Model) -> None:
    if isinstance(weights, Path):
        restore_weights(model, weights)
        return
    parameters = dict(model.named_parameters())
    for name, weight in weights.items():
        if weight is not parameters[name]:  # a colocated trainer shares the model
            parameters[name].detach().copy_(weight.detach())
