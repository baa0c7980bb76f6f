"""Keys and values of several sequences, in one buffer that has room for their next tokens."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

States = Tensor
"""Of one sequence, as (layers, 2, tokens, heads, width). Keys come first."""
SPARE_TOKENS = 64


class Shelf:
    """Sequences fill the first slots of a buffer of (layers, 2, slots, heads, tokens, width)."""

    def __init__(self, like: States) -> None:
        layers, _, _, heads, width = like.shape
        self.buffer = like.new_zeros(layers, 2, 0, heads, 0, width)
        self.lengths: list[int] = []

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, slot: int) -> States:
        """A view."""
        return self.buffer[:, :, slot, :, : self.lengths[slot]].transpose(2, 3)

    def reserve(self, slots: int, tokens: int, spare: int | None = None) -> None:
        """If it must grow, it takes no more room than it then needs, and `spare` tokens."""
        layers, _, has_slots, heads, has_tokens, width = self.buffer.shape
        if slots <= has_slots and tokens <= has_tokens:
            return
        longest = max(self.lengths, default=0)
        tokens = max(tokens, longest)
        tokens += max(SPARE_TOKENS, tokens // 8) if spare is None else spare
        # Zeros, because a mask can't hide a NaN.
        grown = self.buffer.new_zeros(layers, 2, slots, heads, tokens, width)
        grown[:, :, : len(self), :, :longest] = self.buffer[:, :, : len(self), :, :longest]
        self.buffer = grown

    def append(self, states: States) -> None:
        """There must be room."""
        self.lengths.append(states.shape[2])
        self[len(self) - 1].copy_(states)

    def extend(self, other: "Shelf") -> None:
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


def closing_gaps(kept: Sequence[int]) -> list[int]:
    """An order for rising slots in which only the last ones move, into the gaps."""
    staying, movers = set(kept), [slot for slot in kept if slot >= len(kept)]
    return [slot if slot in staying else movers.pop() for slot in range(len(kept))]
