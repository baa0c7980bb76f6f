"""Decodes with a `transformers` model's own forward pass."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from orchestrator.inference.builtin.kv_cache import BatchKV, PreallocatedCache, slice_kv
from orchestrator.models.architecture import cache_keyword, can_select_logits
from orchestrator.models.device import upload
from orchestrator.models.loading import Model

Prompts = Sequence[Sequence[int]]

# MKL computes x @ W.T at a fraction of its peak speed when x has few rows, and W @ x.T much
# faster. Outside this range of rows, the usual order is just as fast.
TRANSPOSED_ROWS = range(4, 129)


class Decoder(Protocol):
    """Computes the next-token logits of a batch, and owns its KV cache."""

    def select(self, rows: Sequence[int]) -> None:
        """Keeps only these rows, in this order."""

    def copy_cache(self, row: int) -> Any:
        """Returns a row's keys and values for the episode's next turn, or None if it cannot."""

    def step(self, tokens: Tensor) -> Tensor:
        """Feeds one token to each row, and returns the logits for the next."""


class PaddedDecoder:
    """Decodes prompts of any lengths. They are padded only on the left, because a sliding window
    counts columns, and a gap inside a row would shorten it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._cache = PreallocatedCache(model.config)
        self._cache_keyword = cache_keyword(model)

    def prefill(self, prompts: Prompts, cached: Mapping[int, BatchKV], new_tokens: int) -> Tensor:
        """Computes the last `new_tokens` of each row. All earlier tokens must be in `cached`."""
        width, device = max(map(len, prompts)), self._model.device
        padding = [[0] * (width - len(prompt)) for prompt in prompts]
        ids = [[*pad, *prompt] for pad, prompt in zip(padding, prompts, strict=True)]
        mask = [pad + [1] * (width - len(pad)) for pad in padding]
        self._mask = upload(mask, device)
        self._padding = [len(pad) for pad in padding]
        """What the mask says, where the host can read it without waiting for the device."""
        if width > new_tokens:
            earlier = {
                row: slice_kv(states, slice(max(len(prompts[row]) - new_tokens, 0)))
                for row, states in cached.items()
            }
            self._cache.fill(earlier, len(prompts), width - new_tokens)
        return self._forward(upload(ids, device)[:, -new_tokens:])

    def merge(self, others: Sequence["PaddedDecoder"]) -> None:
        """Appends the other decoders' rows, and drops the padding that no row needs."""
        decoders = [self, *others]
        lengths = [each._mask.shape[1] - pad for each in decoders for pad in each._padding]
        width, device = max(lengths), self._mask.device
        blocks, row = {}, 0
        for decoder in decoders:
            blocks[row] = slice_kv(decoder._cache.states(), slice(-width, None))
            row += len(decoder._mask)
        self._cache.fill(blocks, len(lengths), width)
        self._padding = [width - length for length in lengths]
        columns = torch.arange(width, device=device)
        self._mask = (columns >= upload(self._padding, device)[:, None]).long()

    def copy_cache(self, row: int) -> BatchKV:
        """It copies, because a view would keep the whole batch's buffers alive."""
        tokens = slice(self._padding[row], None)
        states = slice_kv(self._cache.states(), tokens, slice(row, row + 1))
        return [(keys.clone(), values.clone()) for keys, values in states]

    def select(self, rows: Sequence[int]) -> None:
        indices = upload(rows, self._mask.device)
        self._cache.reorder_cache(cast(torch.LongTensor, indices))
        self._mask, self._padding = self._mask[indices], [self._padding[row] for row in rows]

    def step(self, tokens: Tensor) -> Tensor:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._forward(tokens[:, None])

    def _forward(self, ids: Tensor) -> Tensor:
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        logits: Tensor = self._model(
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_keyword: self._cache},
        ).logits
        return logits[:, -1]


class PlainDecoder:
    """Decodes prompts of one length, and so needs no padding or position ids. Without a cache it
    recomputes each sequence for every token, which works for any model."""

    def __init__(self, model: Model, use_cache: bool) -> None:
        self._model = model
        self._use_cache = use_cache
        self._cache_keyword = cache_keyword(model)
        self._options: dict[str, Any] = {"use_cache": use_cache}
        if can_select_logits(model):
            self._options["logits_to_keep"] = 1

    @property
    def cache(self) -> Any:
        return self._options.get(self._cache_keyword)

    def prefill(self, prompts: Prompts) -> Tensor:
        self._ids = upload(prompts, self._model.device)
        return self._forward(self._ids)

    def copy_cache(self, row: int) -> None:
        return None

    def select(self, rows: Sequence[int]) -> None:
        indices = upload(rows, self._ids.device)
        self._ids = self._ids[indices]
        if self._use_cache:
            self.cache.reorder_cache(indices)

    def step(self, tokens: Tensor) -> Tensor:
        self._ids = torch.cat([self._ids, tokens[:, None]], dim=1)
        return self._forward(tokens[:, None] if self._use_cache else self._ids)

    def _forward(self, ids: Tensor) -> Tensor:
        output = self._model(input_ids=ids, **self._options)
        if self._use_cache:
            self._options[self._cache_keyword] = output[self._cache_keyword]
        logits: Tensor = output.logits
        return logits[:, -1]


@torch.no_grad()
def cache_can_be_shared(model: Model) -> bool:
    """Tests whether selecting rows of the model's cache works. Some models keep other state, which
    that leaves behind."""

    def decode(use_cache: bool) -> Tensor:
        decoder = PlainDecoder(model, use_cache)
        decoder.prefill([range(3, 13), range(13, 23)])
        for rows in ([1, 0, 0], [2, 0]):
            decoder.select(rows)
            logits = decoder.step(upload(rows, model.device) + 5)
        return logits.float()

    expected = decode(use_cache=False)
    try:
        error = (decode(use_cache=True) - expected).std() / expected.std()
    except Exception:
        return False
    return bool(error < (1e-4 if model.dtype == torch.float32 else 0.05))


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
    """Makes the layers compute W @ x.T during the block, if that is faster for this many rows."""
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
