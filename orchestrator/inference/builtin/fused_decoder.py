"""Decodes with the fused forward pass, from a KV cache that holds each shared prefix once."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.errors import describe_error
from orchestrator.heartbeat import beat
from orchestrator.inference.builtin.kv_cache import (
    FUSED_SPARE_TOKENS,
    KVBuffer,
    SequenceKV,
    compaction_order,
)
from orchestrator.inference.builtin.prefix_sharing import prefix_groups
from orchestrator.inference.builtin.sampling import Tokens
from orchestrator.models.fused.attention import AttentionBlock, attention_blocks, tree_attention
from orchestrator.models.fused.linear import Projection, SeparateProjections, fuse_projections
from orchestrator.models.fused.transformer import FusedLayer, FusedTransformer
from orchestrator.models.loading import Model
from orchestrator.models.token_tree import TokenTree

PREFILL_CHUNK_TOKENS = {"cpu": 1024, "cuda": 8192}


@dataclass(frozen=True)
class Prefilled:
    states: SequenceKV
    """Of every node."""
    paths: list[list[int]]
    """Each prompt's nodes."""
    hidden: Tensor
    """Of each prompt's last token."""

    def states_of(self, prompt: int, tokens: slice) -> SequenceKV:
        nodes = self.paths[prompt][tokens]
        if not nodes or nodes[-1] - nodes[0] == len(nodes) - 1:
            return self.states.narrow(2, nodes[0] if nodes else 0, len(nodes))
        return self.states.index_select(2, torch.tensor(nodes, device=self.states.device))


def prefill_tree(
    stack: FusedTransformer,
    prompts: Sequence[Tokens],
    known: list[tuple[Tokens, Sequence[SequenceKV]]],
) -> Prefilled:
    """`known` has tokens with their states, in pieces. It is emptied as they are copied."""
    tree, like = TokenTree(), stack.head.weight
    places = []
    for tokens, _ in known:
        first = len(tree)
        tree.add(tokens)
        places.append((first, len(tokens) - (len(tree) - first), len(tokens)))
    done, old_branches = len(tree), len(tree.branches)
    paths = [tree.add(prompt, ends_from=done) for prompt in prompts]
    states = like.new_empty(len(stack.layers), 2, len(tree), stack.kv_heads, stack.head_width)
    while known:
        _copy_cached(known.pop()[1], states, *places.pop())

    ids, positions = (
        torch.tensor(each, device=like.device) for each in (tree.tokens, tree.positions)
    )
    ends, hidden = (
        ids.new_tensor([path[-1] for path in paths]),
        like.new_empty(len(paths), like.shape[1]),
    )
    longest = PREFILL_CHUNK_TOKENS[like.device.type]
    for blocks in _prefill_chunks(
        attention_blocks(tree.branches[old_branches:], like, longest), longest
    ):
        nodes = slice(done, done := done + sum(block.size for block in blocks))
        computed = stack(
            ids[nodes], positions[nodes], partial(_prefill_attention, states, nodes, blocks)
        )
        is_here = (ends >= nodes.start) & (ends < nodes.stop)
        hidden[is_here] = computed[ends[is_here] - nodes.start]
        beat()
    return Prefilled(states, paths, hidden)


