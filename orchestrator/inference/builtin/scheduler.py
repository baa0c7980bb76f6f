"""Continuous batching: decodes the running requests together, and admits more between tokens."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from orchestrator.inference.builtin.batching_check import choose_batching
from orchestrator.inference.builtin.decoders import (
    Decoder,
    PaddedDecoder,
    PaddedModel,
    PlainDecoder,
    cache_can_be_shared,
)
from orchestrator.inference.builtin.fused_decoder import FusedDecoder, Kernels
from orchestrator.inference.builtin.kv_cache import compaction_order
from orchestrator.inference.builtin.prefix_sharing import (
    CachedPrefix,
    PrefillPass,
    common_start,
    plan_prefills,
    take_best_prefixes,
    take_prefix,
)
from orchestrator.inference.builtin.sampling import (
    BatchSampler,
    Detokenize,
    Request,
    Tokens,
    WeightsTag,
    forwarding_errors,
)
from orchestrator.inference.builtin.token_budget import TokenBudget
from orchestrator.models.device import device_kind, upload
from orchestrator.models.text_model import Model

AnyDecoder = TypeVar("AnyDecoder", bound=Decoder)


@dataclass
class LoadedModel:
    """The model and the current version of its weights, which may change between two tokens."""

    model: Model
    weights: WeightsTag
    detokenize: Detokenize
    banned_ids: Tensor | None
    """The ids that are never drawn, on the model's device."""
    padded: PaddedModel | None = None
    """Only for a model's own forward pass."""
    budget: TokenBudget | None = None
    """Only for a model's own forward pass on a GPU."""

    @cached_property
    def kernels(self) -> Kernels:
        return Kernels(self.model)

    def sampler(self, requests: Sequence[Request]) -> BatchSampler:
        return BatchSampler(requests, self.model.device, self.banned_ids)

    def release(self) -> None:
        """Drops what the weights have produced: their packed copy, and episodes' GPU caches."""
        vars(self).pop("kernels", None)
        if self.padded:
            self.padded.release()
        if self.budget:
            self.budget.free_episodes()


class DecodeBatch(Generic[AnyDecoder]):
    """Requests that are decoded together, one in each row. Between calls, every row has sampled one
    token that the decoder has not yet read."""

    def __init__(self, loaded: LoadedModel, decoder: AnyDecoder, requests: list[Request]) -> None:
        self._loaded = loaded
        self._decoder = decoder
        self.requests = requests
        self._sampler = loaded.sampler(requests)

    @property
    def open_requests(self) -> int:
        return sum(request.is_open for request in self.requests)

    def step(self) -> None:
        self._drop_closed()
        tokens = self._sampler.tokens
        if self._sampler.requests is not self.requests:
            tokens = upload([request.token_ids[-1] for request in self.requests], tokens.device)
        self._sample(self._decoder.step(tokens))

    def _branch(self, prompts: Sequence[Tokens], logits: Tensor) -> None:
        """Expands a row for each distinct prompt into one for each request, and samples."""
        row_of = {prompt: row for row, prompt in enumerate(prompts)}
        rows = [row_of[request.prompt] for request in self.requests]
        self._decoder.select(rows)
        self._sample(logits[upload(rows, logits.device)])

    def _open_rows(self) -> list[int]:
        return compaction_order([row for row, each in enumerate(self.requests) if each.is_open])

    def _drop_closed(self) -> None:
        rows = self._open_rows()
        if len(rows) < len(self.requests):
            self._decoder.select(rows)
            self.requests = [self.requests[row] for row in rows]

    def _sample(self, logits: Tensor) -> None:
        if self._sampler.requests is not self.requests:
            self._sampler = self._loaded.sampler(self.requests)
        for row in self._sampler.sample(logits, self._loaded.weights, self._loaded.detokenize):
            self._save_prefix(row)

    def _save_prefix(self, row: int) -> None:
        request, budget = self.requests[row], self._loaded.budget
        if request.cache is None or request.weights is not self._loaded.weights:
            return
        tokens = request.context[:-1]
        if budget and not budget.has_room_for_episode(len(tokens)):
            return
        if states := self._decoder.copy_cache(row):
            request.cache.state = prefix = CachedPrefix(self._loaded.weights, tokens, states)
            if budget:
                budget.add_episode(prefix)


