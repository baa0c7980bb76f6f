"""Attention over a prefix tree for a model's own layers, with sliding windows, sinks and soft caps.

It takes the blocks of the fused path, so no matrix of all scores ever exists.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from orchestrator.models.device import device_kind
from orchestrator.models.fused.attention import (
    SPAN_TOKENS,
    MaskedBlock,
    attention_blocks,
    tree_attention,
)
from orchestrator.models.fused.varlen_attention import has_varlen_attention, varlen_blocks
from orchestrator.models.token_tree import Branch, TokenTree
from orchestrator.models.vision.keys import image_runs

MAX_FLASH_HEAD_DIM, HEAD_DIM_ALIGNMENT = 256, 8
CAPPED_BLOCK_TOKENS = 128
"""No kernel applies a soft cap, so the scores of this many queries exist at a time."""


class Scoring(NamedTuple):
    """How a layer turns the products of queries and keys into weights."""

    scale: float
    window: int | None = None
    sinks: Tensor | None = None
    """A score for each head, which takes part in the softmax but has no value."""
    cap: float | None = None


class TreeAttention:
    """The attention of one pass. Layers of one kind share their indices and masks."""

    def __init__(self, tree: TokenTree, attends_within_images: bool = False) -> None:
        self._tree = tree
        runs = image_runs(tree.tokens) if attends_within_images else []
        self._ahead = {node: run[-1] - node for run in runs for node in run}
        self._longest = max(len(branch.path) for branch in tree.branches)
        self._blocks: dict[tuple[int | None, bool, bool, bool], list[Any]] = {}

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Takes and returns (tokens, heads, head_dim)."""
        width = values.shape[2]
        if scoring.sinks is not None:
            if scoring.cap:
                raise ValueError("its attention has both sinks and a soft cap")
            queries, keys, values = _with_sink(queries, keys, values, scoring.sinks / scoring.scale)
        # The blocks divide the scores by the square root of the head size.
        if not math.isclose(factor := scoring.scale * queries.shape[2] ** 0.5, 1):
            queries = queries * factor
        blocks = self._blocks_for(queries, values, scoring)
        if isinstance(blocks[0], MaskedBlock) and (scoring.cap or not queries.is_cpu):
            blocks = [_RecomputedBlock(block, scoring.cap) for block in blocks]
        result = tree_attention(queries, keys, values, blocks)
        return result.view(*queries.shape[:2], -1)[..., :width]

    def _blocks_for(self, queries: Tensor, values: Tensor, scoring: Scoring) -> list[Any]:
        window = scoring.window if scoring.window and scoring.window < self._longest else None
        (_, heads, head_dim), device = queries.shape, queries.device
        has_sink = scoring.sinks is not None
        is_varlen = (
            not (window or scoring.cap or self._ahead)
            and head_dim == values.shape[2] <= MAX_FLASH_HEAD_DIM
            and has_varlen_attention(device, queries.dtype, heads, values.shape[1], head_dim)
        )
        if (key := (window, has_sink, bool(scoring.cap), is_varlen)) not in self._blocks:
            branches = self._tree.branches
            if has_sink:
                branches = [Branch([len(self._tree), *path], start + 1) for path, start in branches]
            longest = SPAN_TOKENS[device_kind(device)] if window else math.inf
            longest = CAPPED_BLOCK_TOKENS if scoring.cap else longest
            self._blocks[key] = list(
                varlen_blocks(branches, device)
                if is_varlen
                else attention_blocks(
                    branches, queries, longest, window, int(has_sink), self._ahead
                )
            )
        return self._blocks[key]


@dataclass(frozen=True)
class _RecomputedBlock:
    """A masked block that keeps only its inputs for the backward pass. Otherwise it would keep its
    scores if they are capped, and on a GPU a copy of its keys for each query head."""

    block: MaskedBlock
    cap: float | None

    @property
    def size(self) -> int:
        return self.block.size

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        attend = partial(_capped, self.block, self.cap) if self.cap else self.block.attend
        result: Tensor = checkpoint(attend, queries, keys, values, use_reentrant=False)
        return result


def _capped(
    block: MaskedBlock, cap: float, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    grouped = queries.unflatten(1, (keys.shape[1], -1)) / (queries.shape[2] ** 0.5 * cap)
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys[block.keys]).tanh() * cap
    mask = block.mask
    if mask is None:
        mask = scores.new_full(scores.shape[2:], -math.inf).triu_(1)
    weights = (scores + mask).softmax(-1, torch.float32).to(values.dtype)
    return torch.einsum("hgqk,khd->qhgd", weights, values[block.keys]).flatten(1, 2)


def _with_sink(queries: Tensor, keys: Tensor, values: Tensor, scores: Tensor) -> list[Tensor]:
    """The sink becomes one more key, with a value of zero, so that no kernel needs to know of it.
    Only that key reads an added dimension of the queries, which holds the score."""
    added = functional.pad(scores[:, None].to(queries.dtype), (0, HEAD_DIM_ALIGNMENT - 1))
    queries = torch.cat([queries, added.expand(len(queries), -1, -1)], -1)
    keys, values = (functional.pad(x, (0, HEAD_DIM_ALIGNMENT, 0, 0, 0, 1)) for x in (keys, values))
    keys[-1, :, -HEAD_DIM_ALIGNMENT].fill_(1)
    return [queries, keys, values]
