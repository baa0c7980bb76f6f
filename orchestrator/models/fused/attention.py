"""Attention over a prefix tree, in which each token attends only to its ancestors.

One mask over the whole tree would cost the square of its size. So the queries go in blocks, and
each block is computed only against the keys that some query in it can see. The masked blocks here
work on any device, and `varlen_attention` has faster ones for a GPU.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from orchestrator.models.device import device_kind, upload
from orchestrator.models.fused.pointwise import recomputable
from orchestrator.models.token_tree import Branch

# A block's overhead for each call and for each key, in units of one query-key pair.
CALL_COST = {"cpu": 4_000, "gpu": 1_000_000}
COST_PER_KEY = 16
MASK_ALIGNMENT = 16
SPAN_TOKENS = {"cpu": 256, "gpu": 1024}


class QuerySpan(NamedTuple):
    """The queries `path[start:end]`."""

    path: list[int]
    start: int
    end: int


class AttentionBlock(Protocol):
    """`size` consecutive queries, and the keys that they attend to."""

    @property
    def size(self) -> int: ...

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Takes the block's queries, and the keys and values of the whole tree. Each of them, and
        the result, is (tokens, heads, head_dim)."""


@dataclass(frozen=True)
class MaskedBlock:
    size: int
    keys: Tensor | slice
    mask: Tensor | None
    """None if the block is ordinary causal attention over its own tokens."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        gather = partial(_gather_visible, self.keys, queries.shape[1])
        result = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None],
            recomputable(gather, keys),
            recomputable(gather, values),
            self.mask,
            is_causal=self.mask is None,
            enable_gqa=queries.is_cpu,
        )
        return result[0].transpose(0, 1)


def attention_blocks(
    branches: Iterable[Branch],
    like: Tensor,
    longest: float = math.inf,
    window: int | None = None,
    sinks: int = 0,
    ahead: Mapping[int, int] | None = None,
) -> Iterator[MaskedBlock]:
    """Yields the blocks in node order. It merges neighbouring spans of queries wherever that is
    estimated to be cheaper. The masks get the dtype and device of `like`. With a `window`, a query
    sees only that many of the latest nodes on its path, and the first `sinks` of them. `ahead`
    says how many of the following nodes on its path a node sees too."""
    ahead = ahead or {}
    spans: list[QuerySpan] = []
    size, keys = 0, set[int]()
    call = CALL_COST[device_kind(like.device)]

    def cost(queries: int, visible: int) -> int:
        return (queries + COST_PER_KEY) * visible + call

    for span in query_spans(branches, SPAN_TOKENS[device_kind(like.device)], longest):
        first = max(0, span.start - window + 1) if window else 0
        last = span.end + ahead.get(span.path[span.end - 1], 0)
        own, more = {*span.path[:sinks], *span.path[first:last]}, span.end - span.start
        separate_cost = cost(size, len(keys)) + cost(more, len(own))
        if spans and (cost(size + more, len(keys | own)) > separate_cost or size + more > longest):
            yield _block(spans, sorted(keys), like, window, sinks, ahead)
            spans, size, keys = [], 0, set()
        spans.append(span)
        size, keys = size + more, keys | own
    if spans:
        yield _block(spans, sorted(keys), like, window, sinks, ahead)


def tree_attention(
    queries: Tensor, keys: Tensor, values: Tensor, blocks: Sequence[AttentionBlock]
) -> Tensor:
    """Takes (tokens, heads, head_dim) and returns (tokens, heads * head_dim). The keys and values
    may also include earlier, cached tokens."""
    parts = queries.split([block.size for block in blocks]) if len(blocks) > 1 else [queries]
    results = [block.attend(own, keys, values) for block, own in zip(blocks, parts, strict=True)]
    if len(results) == 1 and results[0].is_contiguous():
        return results[0].flatten(1)
    return recomputable(_concatenate, *results)


def _gather_visible(indices: Tensor | slice, heads: int, states: Tensor) -> Tensor:
    visible = states[indices] if isinstance(indices, slice) else states.index_select(0, indices)
    if not visible.is_cpu:  # the GPU's masked kernel does not support grouped-query attention
        visible = visible.repeat_interleave(heads // visible.shape[1], 1)
    return visible.transpose(0, 1)[None]


def _concatenate(*results: Tensor) -> Tensor:
    return torch.cat(results).flatten(1)


def query_spans(branches: Iterable[Branch], min_size: float, longest: float) -> Iterator[QuerySpan]:
    """A masked span wastes half of its own square, so spans are kept short relative to the prefix
    that they attend to."""
    for path, start in branches:
        while start < len(path):
            size = min(max(min_size, start // 4) if start else math.inf, longest)
            end = int(min(start + size, len(path)))
            yield QuerySpan(path, start, end)
            start = end


def _block(
    spans: list[QuerySpan],
    keys: list[int],
    like: Tensor,
    window: int | None,
    sinks: int,
    ahead: Mapping[int, int],
) -> MaskedBlock:
    size = sum(span.end - span.start for span in spans)
    nodes, is_consecutive = torch.tensor(keys), keys[-1] - keys[0] == len(keys) - 1
    indices = slice(keys[0], keys[-1] + 1) if is_consecutive else upload(nodes, like.device)
    if len(spans) == 1 and size == len(keys) <= (window or size) and not ahead:
        return MaskedBlock(size, indices, None)
    masked = []
    for path, start, end in spans:
        first = max(0, start - window + 1) if window else 0
        last = end + ahead.get(path[end - 1], 0)
        depths, own = torch.full_like(nodes, last), torch.arange(start, end)[:, None]
        for seen in (range(sinks), range(first, last)):
            places = torch.searchsorted(nodes, nodes.new_tensor(path[seen.start : seen.stop]))
            depths[places] = torch.arange(seen.start, seen.stop)
        further = nodes.new_tensor([[ahead.get(n, 0)] for n in path[start:end]]) if ahead else 0
        is_hidden = depths > own + further
        if window:
            is_hidden |= (depths <= own - window) & (depths >= sinks)
        masked.append(is_hidden)
    # If the mask's rows were not aligned, the GPU's kernel would copy it in every layer.
    mask = like.new_zeros(size, -(-len(keys) // MASK_ALIGNMENT) * MASK_ALIGNMENT)[:, : len(keys)]
    mask.masked_fill_(upload(torch.cat(masked), like.device), -math.inf)
    return MaskedBlock(size, indices, mask)
