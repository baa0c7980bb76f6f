"""The KV caches, which allocate ahead so that they are not copied for every token."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

PADDED_SPARE_TOKENS = 32

BatchKV = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values, as (rows, heads, tokens, width)."""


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
        return self._show(end)

    def adopt(self, keys: Tensor, values: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Starts from these buffers, which are filled up to `length`."""
        self.lazy_initialization(keys, values)
        self._buffers = (keys, values)
        return self._show(length)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        length = self.get_seq_length()
        self._buffers = tuple(buffer.index_select(0, beam_idx) for buffer in self._buffers)
        self._show(length)

    def states(self) -> tuple[Tensor, Tensor]:
        return self._show(self.get_seq_length())

    def _show(self, length: int) -> tuple[Tensor, Tensor]:
        keys, values = (buffer[:, :, :length] for buffer in self._buffers)
        self.keys, self.values = keys, values
        return keys, values


class SlidingWindowLayer(PreallocatedLayer):
    """Shows attention only its window. It keeps what came before, so that a later turn can go on
    from any prefix."""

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
    def __init__(self, config: Any) -> None:
        self._roomy = [
            SlidingWindowLayer(layer.sliding_window)
            if isinstance(layer, DynamicSlidingWindowLayer)
            else PreallocatedLayer()
            for layer in DynamicCache(config=config).layers
        ]
        super().__init__(layers=[*self._roomy])

    def states(self) -> BatchKV:
        return [layer.states() for layer in self._roomy]

    def fill(self, blocks: Mapping[int, BatchKV], rows: int, length: int) -> None:
        """Copies in each block from the row that is its key, so that all end at `length`."""
        for index, layer in enumerate(self._roomy):
            keys = {row: states[index][0] for row, states in blocks.items()}
            values = {row: states[index][1] for row, states in blocks.items()}
            layer.adopt(_aligned(keys, rows, length), _aligned(values, rows, length), length)


def slice_kv(states: BatchKV, tokens: slice, rows: slice = slice(None)) -> BatchKV:
    return [(keys[rows, :, tokens], values[rows, :, tokens]) for keys, values in states]


def _aligned(blocks: Mapping[int, Tensor], rows: int, length: int) -> Tensor:
    first = next(iter(blocks.values()))
    # Zeros, because a mask can't hide a NaN.
    buffer = first.new_zeros(rows, first.shape[1], length + PADDED_SPARE_TOKENS, first.shape[3])
    for row, block in blocks.items():
        buffer[row : row + len(block), :, length - block.shape[2] : length] = block
    return buffer


def _grown(buffer: Tensor, capacity: int) -> Tensor:
    rows, heads, length, width = buffer.shape
    grown = buffer.new_empty(rows, heads, capacity, width)
    grown[:, :, :length] = buffer
    return grown


SequenceKV = Tensor
"""Of one sequence, as (layers, 2, tokens, heads, width). Keys come first."""
FUSED_SPARE_TOKENS = 64


class KVBuffer:
    """Sequences fill the first slots of a buffer of (layers, 2, slots, heads, tokens, width)."""

    def __init__(self, like: SequenceKV) -> None:
        layers, _, _, heads, width = like.shape
        self.buffer = like.new_zeros(layers, 2, 0, heads, 0, width)
        self.lengths: list[int] = []

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, slot: int) -> SequenceKV:
        """A view."""
        return self.buffer[:, :, slot, :, : self.lengths[slot]].transpose(2, 3)

    def reserve(self, slots: int, tokens: int, spare: int | None = None) -> None:
        """If it must grow, it takes no more room than it then needs, and `spare` tokens."""
        layers, _, has_slots, heads, has_tokens, width = self.buffer.shape
        if slots <= has_slots and tokens <= has_tokens:
            return
        longest = max(self.lengths, default=0)
        tokens = max(tokens, longest)
        tokens += max(FUSED_SPARE_TOKENS, tokens // 8) if spare is None else spare
        # Zeros, because a mask can't hide a NaN.
        grown = self.buffer.new_zeros(layers, 2, slots, heads, tokens, width)
        grown[:, :, : len(self), :, :longest] = self.buffer[:, :, : len(self), :, :longest]
        self.buffer = grown

    def append(self, states: SequenceKV) -> None:
        """There must be room."""
        self.lengths.append(states.shape[2])
        self[len(self) - 1].copy_(states)

    def extend(self, other: "KVBuffer") -> None:
        self.reserve(len(self) + len(other), max(other.lengths, default=0))
        for slot in range(len(other)):
            self.append(other[slot])

    def keep(self, slots: Sequence[int]) -> None:
        """In the order of `closing_gaps`, so that none is written over before it has moved."""
        for target, source in enumerate(slots):
            if target != source:
                self.lengths[target] = self.lengths[source]
                self[target].copy_(self[source])
        del self.lengths[len(slots) :]

    def filled(self) -> tuple[Tensor, Tensor]:
        """The part of the buffer that is in use, and a mask to add to the scores."""
        lengths = torch.tensor(self.lengths, device=self.buffer.device)
        columns = torch.arange(max(self.lengths), device=lengths.device)
        is_beyond = (columns >= lengths[:, None])[:, None, None]
        mask = torch.zeros_like(is_beyond, dtype=self.buffer.dtype).masked_fill_(
            is_beyond, -math.inf
        )
        return self.buffer[:, :, : len(self), :, : len(columns)], mask


def compaction_order(kept: Sequence[int]) -> list[int]:
    """An order for rising slots in which only the last ones move, into the gaps."""
    staying, movers = set(kept), [slot for slot in kept if slot >= len(kept)]
    return [slot if slot in staying else movers.pop() for slot in range(len(kept))]
