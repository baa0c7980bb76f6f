"""Attention over a tree of tokens, in which each sees its ancestors alone.

One mask over the whole tree would cost the square of its size. So the queries go in blocks, each
against only those keys that one of them can see.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from orchestrator.models.fused.pointwise import recomputable
from orchestrator.models.token_tree import Branch

# What a block costs beyond its pairs of a query and a key, in such pairs.
CALL_COST = {"cpu": 4_000, "cuda": 1_000_000}
COST_PER_KEY = 16
MASK_ALIGNMENT = 16
SPAN_TOKENS = {"cpu": 256, "cuda": 1024}


class _QuerySpan(NamedTuple):
    """The queries `path[start:end]`."""

    path: list[int]
    start: int
    end: int


@dataclass(frozen=True)
class AttentionBlock:
    size: int
    keys: Tensor | slice
    mask: Tensor | None
    """None where the keys are the queries' own, in a line."""


def attention_blocks(
    branches: Iterable[Branch], like: Tensor, longest: float = math.inf
) -> Iterator[AttentionBlock]:
    """In the order of the nodes. `like` gives the masks their type and device."""
    pieces: list[_QuerySpan] = []
    size, keys = 0, set[int]()
    call = CALL_COST[like.device.type]

    def cost(queries: int, seen: int) -> int:
        return (queries + COST_PER_KEY) * seen + call

    for piece in _query_spans(branches, SPAN_TOKENS[like.device.type], longest):
        own, more = set(piece.path[: piece.end]), piece.end - piece.start
        apart = cost(size, len(keys)) + cost(more, len(own))
        if pieces and (cost(size + more, len(keys | own)) > apart or size + more > longest):
            yield _block(pieces, sorted(keys), like)
            pieces, size, keys = [], 0, set()
        pieces.append(piece)
        size, keys = size + more, keys | own
    if pieces:
        yield _block(pieces, sorted(keys), like)


def tree_attention(
    queries: Tensor, keys: Tensor, values: Tensor, blocks: Sequence[AttentionBlock]
) -> Tensor:
    """From (tokens, heads, width) to (tokens, all widths). The keys may reach further back."""
    results, heads = [], queries.shape[1]
    for block, own in zip(blocks, queries.split([block.size for block in blocks]), strict=True):
        k, v = (
            recomputable(partial(_gather_visible, block.keys, heads), each)
            for each in (keys, values)
        )
        q, is_causal = own.transpose(0, 1)[None], block.mask is None
        results.append(
            functional.scaled_dot_product_attention(
                q, k, v, block.mask, is_causal=is_causal, enable_gqa=own.is_cpu
            )
        )
    return recomputable(_concatenate, *results)


def _gather_visible(places: Tensor | slice, heads: int, states: Tensor) -> Tensor:
    seen = states[places] if isinstance(places, slice) else states.index_select(0, places)
    if not seen.is_cpu:  # a GPU's kernel for masks takes no shared heads
        seen = seen.repeat_interleave(heads // seen.shape[1], 1)
    return seen.transpose(0, 1)[None]


def _concatenate(*results: Tensor) -> Tensor:
    return torch.cat([result[0].transpose(0, 1) for result in results]).flatten(1)


def _query_spans(branches: Iterable[Branch], usual: int, longest: float) -> Iterator[_QuerySpan]:
    """Half of a masked piece's own square is wasted, so a piece is short beside its past."""
    for path, start in branches:
        while start < len(path):
            size = min(max(usual, start // 4) if start else math.inf, longest)
            end = int(min(start + size, len(path)))
            yield _QuerySpan(path, start, end)
            start = end


def _block(pieces: list[_QuerySpan], keys: list[int], like: Tensor) -> AttentionBlock:
    size = sum(piece.end - piece.start for piece in pieces)
    nodes, is_consecutive = torch.tensor(keys), keys[-1] - keys[0] == len(keys) - 1
    places = slice(keys[0], keys[-1] + 1) if is_consecutive else nodes.to(like.device)
    if len(pieces) == 1 and size == len(keys):
        return AttentionBlock(size, places, None)
    hidden = []
    for path, start, end in pieces:
        depths = torch.full_like(nodes, end)
        depths[torch.searchsorted(nodes, torch.tensor(path[:end]))] = torch.arange(end)
        hidden.append(depths > torch.arange(start, end)[:, None])
    # A GPU's kernel would copy, in every layer, a mask whose rows are not aligned.
    mask = like.new_zeros(size, -(-len(keys) // MASK_ALIGNMENT) * MASK_ALIGNMENT)[:, : len(keys)]
    mask.masked_fill_(torch.cat(hidden).to(like.device), -math.inf)
    return AttentionBlock(size, places, mask)
