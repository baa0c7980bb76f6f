"""Cascade attention: a decoding step reads a prefix's keys and values once for all its rows.

On a CPU, reading them for each row would take about half of the step.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

MIN_SAVED_ELEMENTS = 2**17
"""Of one layer's keys. Attending in two parts costs about as much as reading this many."""
MAX_PADDING_FACTOR = 4


def attention_with_lse(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """Attention on a CPU, and the log-sum-exp of its scores. Without a mask it is causal."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    result, lse = kernel(query, key, value, is_causal=mask is None, attn_mask=mask, scale=scale)
    return result, lse


class PrefixAttention:
    """The attention of each row to its group's prefix. The caller combines that with the attention
    to the row's own tokens, by their log-sum-exps."""

    def __init__(self, group_of: Sequence[int | None], groups: int) -> None:
        """`group_of` has each row's group, or None if it shares nothing."""
        members: list[list[int]] = [[] for _ in range(groups)]
        places = [(0, 0)] * len(group_of)
        for row, group in enumerate(group_of):
            if group is not None:
                places[row] = group, len(members[group])
                members[group].append(row)
        most = max(map(len, members))
        self.members = torch.tensor([own + [0] * (most - len(own)) for own in members])
        """Each group's rows. A smaller group is padded with row 0."""
        self._places = torch.tensor(places).T
        self._bias = torch.tensor([[[-math.inf if each is None else 0.0]] for each in group_of])
        self._indices: dict[torch.Size, tuple[Tensor, Tensor]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None = None
    ) -> tuple[Tensor, Tensor]:
        """Like `attention_with_lse`, for one token's queries of shape (rows, KV heads, query heads
        for each, head_dim). The other tensors have a row for each group."""
        head_dim, (to_groups, to_rows) = query.shape[-1], self._rearranging(query.shape[:3])
        grouped = query.reshape(-1, head_dim).index_select(0, to_groups.flatten())
        result, lse = attention_with_lse(
            grouped.view(*to_groups.shape, -1), key, value, mask, scale
        )
        result = result.reshape(-1, head_dim).index_select(0, to_rows).view(query.shape)
        return result, lse.flatten()[to_rows].view(query.shape[:3]) + self._bias

    def _rearranging(self, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """Returns indices that order all queries by group, and indices that order them back."""
        if shape not in self._indices:
            (groups, most), (group_of, member_of) = self.members.shape, self._places
            by_row = torch.arange(shape.numel()).view(shape)
            to_groups = by_row[self.members].transpose(1, 2).flatten(2)
            by_member = torch.arange(to_groups.numel()).view(groups, shape[1], most, shape[2])
            self._indices[shape] = to_groups, by_member[group_of, :, member_of].flatten()
        return self._indices[shape]


class SharedPrompts:
    """In a padded batch, the rows of a group are equal except in the last `own_columns`."""

    def __init__(self, prompts: Sequence[Hashable], own_columns: int, min_saved: int) -> None:
        self.own_columns, self._min_saved = own_columns, min_saved
        self._groups: dict[Hashable, int] = {}
        self._copies: dict[Hashable, tuple[Tensor, Tensor]] = {}
        """Each layer's shared columns, with a row for each group."""
        self.set_rows(prompts)

    def set_rows(self, prompts: Sequence[Hashable]) -> None:
        """Takes the prompts of the rows that remain."""
        if 2 * len(distinct := dict.fromkeys(prompts)) <= len(self._groups) or not self._groups:
            self._groups, self._copies = {each: n for n, each in enumerate(distinct)}, {}
        groups, most = len(self._groups), max(Counter(prompts).values(), default=0)
        is_even = groups * most <= MAX_PADDING_FACTOR * len(prompts)
        self._saved_rows = len(prompts) - groups if is_even else 0
        if self._saved_rows > 0:
            self._to_prompts = PrefixAttention([self._groups[each] for each in prompts], groups)

    def attend(
        self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Like `attention_with_lse`, for the queries of one token."""
        _, heads, width, head_dim = key.shape
        shared = width - self.own_columns
        if shared <= 0 or self._saved_rows * shared * heads * head_dim <= self._min_saved:
            return attention_with_lse(query, key, value, mask, scale)
        first = self._to_prompts.members[:, 0]
        if layer not in self._copies:
            self._copies[layer] = key[first, :, :shared], value[first, :, :shared]
        # Columns leave at the left, with a sliding window or with the longest row.
        keys, values = (each[:, :, -shared:] for each in self._copies[layer])
        common, common_lse = self._to_prompts(query, keys, values, mask[first, ..., :shared], scale)
        own, own_lse = attention_with_lse(
            query, key[:, :, shared:], value[:, :, shared:], mask[..., shared:], scale
        )
        share = own_lse.neg().add_(common_lse).sigmoid_().to(own.dtype)[..., None]
        return own.lerp_(common, share), torch.logaddexp(own_lse, common_lse)
