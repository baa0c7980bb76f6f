"""Collective operations, and the division of a batch among the ranks."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed

from orchestrator.records import Transcript

# How much longer the busiest rank may take, so that no prompt is computed on two.
WHOLE_GROUPS_SLACK = 1.05


class _WorkItem(NamedTuple):
    """Items with one prompt, which a rank computes once."""

    tokens: int
    prompt: int
    prompt_tokens: int
    indices: list[int]


def balance_load(items: Sequence[Transcript], ranks: int) -> list[list[int]]:
    """For each rank, the indices of its items, in order. It may have none."""
    if ranks == 1:
        return [list(range(len(items)))]
    by_prompt: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, item in enumerate(items):
        by_prompt[tuple(item.segments[0].prompt_token_ids)].append(index)
    lengths = [sum(len(segment.token_ids) for segment in item.segments) for item in items]
    groups, singles = [], []
    for number, (prompt, indices) in enumerate(by_prompt.items()):
        own = [_WorkItem(lengths[i] - len(prompt), number, len(prompt), [i]) for i in indices]
        groups.append(_WorkItem(sum(lot.tokens for lot in own), number, len(prompt), indices))
        singles += own
    (together, longest), (apart, least) = (
        _assign_greedily(groups, ranks),
        _assign_greedily(singles, ranks),
    )
    return together if longest <= WHOLE_GROUPS_SLACK * least else apart


def _assign_greedily(lots: list[_WorkItem], ranks: int) -> tuple[list[list[int]], int]:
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


Value = TypeVar("Value")
Item = TypeVar("Item", bound=Transcript)


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def current_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def all_gather(value: Value) -> list[Value]:
    """Each rank's, in their order. For plain data."""
    values: list[Any] = [value] * world_size()
    if world_size() > 1:
        distributed.all_gather_object(values, value)
    return values


def all_gather_lists(values: list[Value]) -> list[Value]:
    return [value for own in all_gather(values) for value in own]


def own_share(items: Sequence[Item]) -> list[Item]:
    return [items[index] for index in balance_load(items, world_size())[current_rank()]]


def scored_together(
    score: Callable[[list[Item]], list[Tensor]], batches: Sequence[list[Item]]
) -> list[Tensor]:
    """Every rank gets the scores of all items. One process goes through them batch by batch."""
    if world_size() == 1:
        return [scores for batch in batches for scores in score(batch)]
    items = [item for batch in batches for item in batch]
    own = balance_load(items, world_size())[current_rank()]
    scores = [each.tolist() for each in score([items[index] for index in own])]
    return [
        torch.tensor(each)
        for _, each in sorted(all_gather_lists(list(zip(own, scores, strict=True))))
    ]


@contextmanager
def one_rank_at_a_time() -> Iterator[None]:
    """One rank of a node at a time, for work that holds a whole model in the host's memory."""
    own = int(os.environ["LOCAL_RANK"])
    turns = max(all_gather(own)) + 1
    for _ in range(own):
        all_gather(None)
    yield
    for _ in range(own, turns):
        all_gather(None)
