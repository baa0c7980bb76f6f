"""Continuous batching: decodes the running requests together, and admits more between tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from orchestrator.heartbeat import beat
from orchestrator.inference.builtin.decoders import (
    Decoder,
    PaddedDecoder,
    PlainDecoder,
    transposed_matmuls,
)
from orchestrator.inference.builtin.fused_decoder import FusedDecoder, Kernels
from orchestrator.inference.builtin.kv_cache import compaction_order
from orchestrator.inference.builtin.prefix_sharing import (
    CachedPrefix,
    PrefillPass,
    plan_prefills,
    take_prefix,
)
from orchestrator.inference.builtin.sampling import (
    Detokenize,
    Request,
    Tokens,
    WeightsTag,
    forwarding_errors,
    pick_tokens,
)
from orchestrator.inference.engine import Sample
from orchestrator.models.loading import Model

AnyDecoder = TypeVar("AnyDecoder", bound=Decoder)


@dataclass
class LoadedModel:
    """The model and the current version of its weights, which may change between two tokens."""

    model: Model
    weights: WeightsTag
    detokenize: Detokenize
    linear_layers: Sequence[nn.Linear]

    @cached_property
    def kernels(self) -> Kernels:
        return Kernels(self.model)

    def release(self) -> None:
        """Drops the kernels, which on a CPU hold a copy of the weights."""
        vars(self).pop("kernels", None)


class DecodeBatch(Generic[AnyDecoder]):
    """Requests that are decoded together, one in each row. Between calls, every row has sampled one
    token that the decoder has not yet read."""

    def __init__(self, loaded: LoadedModel, decoder: AnyDecoder, requests: list[Request]) -> None:
        self._loaded = loaded
        self._decoder = decoder
        self.requests = requests

    @property
    def open_requests(self) -> int:
        return sum(request.is_open for request in self.requests)

    def step(self) -> None:
        self._drop_closed()
        tokens = self._tensor([request.token_ids[-1] for request in self.requests])
        with transposed_matmuls(self._loaded.linear_layers, len(tokens)):
            self._sample(self._decoder.step(tokens))

    def _distinct_prompts(self) -> list[Tokens]:
        return list(dict.fromkeys(request.prompt for request in self.requests))

    def _branch(self, logits: Tensor) -> None:
        """Expands a row for each distinct prompt into one for each request, and samples."""
        row_of = {prompt: row for row, prompt in enumerate(self._distinct_prompts())}
        rows = self._tensor([row_of[request.prompt] for request in self.requests])
        self._decoder.select(rows)
        self._sample(logits[rows])

    def _open_rows(self) -> list[int]:
        return [row for row, request in enumerate(self.requests) if request.is_open]

    def _drop_closed(self) -> None:
        rows = self._open_rows()
        if len(rows) < len(self.requests):
            self._decoder.select(self._tensor(rows))
            self.requests = [self.requests[row] for row in rows]

    def _sample(self, logits: Tensor) -> None:
        tokens, logprobs = pick_tokens(
            logits,
            temperatures=self._tensor([float(r.params.temperature) for r in self.requests]),
            top_ps=self._tensor([float(r.params.top_p) for r in self.requests]),
            uniforms=self._tensor([r.rng.random() for r in self.requests]),
        )
        for row, (request, token, logprob) in enumerate(
            zip(self.requests, tokens.tolist(), logprobs.tolist(), strict=True)
        ):
            request.weights = request.weights or self._loaded.weights
            request.append(token, logprob)
            if request.is_open and (reason := request.finish_reason(self._loaded.detokenize)):
                self._save_prefix(row)
                version = request.weights.version
                request.result.set_result(
                    Sample(request.token_ids, request.logprobs, reason, version)
                )
        beat()

    def _save_prefix(self, row: int) -> None:
        request = self.requests[row]
        if request.cache is None or request.weights is not self._loaded.weights:
            return
        if states := self._decoder.copy_cache(row):
            tokens = (*request.prompt, *request.token_ids[:-1])
            request.cache.state = CachedPrefix(self._loaded.weights, tokens, states)

    def _tensor(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, device=self._loaded.model.device)


class PlainBatch(DecodeBatch[PlainDecoder]):
    def __init__(self, loaded: LoadedModel, requests: list[Request], use_cache: bool) -> None:
        super().__init__(loaded, PlainDecoder(loaded.model, use_cache), requests)
        self._branch(self._decoder.prefill(self._distinct_prompts()))


class PaddedBatch(DecodeBatch[PaddedDecoder]):
    def __init__(self, loaded: LoadedModel, prefill: PrefillPass) -> None:
        super().__init__(loaded, PaddedDecoder(loaded.model), prefill.requests)
        prompts = self._distinct_prompts()
        cached = {row: prefill.cached[p] for row, p in enumerate(prompts) if p in prefill.cached}
        self._branch(self._decoder.prefill(prompts, cached, prefill.new_tokens))

    def merge(self, others: Sequence["PaddedBatch"]) -> None:
        for batch in (self, *others):
            batch._drop_closed()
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

    def _open_rows(self) -> list[int]:
        return compaction_order(super()._open_rows())


AnyBatch = TypeVar("AnyBatch", PaddedBatch, PlainBatch, FusedBatch)
Mergeable = TypeVar("Mergeable", PaddedBatch, FusedBatch)


class Scheduler(ABC, Generic[AnyBatch]):
    """Holds the running batches. Its length is the number of open requests."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._batches: list[AnyBatch] = []

    def __len__(self) -> int:
        return sum(batch.open_requests for batch in self._batches)

    @property
    def requests(self) -> list[Request]:
        return [request for batch in self._batches for request in batch.requests]

    @torch.no_grad()
    def step(self) -> None:
        """Samples one more token for each request."""
        self._drop_ended()
        for batch in self._batches:
            with forwarding_errors(batch.requests):
                batch.step()

    @abstractmethod
    def admit(self, requests: list[Request]) -> None:
        """Prefills the requests and samples their first tokens. They are computed apart from the
        running requests, so that a bad prompt cannot fail those."""

    def _drop_ended(self) -> None:
        self._batches = [batch for batch in self._batches if batch.open_requests]


