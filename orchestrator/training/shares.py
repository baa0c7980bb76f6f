"""Divides a batch among the ranks, so that each computes about as many tokens."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.records import Transcript

# How much longer the busiest rank may take, so that no prompt is computed on two.
WHOLE_GROUPS_SLACK = 1.05


class Lot(NamedTuple):
    """Items with one prompt, which a rank computes once."""

    tokens: int
    prompt: int
    prompt_tokens: int
    indices: list[int]


def shares(items: Sequence[Transcript], ranks: int) -> list[list[int]]:
    """For each rank, the indices of its items, in order. It may have none."""
    if ranks == 1:
        return [list(range(len(items)))]
    by_prompt: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, item in enumerate(items):
        by_prompt[tuple(item.segments[0].prompt_token_ids)].append(index)
    lengths = [sum(len(segment.token_ids) for segment in item.segments) for item in items]
    groups, singles = [], []
    for number, (prompt, indices) in enumerate(by_prompt.items()):
        own = [Lot(lengths[i] - len(prompt), number, len(prompt), [i]) for i in indices]
        groups.append(Lot(sum(lot.tokens for lot in own), number, len(prompt), indices))
        singles += own
    (together, longest), (apart, least) = _dealt(groups, ranks), _dealt(singles, ranks)
    return together if longest <= WHOLE_GROUPS_SLACK * least else apart


def _dealt(lots: list[Lot], ranks: int) -> tuple[list[list[int]], int]:
    """The largest first, each to the rank that it leaves least busy. With the greatest load."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads, prompts = [0] * ranks, [set[int]() for _ in range(ranks)]
    for lot in sorted(lots, key=lambda lot: -lot.tokens - lot.prompt_tokens):
        load, rank = min(
            (loads[rank] + lot.tokens + lot.prompt_tokens * (lot.prompt not in prompts[rank]), rank)
            for rank in range(ranks)
        )
        loads[rank] = load
        prompts[rank].add(lot.prompt)
        hands[rank] += lot.indices
    return [sorted(hand) for hand in hands], max(loads)
