"""The requests that are being decoded, and how newcomers join them."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import torch

from orchestrator.inference.builtin.batches import LoadedModel, PaddedBatch, PlainBatch, TunedBatch
from orchestrator.inference.builtin.prefixes import plan_prefills
from orchestrator.inference.builtin.request import Request, failing

AnyBatch = TypeVar("AnyBatch", PaddedBatch, PlainBatch, TunedBatch)
Mergeable = TypeVar("Mergeable", PaddedBatch, TunedBatch)


class Running(ABC, Generic[AnyBatch]):
    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._batches: list[AnyBatch] = []

    def __len__(self) -> int:
        return sum(batch.open_requests for batch in self._batches)

    @torch.no_grad()
    def advance(self) -> None:
        """One more token for each request."""
        self._drop_ended()
        for batch in self._batches:
            with failing(batch.requests):
                batch.advance()

    @abstractmethod
    def admit(self, requests: list[Request]) -> None:
        """Gives each its first token, apart from the running ones, which a bad prompt spares."""

    def _drop_ended(self) -> None:
        self._batches = [batch for batch in self._batches if batch.open_requests]


class OneBatch(Running[Mergeable]):
    @abstractmethod
    def _start(self, requests: list[Request]) -> None: ...

    @torch.no_grad()
    def admit(self, requests: list[Request]) -> None:
        self._drop_ended()
        self._start(requests)
        self._drop_ended()
        if len(self._batches) > 1:
            with failing([request for batch in self._batches for request in batch.requests]):
                self._batches[0].absorb(self._batches[1:])
            del self._batches[1:]


class OnePaddedBatch(OneBatch[PaddedBatch]):
    def _start(self, requests: list[Request]) -> None:
        for prefill in plan_prefills(requests, self._loaded.weights):
            with failing(prefill.requests):
                self._batches.append(PaddedBatch(self._loaded, prefill))


class OneTunedBatch(OneBatch[TunedBatch]):
    def _start(self, requests: list[Request]) -> None:
        self._batches.append(TunedBatch(self._loaded, requests))


class SeparateBatches(Running[PlainBatch]):
    """For a model that can't be padded: the batches take turns, a token at a time."""

    def __init__(self, loaded: LoadedModel, use_cache: bool) -> None:
        super().__init__(loaded)
        self._use_cache = use_cache

    @torch.no_grad()
    def admit(self, requests: list[Request]) -> None:
        for length in sorted({len(request.prompt) for request in requests}):
            alike = [request for request in requests if len(request.prompt) == length]
            with failing(alike):
                self._batches.append(PlainBatch(self._loaded, alike, self._use_cache))