def _prefill_attention(
    states: SequenceKV,
    nodes: slice,
    blocks: list[AttentionBlock],
    layer: int,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    all_keys, all_values = states[layer]
    all_keys[nodes], all_values[nodes] = keys, values
    return tree_attention(queries, all_keys, all_values, blocks)


def _copy_cached(
    pieces: Sequence[SequenceKV], target: SequenceKV, node: int, start: int, end: int
) -> None:
    """The tokens from `start` to `end` of the pieces, to the nodes from `node` on."""
    for piece in pieces:
        part = piece[:, :, max(start, 0) : max(end, 0)]
        target.narrow(2, node, part.shape[2]).copy_(part)
        node, start, end = node + part.shape[2], start - piece.shape[2], end - piece.shape[2]


def _prefill_chunks(
    blocks: Iterable[AttentionBlock], longest: int
) -> Iterator[list[AttentionBlock]]:
    together: list[AttentionBlock] = []
    for block in blocks:
        if together and sum(each.size for each in together) + block.size > longest:
            yield together
            together = []
        together.append(block)
    yield together


class QueryGrouping(NamedTuple):
    """Rearranges the rows' queries family by family, so that shared keys are read once."""

    to_families: Tensor
    """As (families, key heads, seats). An empty seat repeats some query."""
    to_rows: Tensor
    bias: Tensor
    """Minus infinity for the rows that have no family."""


class LayerKV(NamedTuple):
    states: Tensor
    """Of one layer, as (2, slots, heads, tokens, width)."""
    mask: Tensor


def group_queries(
    families: Sequence[int | None], heads: int, group: int, like: Tensor
) -> QueryGrouping:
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
    return QueryGrouping(
        by_row[rows].transpose(1, 2).flatten(2).to(like.device),
        by_seat[family_of, :, seat_of].flatten().to(like.device),
        bias[:, None, None].to(like.device),
    )


def decode_attention(
    queries: Tensor, own: LayerKV, shared: LayerKV | None, seating: QueryGrouping | None
) -> Tensor:
    """The queries are (rows, heads, width)."""
    rows, _, width = queries.shape
    result, weight = _attention_with_lse(queries.view(rows, own.states.shape[2], -1, width), own)
    if shared is None or seating is None:
        return result
    seated = queries.view(-1, width).index_select(0, seating.to_families.flatten())
    other, other_weight = _attention_with_lse(
        seated.view(*seating.to_families.shape, width), shared
    )
    other = other.reshape(-1, width).index_select(0, seating.to_rows).view(result.shape)
    other_weight = other_weight.flatten()[seating.to_rows].view(weight.shape) + seating.bias
    return result.lerp(other, (other_weight - weight).sigmoid_().to(result.dtype)[..., None])


def _attention_with_lse(queries: Tensor, past: LayerKV) -> tuple[Tensor, Tensor]:
    """Attention over this past alone, and the logarithm of its softmax's denominator."""
    keys, values = past.states
    if has_flash_kernel(queries):
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        result, weight = kernel(queries, keys, values, attn_mask=past.mask)
        return result, weight
    scores = (queries @ keys.mT).float() * queries.shape[-1] ** -0.5 + past.mask
    return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)


def has_flash_kernel(queries: Tensor) -> bool:
    return queries.is_cpu


log = logging.getLogger(__name__)

COMPILED_ON = ("cuda",)
MAX_RECOMPILATIONS = 64
"""Of one function. Each size that is 1, and each buffer that is full, makes another."""


class Kernels:
    """On a CPU in float32 it holds a copy of the weights, so it must not outlive them."""

    def __init__(self, model: Model) -> None:
        is_packed = model.device.type == "cpu" and model.dtype == torch.float32
        combine = (
            fuse_projections
            if is_packed and model.device.type not in COMPILED_ON
            else SeparateProjections
        )
        self.prefilling = self.decoding = FusedTransformer(model, combine)
        self.head = combine([Projection(self.prefilling.head.weight, None)])
        self.attend = decode_attention
        if model.device.type in COMPILED_ON:
            self.decoding = copy.copy(self.prefilling)
            self.decoding.before_attention = _compiled(FusedLayer.before_attention)
            self.decoding.after_attention = _compiled(FusedLayer.after_attention)
            self.attend = _compiled(decode_attention)
        beat()