class PlainBatch(DecodeBatch[PlainDecoder]):
    def __init__(self, loaded: LoadedModel, requests: list[Request], use_cache: bool) -> None:
        super().__init__(loaded, PlainDecoder(loaded.model, use_cache), requests)
        prompts = list(take_best_prefixes(requests, loaded.weights))
        self._branch(prompts, self._decoder.prefill(prompts))


class PaddedBatch(DecodeBatch[PaddedDecoder]):
    def __init__(
        self, loaded: LoadedModel, model: PaddedModel, requests: list[Request], prefill: PrefillPass
    ) -> None:
        has_episodes = any(request.cache for request in requests)
        super().__init__(loaded, PaddedDecoder(model, has_episodes), requests)
        self._branch(prefill.prompts, self._decoder.prefill(prefill))

    def merge(self, others: Sequence["PaddedBatch"]) -> None:
        for batch in (self, *others):
            batch._drop_closed()
        self._decoder.keeps_all_tokens = any(request.cache for request in self.requests)
        self._decoder.merge([batch._decoder for batch in others])
        self.requests = [request for batch in (self, *others) for request in batch.requests]


class FusedBatch(DecodeBatch[FusedDecoder]):
    def __init__(self, loaded: LoadedModel, requests: list[Request]) -> None:
        super().__init__(loaded, FusedDecoder(lambda: loaded.kernels), requests)
        cached = [
            (request.prompt[: prefix.reusable_tokens(request.prompt)], prefix.states)
            for request in requests
            if (prefix := take_prefix(request, loaded.weights))
        ]
        new = max(request.params.max_new_tokens for request in requests)
        self._sample(self._decoder.prefill([request.prompt for request in requests], cached, new))

    def merge(self, others: Sequence["FusedBatch"]) -> None:
        self._drop_closed()
        for batch in others:
            batch._drop_closed()
            self._decoder.merge(batch._decoder)
            self.requests = self.requests + batch.requests


AnyBatch = TypeVar("AnyBatch", bound=DecodeBatch[Any])


