"""Requests that are decoded together, a row each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from orchestrator.heartbeat import beat
from orchestrator.inference.builtin.decoders import Decoder, PaddedDecoder, PlainDecoder
from orchestrator.inference.builtin.linear import weights_first
from orchestrator.inference.builtin.prefixes import Prefill, Prefix, Weights, take_prefix
from orchestrator.inference.builtin.request import Detokenize, Request, Tokens
from orchestrator.inference.builtin.sampling import pick_tokens
from orchestrator.inference.builtin.tuned.decoder import TunedDecoder
from orchestrator.inference.builtin.tuned.kernels import Kernels
from orchestrator.inference.builtin.tuned.shelf import closing_gaps
from orchestrator.inference.protocol import Sample
from orchestrator.models.loading import Model

AnyDecoder = TypeVar("AnyDecoder", bound=Decoder)


@dataclass(frozen=True)
class LoadedModel:
    """What a batch samples from, from its first token to its last."""

    model: Model
    weights: Weights
    detokenize: Detokenize
    linear_layers: Sequence[nn.Linear]

    @cached_property
    def kernels(self) -> Kernels:
        return Kernels(self.model)


class Batch(Generic[AnyDecoder]):
    """Between calls, every row has sampled one token that its decoder has yet to read."""

    def __init__(self, loaded: LoadedModel, decoder: AnyDecoder, requests: list[Request]) -> None:
        self._loaded = loaded
        self._decoder = decoder
        self.requests = requests

    @property
    def open_requests(self) -> int:
        return sum(request.is_open for request in self.requests)

    def advance(self) -> None:
        self._drop_closed()
        tokens = self._tensor([request.token_ids[-1] for request in self.requests])
        with weights_first(self._loaded.linear_layers, len(tokens)):
            self._sample(self._decoder.advance(tokens))

    def _distinct_prompts(self) -> list[Tokens]:
        return list(dict.fromkeys(request.prompt for request in self.requests))

    def _branch(self, logits: Tensor) -> None:
        """From a row for each distinct prompt to one for each request."""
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
            request.append(token, logprob)
            if request.is_open and (reason := request.finish_reason(self._loaded.detokenize)):
                self._remember(row)
                version = self._loaded.weights.version
                request.result.set_result(
                    Sample(request.token_ids, request.logprobs, reason, version)
                )
        beat()

    def _remember(self, row: int) -> None:
        request = self.requests[row]
        if request.cache is not None and (states := self._decoder.copy_of(row)):
            tokens = (*request.prompt, *request.token_ids[:-1])
            request.cache.state = Prefix(self._loaded.weights, tokens, states)

    def _tensor(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, device=self._loaded.model.device)


class PlainBatch(Batch[PlainDecoder]):
    def __init__(self, loaded: LoadedModel, requests: list[Request], use_cache: bool) -> None:
        super().__init__(loaded, PlainDecoder(loaded.model, use_cache), requests)
        self._branch(self._decoder.prefill(self._distinct_prompts()))


class PaddedBatch(Batch[PaddedDecoder]):
    def __init__(self, loaded: LoadedModel, prefill: Prefill) -> None:
        super().__init__(loaded, PaddedDecoder(loaded.model), prefill.requests)
        prompts = self._distinct_prompts()
        known = {row: prefill.known[p] for row, p in enumerate(prompts) if p in prefill.known}
        self._branch(self._decoder.prefill(prompts, known, prefill.new_tokens))

    def absorb(self, others: Sequence["PaddedBatch"]) -> None:
        for batch in (self, *others):
            batch._drop_closed()
        self._decoder.absorb([batch._decoder for batch in others])
        self.requests = [request for batch in (self, *others) for request in batch.requests]


class TunedBatch(Batch[TunedDecoder]):
    def __init__(self, loaded: LoadedModel, requests: list[Request]) -> None:
        super().__init__(loaded, TunedDecoder(loaded.kernels), requests)
        known = [
            (request.prompt[: prefix.reusable(request.prompt)], prefix.states)
            for request in requests
            if (prefix := take_prefix(request, loaded.weights))
        ]
        new = max(request.params.max_new_tokens for request in requests)
        self._sample(self._decoder.prefill([request.prompt for request in requests], known, new))

    def absorb(self, others: Sequence["TunedBatch"]) -> None:
        self._drop_closed()
        for batch in others:
            batch._drop_closed()
            self._decoder.absorb(batch._decoder)
            self.requests = self.requests + batch.requests

    def _open_rows(self) -> list[int]:
        return closing_gaps(super()._open_rows())
