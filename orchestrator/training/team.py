"""What ranks do together. A process that is no rank is a team of one."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from orchestrator.records import Transcript
from orchestrator.training.shares import shares

Value = TypeVar("Value")
Item = TypeVar("Item", bound=Transcript)


def size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def gathered(value: Value) -> list[Value]:
    """Each rank's, in their order. For plain data."""
    values: list[Any] = [value] * size()
    if size() > 1:
        distributed.all_gather_object(values, value)
    return values


def joined(values: list[Value]) -> list[Value]:
    return [value for own in gathered(values) for value in own]


def own_share(items: Sequence[Item]) -> list[Item]:
    return [items[index] for index in shares(items, size())[rank()]]


def scored_together(
    score: Callable[[list[Item]], list[Tensor]], batches: Sequence[list[Item]]
) -> list[Tensor]:
    """Every rank gets the scores of all items. One process goes through them batch by batch."""
    if size() == 1:
        return [scores for batch in batches for scores in score(batch)]
    items = [item for batch in batches for item in batch]
    own = shares(items, size())[rank()]
    scores = [each.tolist() for each in score([items[index] for index in own])]
    return [torch.tensor(each) for _, each in sorted(joined(list(zip(own, scores, strict=True))))]


@contextmanager
def in_turn() -> Iterator[None]:
    """One rank of a node at a time, for work that holds a whole model in the host's memory."""
    own = int(os.environ["LOCAL_RANK"])
    turns = max(gathered(own)) + 1
    for _ in range(own):
        gathered(None)
    yield
    for _ in range(own, turns):
        gathered(None)
