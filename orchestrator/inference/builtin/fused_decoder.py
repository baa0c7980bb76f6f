"""Decodes with the fused forward pass on a CPU. Its KV cache holds each shared prefix once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from orchestrator.heartbeat import beat
from orchestrator.inference.builtin.cascade_attention import PrefixAttention, attention_with_lse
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
from orchestrator.models.fused.transformer import FusedTransformer
from orchestrator.models.text_model import Model
from orchestrator.models.token_tree import TokenTree
from orchestrator.models.vision.inputs import place_images
from orchestrator.models.vision.keys import plain_ids

PREFILL_CHUNK_TOKENS = 1024


class Kernels:
    """The model as the decoder runs it, which in float32 is with fused, prepacked weights. Those
    are a copy, so this must not outlive a weight update."""

    def __init__(self, model: Model) -> None:
        combine = fuse_projections if model.dtype == torch.float32 else SeparateProjections
        self.model, self.transformer = model, FusedTransformer(model, combine)
        self.head = combine([Projection(self.transformer.head.weight, None)])
        beat()


@dataclass(eq=False)
class SharedPrefix:
    length: int
    copy: SequenceKV | None = None
    """Made when the first row with an episode cache finishes, and reused for the group's others."""


class FusedDecoder:
    """`prefix_cache` holds each shared prefix once, and `row_cache` the rest of each row."""

    def __init__(self, kernels: Callable[[], Kernels]) -> None:
        self._current_kernels = kernels
        self._prefixes: list[SharedPrefix] = []
        self._prefix_of: list[SharedPrefix | None] = []
        self._to_prefixes: PrefixAttention | None = None

    @property
    def _kernels(self) -> Kernels:
        """They are asked for anew each time, because a weight update replaces them."""
        return self._current_kernels()

    def prefill(
        self,
        prompts: Sequence[Tokens],
        cached: list[tuple[Tokens, Sequence[SequenceKV]]],
        new_tokens: int,
    ) -> Tensor:
        """Starts a row for each prompt, and returns the logits. It reserves room for `new_tokens`,
        up to a limit."""
        index_of = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}
        done = prefill_tree(self._kernels, list(index_of), cached)
        indices = [index_of[prompt] for prompt in prompts]
        sharing = [group for group in prefix_groups(prompts) if group.saved]
        self.row_cache, self.prefix_cache = KVBuffer(done.states), KVBuffer(done.states)
        self.prefix_cache.reserve(
            len(sharing), max((g.shared for g in sharing), default=0), spare=0
        )
        self._prefix_of = [None] * len(prompts)
        for group in sharing:
            self._prefixes.append(SharedPrefix(group.shared))
            self.prefix_cache.append(done.states_of(indices[group.rows[0]], slice(group.shared)))
            for row in group.rows:
                self._prefix_of[row] = self._prefixes[-1]
        starts = self._prefix_lengths()
        longest = max(len(prompt) - start for prompt, start in zip(prompts, starts, strict=True))
        self.row_cache.reserve(len(prompts), longest, spare=min(new_tokens, FUSED_SPARE_TOKENS))
        for index, start in zip(indices, starts, strict=True):
            self.row_cache.append(done.states_of(index, slice(start, None)))
        return self._kernels.head(done.hidden)[0][indices]

    def merge(self, other: "FusedDecoder") -> None:
        """Appends the other decoder's rows, into free slots if there are any."""
        self.row_cache.extend(other.row_cache)
        self.prefix_cache.extend(other.prefix_cache)
        self._prefixes += other._prefixes
        self._prefix_of += other._prefix_of
        self._to_prefixes = None

    def select(self, slots: Sequence[int]) -> None:
        """Keeps only these rows, which must be in `compaction_order`."""
        self.row_cache.keep(slots)
        self._prefix_of = [self._prefix_of[slot] for slot in slots]
        used = set(self._prefix_of)
        kept = compaction_order([slot for slot, each in enumerate(self._prefixes) if each in used])
        self.prefix_cache.keep(kept)
        self._prefixes = [self._prefixes[slot] for slot in kept]
        self._to_prefixes = None

    def copy_cache(self, row: int) -> list[SequenceKV]:
        own, prefix = self.row_cache[row].clone(), self._prefix_of[row]
        if prefix is None:
            return [own]
        if prefix.copy is None:
            prefix.copy = self.prefix_cache[self._prefixes.index(prefix)].clone()
        return [prefix.copy, own]

    def step(self, tokens: Tensor) -> Tensor:
        columns = tokens.new_tensor(self.row_cache.lengths)
        positions, rows = (
            columns + tokens.new_tensor(self._prefix_lengths()),
            torch.arange(len(tokens)),
        )
        self.row_cache.reserve(len(tokens), max(self.row_cache.lengths) + 1)
        self.row_cache.lengths = [length + 1 for length in self.row_cache.lengths]
        own, own_mask = self.row_cache.filled()
        shared = self.prefix_cache.filled() if self._prefixes else None
        if shared and not self._to_prefixes:
            slots = {prefix: slot for slot, prefix in enumerate(self._prefixes)}
            groups = [slots[prefix] if prefix else None for prefix in self._prefix_of]
            self._to_prefixes = PrefixAttention(groups, len(slots))

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            own_keys, own_values = own[layer]
            own_keys[rows, :, columns], own_values[rows, :, columns] = keys, values
            queries = queries.unflatten(1, (keys.shape[1], -1))
            result, lse = attention_with_lse(queries, own_keys, own_values, own_mask)
            if not (shared and self._to_prefixes):
                return result
            (prefix_keys, prefix_values), mask = shared[0][layer], shared[1]
            other, other_lse = self._to_prefixes(queries, prefix_keys, prefix_values, mask)
            return result.lerp(other, (other_lse - lse).sigmoid_().to(result.dtype)[..., None])

        return self._kernels.head(self._kernels.transformer(tokens, positions, attend))[0]

    def _prefix_lengths(self) -> list[int]:
        return [prefix.length if prefix else 0 for prefix in self._prefix_of]


