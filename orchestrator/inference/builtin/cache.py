"""A key/value cache that doesn't copy itself for every token."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

SPARE_TOKENS = 32

States = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values, as (rows, heads, tokens, width)."""


class RoomyLayer(DynamicLayer):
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
            self._buffers = tuple(_grown(old, end + SPARE_TOKENS) for old in self._buffers)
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


class WindowedLayer(RoomyLayer):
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


class RoomyCache(Cache):
    def __init__(self, config: Any) -> None:
        self._roomy = [
            WindowedLayer(layer.sliding_window)
            if isinstance(layer, DynamicSlidingWindowLayer)
            else RoomyLayer()
            for layer in DynamicCache(config=config).layers
        ]
        super().__init__(layers=[*self._roomy])

    def states(self) -> States:
        return [layer.states() for layer in self._roomy]

    def fill(self, blocks: Mapping[int, States], rows: int, length: int) -> None:
        """Copies in each block from the row that is its key, so that all end at `length`."""
        for index, layer in enumerate(self._roomy):
            keys = {row: states[index][0] for row, states in blocks.items()}
            values = {row: states[index][1] for row, states in blocks.items()}
            layer.adopt(_aligned(keys, rows, length), _aligned(values, rows, length), length)


def sliced(states: States, tokens: slice, rows: slice = slice(None)) -> States:
    return [(keys[rows, :, tokens], values[rows, :, tokens]) for keys, values in states]


def _aligned(blocks: Mapping[int, Tensor], rows: int, length: int) -> Tensor:
    first = next(iter(blocks.values()))
    # Zeros, because a mask can't hide a NaN.
    buffer = first.new_zeros(rows, first.shape[1], length + SPARE_TOKENS, first.shape[3])
    for row, block in blocks.items():
        buffer[row : row + len(block), :, length - block.shape[2] : length] = block
    return buffer


def _grown(buffer: Tensor, capacity: int) -> Tensor:
    rows, heads, length, width = buffer.shape
    grown = buffer.new_empty(rows, heads, capacity, width)
    grown[:, :, :length] = buffer
    return grown