class MergingScheduler(Scheduler[Mergeable]):
    """Merges newly admitted requests into the one running batch."""

    @abstractmethod
    def _start(self, requests: list[Request]) -> None: ...

    @torch.no_grad()
    def admit(self, requests: list[Request]) -> None:
        self._drop_ended()
        self._start(requests)
        self._drop_ended()
        if len(self._batches) > 1:
            with forwarding_errors(self.requests):
                self._batches[0].merge(self._batches[1:])
            del self._batches[1:]


class PaddedScheduler(MergingScheduler[PaddedBatch]):
    def _start(self, requests: list[Request]) -> None:
        for prefill in plan_prefills(requests, self._loaded.weights):
            with forwarding_errors(prefill.requests):
                self._batches.append(PaddedBatch(self._loaded, prefill))


class FusedScheduler(MergingScheduler[FusedBatch]):
    def _start(self, requests: list[Request]) -> None:
        self._batches.append(FusedBatch(self._loaded, requests))


class PlainScheduler(Scheduler[PlainBatch]):
    """For a model that cannot be padded. Each prompt length is a batch, and they take turns."""

    def __init__(self, loaded: LoadedModel, use_cache: bool) -> None:
        super().__init__(loaded)
        self._use_cache = use_cache

    @torch.no_grad()
    def admit(self, requests: list[Request]) -> None:
        for length in sorted({len(request.prompt) for request in requests}):
            same_length = [request for request in requests if len(request.prompt) == length]
            with forwarding_errors(same_length):
                self._batches.append(PlainBatch(self._loaded, same_length, self._use_cache))
