"""Decodes with a `transformers` model's own forward pass."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from orchestrator.inference.builtin.kv_cache import BatchKV, PreallocatedCache, slice_kv
from orchestrator.models.architecture import can_select_logits
from orchestrator.models.loading import Model

Prompts = Sequence[Sequence[int]]


class Decoder(Protocol):
    def select(self, rows: Tensor) -> None:
        """Go on with these rows, in this order."""

    def copy_of(self, row: int) -> Any:
        """What the episode's next turn can use, if anything."""

    def advance(self, tokens: Tensor) -> Tensor: ...


class PaddedDecoder:
    """Prompts of any lengths, padded on the left and nowhere else: a sliding window counts
    columns, so a gap inside a row would shorten it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._cache = PreallocatedCache(model.config)

    def prefill(self, prompts: Prompts, known: Mapping[int, BatchKV], new_tokens: int) -> Tensor:
        """Computes the last `new_tokens` of each row. What comes before them must be `known`."""
        width, device = max(map(len, prompts)), self._model.device
        padding = [[0] * (width - len(prompt)) for prompt in prompts]
        ids = [[*pad, *prompt] for pad, prompt in zip(padding, prompts, strict=True)]
        mask = [pad + [1] * (width - len(pad)) for pad in padding]
        self._mask = torch.tensor(mask, device=device)
        if width > new_tokens:
            earlier = {
                row: slice_kv(states, slice(max(len(prompts[row]) - new_tokens, 0)))
                for row, states in known.items()
            }
            self._cache.fill(earlier, len(prompts), width - new_tokens)
        return self._forward(torch.tensor(ids, device=device)[:, -new_tokens:])

    def absorb(self, others: Sequence["PaddedDecoder"]) -> None:
        """Appends their rows, and drops the padding that no row needs."""
        decoders = [self, *others]
        lengths = torch.cat([decoder._mask.sum(-1) for decoder in decoders])
        width = int(lengths.max())
        blocks, row = {}, 0
        for decoder in decoders:
            blocks[row] = slice_kv(decoder._cache.states(), slice(-width, None))
            row += len(decoder._mask)
        self._cache.fill(blocks, len(lengths), width)
        self._mask = (torch.arange(width, 0, -1, device=lengths.device) <= lengths[:, None]).long()

    def copy_of(self, row: int) -> BatchKV:
        """Not a view, which would keep the whole batch's buffers alive."""
        tokens = slice(-int(self._mask[row].sum()), None)
        states = slice_kv(self._cache.states(), tokens, slice(row, row + 1))
        return [(keys.clone(), values.clone()) for keys, values in states]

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
    """Prompts of one length, so no padding and no positions. Without a cache it reads each
    sequence anew for every token, which assumes nothing of the model."""

    def __init__(self, model: Model, use_cache: bool) -> None:
        self._model = model
        self._use_cache = use_cache
        self._options: dict[str, Any] = {"use_cache": use_cache}
        if can_select_logits(model):
            self._options["logits_to_keep"] = 1

    def prefill(self, prompts: Prompts) -> Tensor:
        self._ids = torch.tensor(prompts, device=self._model.device)
        return self._forward(self._ids)

    def copy_of(self, row: int) -> None:
        return None

    def select(self, rows: Tensor) -> None:
        self._ids = self._ids[rows]
        if self._use_cache:
            self._options["cache"].reorder_cache(rows)

    def advance(self, tokens: Tensor) -> Tensor:
        self._ids = torch.cat([self._ids, tokens[:, None]], dim=1)
        return self._forward(tokens[:, None] if self._use_cache else self._ids)

    def _forward(self, ids: Tensor) -> Tensor:
        output = self._model(input_ids=ids, **self._options)
        if self._use_cache:
            self._options["cache"] = output.cache
        logits: Tensor = output.logits
        return logits[:, -1]


@torch.no_grad()
def cache_can_be_shared(model: Model) -> bool:
    """Tries it, because some models keep state that selecting rows of the cache leaves behind."""

    def decode(use_cache: bool) -> Tensor:
        decoder = PlainDecoder(model, use_cache)
        decoder.prefill([range(3, 13), range(13, 23)])
        for rows in ([1, 0, 0], [2, 0]):
            indices = torch.tensor(rows, device=model.device)
            decoder.select(indices)
            logits = decoder.advance(indices + 5)
        return logits.float()

    expected = decode(use_cache=False)
    try:
        error = (decode(use_cache=True) - expected).std() / expected.std()
    except Exception:
        return False
    return bool(error < (1e-4 if model.dtype == torch.float32 else 0.05))


# MKL computes x @ W.T at a fraction of its peak when x has few rows, and W @ x.T much nearer
# to it. Outside this range the usual order is as fast.
TRANSPOSED_ROWS = range(4, 129)


def transposable_layers(model: nn.Module) -> list[nn.Linear]:
    if not torch.backends.mkl.is_available():
        return []
    return [
        layer
        for layer in model.modules()
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32
    ]


@contextmanager
def transposed_matmuls(layers: Sequence[nn.Linear], rows: int) -> Iterator[None]:
    layers = layers if rows in TRANSPOSED_ROWS else []
    for layer in layers:
        vars(layer)["forward"] = partial(_transposed_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _transposed_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    outputs = (layer.weight @ inputs.reshape(-1, layer.in_features).T).T.contiguous()
    if layer.bias is not None:
        outputs += layer.bias
    return outputs.view(*inputs.shape[:-1], layer.out_features)
