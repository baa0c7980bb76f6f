"""Attention for one new token of each row: over the row's own past, and over its family's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Seating(NamedTuple):
    """Rearranges the rows' queries family by family, so that shared keys are read once."""

    to_families: Tensor
    """As (families, key heads, seats). An empty seat repeats some query."""
    to_rows: Tensor
    bias: Tensor
    """Minus infinity for the rows that have no family."""


class Past(NamedTuple):
    states: Tensor
    """Of one layer, as (2, slots, heads, tokens, width)."""
    mask: Tensor


def seating_of(families: Sequence[int | None], heads: int, group: int, like: Tensor) -> Seating:
    """`families` has each row's. Each of the `heads` of keys serves `group` heads of queries."""
    members: list[list[int]] = [[] for _ in range(1 + max(f for f in families if f is not None))]
    seats = [(0, 0)] * len(families)
    for row, family in enumerate(families):
        if family is not None:
            seats[row] = family, len(members[family])
            members[family].append(row)
    most = max(map(len, members))
    rows = torch.tensor([own + [0] * (most - len(own)) for own in members])
    by_row = torch.arange(len(families) * heads * group).view(-1, heads, group)
    by_seat = torch.arange(rows.numel() * heads * group).view(len(members), heads, most, group)
    family_of, seat_of = torch.tensor(seats).T
    bias = torch.tensor([-math.inf if family is None else 0.0 for family in families])
    return Seating(
        by_row[rows].transpose(1, 2).flatten(2).to(like.device),
        by_seat[family_of, :, seat_of].flatten().to(like.device),
        bias[:, None, None].to(like.device),
    )


def attend(queries: Tensor, own: Past, shared: Past | None, seating: Seating | None) -> Tensor:
    """The queries are (rows, heads, width)."""
    rows, _, width = queries.shape
    result, weight = _part(queries.view(rows, own.states.shape[2], -1, width), own)
    if shared is None or seating is None:
        return result
    seated = queries.view(-1, width).index_select(0, seating.to_families.flatten())
    other, other_weight = _part(seated.view(*seating.to_families.shape, width), shared)
    other = other.reshape(-1, width).index_select(0, seating.to_rows).view(result.shape)
    other_weight = other_weight.flatten()[seating.to_rows].view(weight.shape) + seating.bias
    return result.lerp(other, (other_weight - weight).sigmoid_().to(result.dtype)[..., None])


def _part(queries: Tensor, past: Past) -> tuple[Tensor, Tensor]:
    """Attention over this past alone, and the logarithm of its softmax's denominator."""
    keys, values = past.states
    if has_kernel(queries):
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        result, weight = kernel(queries, keys, values, attn_mask=past.mask)
        return result, weight
    scores = (queries @ keys.mT).float() * queries.shape[-1] ** -0.5 + past.mask
    return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)


def has_kernel(queries: Tensor) -> bool:
    return queries.is_cpu