_uncompilable: set[object] = set()


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """All layers share the code, at any size. The functions change nothing, so after a failure,
    such as the lack of a C compiler, the plain one can simply take over."""
    limit: dict[str, Any] = {
        "recompile_limit": MAX_RECOMPILATIONS
    }  # torch's overloads leave it out
    fast = torch.compile(function, dynamic=True, fullgraph=True, **limit)

    def call(*arguments: Any) -> Any:
        if function not in _uncompilable:
            try:
                return fast(*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                _uncompilable.add(function)
                log.warning("decoding goes on without torch.compile: %.200s", describe_error(error))
        return function(*arguments)

    return call


@dataclass(eq=False)
class SharedPrefix:
    length: int
    copy: SequenceKV | None = None
    """Made for the first row that ends with a cache to fill, and used for the others too."""


class FusedDecoder:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._prefixes: list[SharedPrefix] = []
        self._prefix_of: list[SharedPrefix | None] = []
        self._seating: QueryGrouping | None = None

    def prefill(
        self, prompts: Sequence[Tokens], known: list[tuple[Tokens, Sequence[SequenceKV]]], new: int
    ) -> Tensor:
        """A row for each prompt, with room for `new` more tokens if those are few."""
        index_of = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}
        done = prefill_tree(self._kernels.prefilling, list(index_of), known)
        indices = [index_of[prompt] for prompt in prompts]
        sharing = [family for family in prefix_groups(prompts) if family.saved]
        self._own, self._shared = KVBuffer(done.states), KVBuffer(done.states)
        self._shared.reserve(len(sharing), max((f.shared for f in sharing), default=0), spare=0)
        self._prefix_of = [None] * len(prompts)
        for family in sharing:
            self._prefixes.append(SharedPrefix(family.shared))
            self._shared.append(done.states_of(indices[family.rows[0]], slice(family.shared)))
            for row in family.rows:
                self._prefix_of[row] = self._prefixes[-1]
        starts = self._starts()
        longest = max(len(prompt) - start for prompt, start in zip(prompts, starts, strict=True))
        self._own.reserve(len(prompts), longest, spare=min(new, FUSED_SPARE_TOKENS))
        for index, start in zip(indices, starts, strict=True):
            self._own.append(done.states_of(index, slice(start, None)))
        return self._kernels.head(done.hidden)[0][indices]

    def absorb(self, other: "FusedDecoder") -> None:
        """Its rows go into free slots where there are any."""
        self._own.extend(other._own)
        self._shared.extend(other._shared)
        self._prefixes += other._prefixes
        self._prefix_of += other._prefix_of
        self._seating = None

    def select(self, rows: Tensor) -> None:
        """They must be in the order of `closing_gaps`."""
        self._own.keep(slots := rows.tolist())
        self._prefix_of = [self._prefix_of[slot] for slot in slots]
        used = set(self._prefix_of)
        kept = compaction_order([slot for slot, each in enumerate(self._prefixes) if each in used])
        self._shared.keep(kept)
        self._prefixes = [self._prefixes[slot] for slot in kept]
        self._seating = None

    def copy_of(self, row: int) -> list[SequenceKV]:
        own, prefix = self._own[row].clone(), self._prefix_of[row]
        if prefix is None:
            return [own]
        if prefix.copy is None:
            prefix.copy = self._shared[self._prefixes.index(prefix)].clone()
        return [prefix.copy, own]

    def advance(self, tokens: Tensor) -> Tensor:
        columns = tokens.new_tensor(self._own.lengths)
        positions, rows = columns + tokens.new_tensor(self._starts()), torch.arange(len(tokens))
        self._own.reserve(len(tokens), max(self._own.lengths) + 1)
        self._own.lengths = [length + 1 for length in self._own.lengths]
        (own, own_mask), rows = self._own.filled(), rows.to(tokens.device)
        shared = self._shared.filled() if self._prefixes else None

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            states = own[layer]
            states[0][rows, :, columns], states[1][rows, :, columns] = keys, values
            if not shared:
                return self._kernels.attend(queries, LayerKV(states, own_mask), None, None)
            common = LayerKV(shared[0][layer], shared[1])
            return self._kernels.attend(
                queries, LayerKV(states, own_mask), common, self._seated(queries)
            )

        return self._kernels.head(self._kernels.decoding(tokens, positions, attend))[0]

    def _starts(self) -> list[int]:
        return [prefix.length if prefix else 0 for prefix in self._prefix_of]

    def _seated(self, queries: Tensor) -> QueryGrouping:
        if self._seating is None:
            slots = {prefix: slot for slot, prefix in enumerate(self._prefixes)}
            of_rows = [slots[prefix] if prefix else None for prefix in self._prefix_of]
            heads = self._kernels.decoding.kv_heads
            self._seating = group_queries(of_rows, heads, queries.shape[1] // heads, queries)
        return self._seating