@dataclass(frozen=True)
class Prefilled:
    states: SequenceKV
    """The keys and values of every node of the prompts' tree."""
    paths: list[list[int]]
    """Each prompt's nodes."""
    hidden: Tensor
    """The final hidden state of each prompt's last token."""

    def states_of(self, prompt: int, tokens: slice) -> SequenceKV:
        nodes = self.paths[prompt][tokens]
        if not nodes or nodes[-1] - nodes[0] == len(nodes) - 1:
            return self.states.narrow(2, nodes[0] if nodes else 0, len(nodes))
        return self.states.index_select(2, torch.tensor(nodes, device=self.states.device))


def prefill_tree(
    kernels: Kernels,
    prompts: Sequence[Tokens],
    cached: list[tuple[Tokens, Sequence[SequenceKV]]],
) -> Prefilled:
    """Computes each token that is not cached, once. `cached` pairs tokens with their keys and
    values, in pieces. It is emptied as they are copied, to free their memory."""
    transformer = kernels.transformer
    tree, like = TokenTree(), transformer.head.weight
    copies = []
    for tokens, _ in cached:
        first = len(tree)
        tree.add(tokens)
        copies.append((first, len(tokens) - (len(tree) - first), len(tokens)))
    done, old_branches = len(tree), len(tree.branches)
    paths = [tree.add(prompt, ends_from=done) for prompt in prompts]
    states = like.new_empty(
        len(transformer.layers), 2, len(tree), transformer.kv_heads, transformer.head_dim
    )
    while cached:
        _copy_cached(cached.pop()[1], states, *copies.pop())

    ids, positions = (
        torch.tensor(each, device=like.device) for each in (plain_ids(tree.tokens), tree.positions)
    )
    ends = ids.new_tensor([path[-1] for path in paths])
    hidden = like.new_empty(len(paths), like.shape[1])
    longest = PREFILL_CHUNK_TOKENS
    for blocks in _prefill_chunks(
        attention_blocks(tree.branches[old_branches:], like, longest), longest
    ):
        nodes = slice(done, done := done + sum(block.size for block in blocks))
        attend = partial(_prefill_attention, states, nodes, blocks)
        images = place_images(kernels.model, tree.tokens[nodes])
        computed = transformer(ids[nodes], positions[nodes], attend, images=images)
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
    """Copies the tokens from `start` to `end` of the pieces into `target`, starting at `node`."""
    for piece in pieces:
        part = piece[:, :, max(start, 0) : max(end, 0)]
        target.narrow(2, node, part.shape[2]).copy_(part)
        node, start, end = node + part.shape[2], start - piece.shape[2], end - piece.shape[2]


def _prefill_chunks(
    blocks: Iterable[AttentionBlock], longest: int
) -> Iterator[list[AttentionBlock]]:
    chunk: list[AttentionBlock] = []
    for block in blocks:
        if chunk and sum(each.size for each in chunk) + block.size > longest:
            yield chunk
            chunk = []
        chunk.append(block)
    yield chunk
