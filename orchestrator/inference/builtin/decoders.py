"""Two ways to get a batch's next-token logits from a `transformers` model."""

from collections.abc import Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from transformers import Cache

from orchestrator.inference.builtin.cache import roomy_cache
from orchestrator.models.architecture import can_select_logits
from orchestrator.models.loading import Model

Prompts = Sequence[Sequence[int]]


class Decoder(Protocol):
    def prefill(self, prompts: Prompts) -> Tensor: ...

    def select(self, rows: Tensor) -> None:
        """Go on with these rows, in this order. A row may repeat."""

    def advance(self, tokens: Tensor) -> Tensor: ...


class PaddedDecoder:
    """Prompts of any lengths, padded on the left."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._cache = roomy_cache(model.config)

    def prefill(self, prompts: Prompts) -> Tensor:
        width, device = max(map(len, prompts)), self._model.device
        padding = [[0] * (width - len(prompt)) for prompt in prompts]
        ids = [[*pad, *prompt] for pad, prompt in zip(padding, prompts, strict=True)]
        mask = [pad + [1] * (width - len(pad)) for pad in padding]
        self._mask = torch.tensor(mask, device=device)
        return self._forward(torch.tensor(ids, device=device))

    def select(self, rows: Tensor) -> None:
        self._cache.reorder_cache(cast(torch.LongTensor, rows))
        self._mask = self._mask[rows]

    def advance(self, tokens: Tensor) -> Tensor:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._forward(tokens[:, None])

    def _forward(self, ids: Tensor) -> Tensor:
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        logits: Tensor = self._model(
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=positions,
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
        ).logits
        return logits[:, -1]


class PlainDecoder:
    """Prompts of one length, so no padding and no positions. It assumes nothing of the model:
    without a cache that is known to hold the whole state, it reads each sequence anew."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._options: dict[str, Any] = {"logits_to_keep": 1} if can_select_logits(model) else {}
        self._cache: Cache | None = None

    def prefill(self, prompts: Prompts) -> Tensor:
        self._ids = torch.tensor(prompts, device=self._model.device)
        output = self._model(input_ids=self._ids, use_cache=True, **self._options)
        cache = getattr(output, "cache", None)
        keeps_state_elsewhere = getattr(self._model, "_is_stateful", False)
        if isinstance(cache, Cache) and (any(cache.is_linear) or not keeps_state_elsewhere):
            self._cache = cache
        logits: Tensor = output.logits
        return logits[:, -1]

    def select(self, rows: Tensor) -> None:
        self._ids = self._ids[rows]
        if self._cache is not None:
            self._cache.reorder_cache(cast(torch.LongTensor, rows))

    def advance(self, tokens: Tensor) -> Tensor:
        self._ids = torch.cat([self._ids, tokens[:, None]], dim=1)
        if self._cache is None:
            inputs = {"input_ids": self._ids, "use_cache": False}
        else:
            inputs = {"input_ids": tokens[:, None], "use_cache": True, "cache": self._cache}
        logits: Tensor = self._model(**inputs, **self._options).logits
        return logits[:, -1]