class Scheduler(ABC):
    """Holds the running requests, and a queue of those that wait for a GPU's memory. Its length is
    the number of open requests."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._queue: deque[Request] = deque()

    def __len__(self) -> int:
        return sum(request.is_open for request in self.requests)

    def __bool__(self) -> bool:
        return any(request.is_open for request in self.requests)

    @property
    def requests(self) -> list[Request]:
        return [*self.running, *self._queue]

    @property
    @abstractmethod
    def running(self) -> list[Request]:
        """The requests that have a row. Some may have ended since the last `drop_ended`."""

    @torch.no_grad()
    def admit(self, requests: list[Request]) -> None:
        """Queues the requests, and starts as many of the queue as there is memory for."""
        self._queue = deque(each for each in (*self._queue, *requests) if each.is_open)
        if self._queue:
            self.drop_ended()
            with forwarding_errors(list(self._queue)):
                self._start_queued()

    @abstractmethod
    def step(self) -> None:
        """Samples one more token for each running request."""

    @abstractmethod
    def drop_ended(self) -> None:
        """Frees the memory of requests that have ended."""

    def release(self) -> None:
        """Frees all memory. No request may be running."""
        self.drop_ended()

    @abstractmethod
    def _start_queued(self) -> None:
        """Prefills requests and samples their first tokens. They are computed apart from the
        running requests, so that a bad prompt cannot fail those."""


class BatchScheduler(Scheduler, Generic[AnyBatch]):
    """For decoders that own their KV cache, and grow it as they go."""

    def __init__(self, loaded: LoadedModel) -> None:
        super().__init__(loaded)
        self._batches: list[AnyBatch] = []

    @property
    def running(self) -> list[Request]:
        return [request for batch in self._batches for request in batch.requests]

    @torch.no_grad()
    def step(self) -> None:
        self.drop_ended()
        for batch in self._batches:
            with forwarding_errors(batch.requests):
                batch.step()

    def drop_ended(self) -> None:
        self._batches = [batch for batch in self._batches if batch.open_requests]

    def _take_queued(self) -> list[Request]:
        if budget := self._loaded.budget:
            running = [request for request in self.running if request.is_open]
            return budget.take(self._queue, running, self._loaded.weights)
        taken, self._queue = list(self._queue), deque()
        return taken


class FusedScheduler(BatchScheduler[FusedBatch]):
    def _start_queued(self) -> None:
        self._batches.append(FusedBatch(self._loaded, self._take_queued()))
        self.drop_ended()
        if len(self._batches) > 1:
            with forwarding_errors(self.running):
                self._batches[0].merge(self._batches[1:])
            del self._batches[1:]


class GeneralScheduler(BatchScheduler[PaddedBatch | PlainBatch]):
    """Decodes with the model's own forward pass, in one batch. Where the model does not allow that,
    each prompt length is a batch, and they take turns."""

    def __init__(self, loaded: LoadedModel) -> None:
        super().__init__(loaded)
        model, batching = loaded.model, choose_batching(loaded.model)
        self._model = loaded.padded = PaddedModel(model, batching)
        self._device_kind = device_kind(model.device)
        self._use_cache = bool(batching.longest) or cache_can_be_shared(model)
        if self._device_kind == "gpu":
            loaded.budget = TokenBudget(model, self._use_cache, self._model.replaces_attention)

    def _start_queued(self) -> None:
        together: list[Request] = []
        apart: dict[int, list[Request]] = {}
        for request in self._take_queued():
            length = len(request.prompt)
            fits = length + request.params.max_new_tokens <= self._model.batching.longest
            (together if fits else apart.setdefault(length, [])).append(request)
        for _, requests in sorted(apart.items()):
            with forwarding_errors(requests):
                self._batches.append(PlainBatch(self._loaded, requests, self._use_cache))
        with forwarding_errors(together):
            self._start_padded(together)
        self.drop_ended()
        padded = [batch for batch in self._batches if isinstance(batch, PaddedBatch)]
        if len(padded) > 1:
            with forwarding_errors([request for batch in padded for request in batch.requests]):
                padded[0].merge(padded[1:])
            self._batches = [batch for batch in self._batches if batch not in padded[1:]]

    def _start_padded(self, requests: list[Request]) -> None:
        prefixes = take_best_prefixes(requests, self._loaded.weights)
        uncached = [prompt for prompt, prefix in prefixes.items() if not prefix]
        prefixes |= dict.fromkeys(uncached, self._compute_common_start(uncached))
        groups: dict[Tokens, list[Request]] = {prompt: [] for prompt in prefixes}
        for request in requests:
            groups[request.prompt].append(request)
        may_pad = self._model.batching.pads_prompts
        for prefill in plan_prefills(prefixes, may_pad, self._device_kind):
            members = [request for prompt in prefill.prompts for request in groups[prompt]]
            with forwarding_errors(members):
                self._batches.append(PaddedBatch(self._loaded, self._model, members, prefill))

    def _compute_common_start(self, prompts: list[Tokens]) -> CachedPrefix | None:
        if not prompts or not self._model.batching.continues:
            return None
        if not (tokens := common_start(prompts, self._model.is_recurrent, self._device_kind)):
            return None
        decoder = PaddedDecoder(self._model, keeps_all_tokens=True)
        decoder.prefill(PrefillPass([tokens], {}, len(tokens)))
        return CachedPrefix(self._loaded.weights, tokens, decoder.copy_cache(0))
