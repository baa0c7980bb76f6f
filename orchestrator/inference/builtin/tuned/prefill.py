"""Computes what is new in some prompts. What they share, or a cache holds, is computed once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from orchestrator.heartbeat import beat
from orchestrator.inference.builtin.request import Tokens
from orchestrator.inference.builtin.tuned.shelf import States
from orchestrator.models.token_tree import TokenTree
from orchestrator.models.tuned.attention import Block, attention, blocks_of
from orchestrator.models.tuned.stack import Stack

PASS_TOKENS = {"cpu": 1024, "cuda": 8192}


@dataclass(frozen=True)
class Prefilled:
    states: States
    """Of every node."""
    paths: list[list[int]]
    """Each prompt's nodes."""
    hidden: Tensor
    """Of each prompt's last token."""

    def states_of(self, prompt: int, tokens: slice) -> States:
        nodes = self.paths[prompt][tokens]
        if not nodes or nodes[-1] - nodes[0] == len(nodes) - 1:
            return self.states.narrow(2, nodes[0] if nodes else 0, len(nodes))
        return self.states.index_select(2, torch.tensor(nodes, device=self.states.device))


def prefill(
    stack: Stack, prompts: Sequence[Tokens], known: list[tuple[Tokens, Sequence[States]]]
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
        _copy(known.pop()[1], states, *places.pop())

    ids, positions = (
        torch.tensor(each, device=like.device) for each in (tree.tokens, tree.positions)
    )
    ends, hidden = (
        ids.new_tensor([path[-1] for path in paths]),
        like.new_empty(len(paths), like.shape[1]),
    )
    longest = PASS_TOKENS[like.device.type]
    for blocks in _passes(blocks_of(tree.branches[old_branches:], like, longest), longest):
        nodes = slice(done, done := done + sum(block.size for block in blocks))
        computed = stack(ids[nodes], positions[nodes], partial(_attend, states, nodes, blocks))
        is_here = (ends >= nodes.start) & (ends < nodes.stop)
        hidden[is_here] = computed[ends[is_here] - nodes.start]
        beat()
    return Prefilled(states, paths, hidden)


def _attend(
    states: States,
    nodes: slice,
    blocks: list[Block],
    layer: int,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    all_keys, all_values = states[layer]
    all_keys[nodes], all_values[nodes] = keys, values
    return attention(queries, all_keys, all_values, blocks)


def _copy(pieces: Sequence[States], target: States, node: int, start: int, end: int) -> None:
    """The tokens from `start` to `end` of the pieces, to the nodes from `node` on."""
    for piece in pieces:
        part = piece[:, :, max(start, 0) : max(end, 0)]
        target.narrow(2, node, part.shape[2]).copy_(part)
        node, start, end = node + part.shape[2], start - piece.shape[2], end - piece.shape[2]


def _passes(blocks: Iterable[Block], longest: int) -> Iterator[list[Block]]:
    together: list[Block] = []
    for block in blocks:
        if together and sum(each.size for each in together) + block.size > longest:
            yield together
            together = []
        together.append(block)
    yield together
