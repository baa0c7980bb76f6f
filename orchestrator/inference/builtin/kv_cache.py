"""The KV caches, which allocate ahead so that they are not copied for every token.

`PreallocatedCache` is for a model's own forward pass, and `KVBuffer` for the fused one on a CPU.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

PADDED_SPARE_TOKENS = 32

BatchKV = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values, of shape (rows, heads, tokens, head_dim)."""


class PreallocatedLayer(DynamicLayer):
    """`keys` and `values` are views of buffers that have room for the next few tokens."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._buffers: tuple[Tensor, ...] = ()

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            return self.adopt(key_states, value_states, key_states.shape[2])
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if end > self._buffers[0].shape[2]:
            self._buffers = tuple(_grown(old, end + PADDED_SPARE_TOKENS) for old in self._buffers)
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[:, :, start:end] = states
        return self._set_length(end)

    def adopt(self, keys: Tensor, values: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Starts from these buffers, which are filled up to `length`."""
        self.lazy_initialization(keys, values)
        self._buffers = (keys, values)
        return self._set_length(length)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        length = self.get_seq_length()
        self._buffers = tuple(buffer.index_select(0, beam_idx) for buffer in self._buffers)
        self._set_length(length)

    def states(self) -> tuple[Tensor, Tensor]:
        return self._set_length(self.get_seq_length())

    def _set_length(self, length: int) -> tuple[Tensor, Tensor]:
        keys, values = (buffer[:, :, :length] for buffer in self._buffers)
        self.keys, self.values = keys, values
        return keys, values


class SlidingWindowLayer(PreallocatedLayer):
    """Returns only its window to attention. It keeps the earlier tokens too, so that a later turn
    can continue from any prefix."""

    is_sliding = True

    def __init__(self, window: int) -> None:
        super().__init__()
        self._window = window

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        _, start = self.get_mask_sizes(key_states.shape[2])
        keys, values = super().update(key_states, value_states)
        return keys[:, :, start:], values[:, :, start:]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self.get_seq_length()
        start = max(length - self._window + 1, 0)
        return length - start + query_length, start


class PreallocatedCache(Cache):
    """A `transformers` cache for a batch that is padded on the left."""

    def __init__(self, config: Any) -> None:
        self._preallocated = [
            SlidingWindowLayer(layer.sliding_window)
            if isinstance(layer, DynamicSlidingWindowLayer)
            else PreallocatedLayer()
            for layer in DynamicCache(config=config).layers
        ]
        super().__init__(layers=[*self._preallocated])

    def states(self) -> BatchKV:
        return [layer.states() for layer in self._preallocated]

    def fill(self, blocks: Mapping[int, BatchKV], rows: int, length: int) -> None:
        """Copies in each block, starting at the row that is its key, so that all end at
        `length`."""
        for index, layer in enumerate(self._preallocated):
            keys = {row: states[index][0] for row, states in blocks.items()}
            values = {row: states[index][1] for row, states in blocks.items()}
            layer.adopt(
                _right_aligned(keys, rows, length), _right_aligned(values, rows, length), length
            )


def slice_kv(states: BatchKV, tokens: slice, rows: slice = slice(None)) -> BatchKV:
    return [(keys[rows, :, tokens], values[rows, :, tokens]) for keys, values in states]


def _right_aligned(blocks: Mapping[int, Tensor], rows: int, length: int) -> Tensor:
    first = next(iter(blocks.values()))
    # Zeros, because a mask cannot hide a NaN.
    buffer = first.new_zeros(rows, first.shape[1], length + PADDED_SPARE_TOKENS, first.shape[3])
    for row, block in blocks.items():
        buffer[row : row + len(block), :, length - block.shape[2] : length] = block
    return buffer


def _grown(buffer: Tensor, capacity: int) -> Tensor:
    rows, heads, length, head_dim = buffer.shape
    grown = buffer.new_empty(rows, heads, capacity, head_dim)
    grown[:, :, :length] = buffer
    return grown


SequenceKV = Tensor
"""One sequence's keys and values, of shape (layers, 2, tokens, heads, head_dim). Keys are first."""
FUSED_SPARE_TOKENS = 64


class KVBuffer:
    """Holds sequences in the first slots of one (layers, 2, slots, heads, tokens, head_dim)
    tensor."""

    def __init__(self, like: SequenceKV) -> None:
        layers, _, _, heads, head_dim = like.shape
        self.buffer = like.new_zeros(layers, 2, 0, heads, 0, head_dim)
        self.lengths: list[int] = []

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, slot: int) -> SequenceKV:
        """Returns a view of the slot's sequence."""
        return self.buffer[:, :, slot, :, : self.lengths[slot]].transpose(2, 3)

    def reserve(self, slots: int, tokens: int, spare: int | None = None) -> None:
        """Makes room for this many slots and tokens. If the buffer has to grow, it takes only what
        it needs, plus `spare` tokens."""
        layers, _, has_slots, heads, has_tokens, head_dim = self.buffer.shape
        if slots <= has_slots and tokens <= has_tokens:
            return
        longest = max(self.lengths, default=0)
        tokens = max(tokens, longest)
        tokens += max(FUSED_SPARE_TOKENS, tokens // 8) if spare is None else spare
        # Zeros, because a mask cannot hide a NaN.
        grown = self.buffer.new_zeros(layers, 2, slots, heads, tokens, head_dim)
        grown[:, :, : len(self), :, :longest] = self.buffer[:, :, : len(self), :, :longest]
        self.buffer = grown

    def append(self, states: SequenceKV) -> None:
        """Adds a sequence, for which room must have been reserved."""
        self.lengths.append(states.shape[2])
        self[len(self) - 1].copy_(states)

    def extend(self, other: "KVBuffer") -> None:
        self.reserve(len(self) + len(other), max(other.lengths, default=0))
        for slot in range(len(other)):
            self.append(other[slot])

    def keep(self, slots: Sequence[int]) -> None:
        """Drops all other slots. `slots` must be in `compaction_order`, so that none is overwritten
        before it has moved."""
        for target, source in enumerate(slots):
            if target != source:
                self.lengths[target] = self.lengths[source]
                self[target].copy_(self[source])
        del self.lengths[len(slots) :]

    def filled(self) -> tuple[Tensor, Tensor]:
        """Returns the part of the buffer that is in use, and a mask to add to the attention
        scores."""
        lengths = torch.tensor(self.lengths, device=self.buffer.device)
        columns = torch.arange(max(self.lengths), device=lengths.device)
        is_beyond = (columns >= lengths[:, None])[:, None, None]
        mask = torch.zeros_like(is_beyond, dtype=self.buffer.dtype).masked_fill_(
            is_beyond, -math.inf
        )
        return self.buffer[:, :, : len(self), :, : len(columns)], mask


def compaction_order(kept: Sequence[int]) -> list[int]:
    """Reorders ascending slots so that only the last ones have to move, into the gaps."""
    staying, movers = set(kept), [slot for slot in kept if slot >= len(kept)]
    return [slot if slot in staying else movers.pop() for slot in range(len(kept))]
