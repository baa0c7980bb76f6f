"""Collective operations, and the division of a batch among the ranks.

A process that torchrun did not start counts as the only rank of its world.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

from torch import distributed, nn

from orchestrator.records import ModelInput
from orchestrator.runtime.hardware import mapped_files, release_memory
from orchestrator.training.datum import Datum, unit_ranges

Value = TypeVar("Value")
Module = TypeVar("Module", bound=nn.Module)

MAX_COPIED_SHARE = 1 / 8
"""Eight ranks with such a share of a model each hold no more than one whole model."""
WHOLE_GROUPS_SLACK = 1.05
"""How much more work the busiest rank may get, if in return no prompt is computed on two ranks."""


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def current_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def all_gather(value: Value) -> list[Value]:
    """Returns every rank's value, in rank order. The values are pickled."""
    values: list[Any] = [value] * world_size()
    if world_size() > 1:
        distributed.all_gather_object(values, value)
    return values


@contextmanager
def one_rank_at_a_time() -> Iterator[None]:
    """Runs the block on one rank of each node at a time. It is for work that holds a whole model
    in host memory."""
    own = int(os.environ["LOCAL_RANK"])
    turns = max(all_gather(own)) + 1
    for _ in range(own):
        all_gather(None)
    yield
    for _ in range(own, turns):
        all_gather(None)


def load_on_each_rank(load: Callable[[], Module], place: Callable[[Module], object]) -> Module:
    """Loads a model into host memory, from which `place` moves it to the rank's device.

    Each node's first rank goes first, and so does any download. Weights that need no conversion
    are only mapped from their files, whose pages the ranks share, and then the others all load at
    once. Otherwise they take turns, so that a node holds only one whole model.
    """

    def load_and_place() -> tuple[Module, bool]:
        model = load()
        is_copy = _copied_share(model) > MAX_COPIED_SHARE
        place(model)
        release_memory()
        return model, is_copy

    model, is_copy = load_and_place() if os.environ["LOCAL_RANK"] == "0" else (None, False)
    with one_rank_at_a_time() if any(all_gather(is_copy)) else nullcontext():
        return load_and_place()[0] if model is None else model


def _copied_share(model: nn.Module) -> float:
    """The share of the model's bytes that is not mapped from files."""
    mapped, tensors = mapped_files(), [*model.parameters(), *model.buffers()]
    copied = (t for t in tensors if not (t.is_cpu and any(t.data_ptr() in each for each in mapped)))
    return sum(each.nbytes for each in copied) / sum(each.nbytes for each in tensors)


class _WorkItem(NamedTuple):
    """Data that go to one rank together, and whose prompt that rank computes only once."""

    indices: list[int]
    prompt_id: int
    prompt_tokens: int
    other_tokens: int


def balance_load(data: Sequence[Datum], ranks: int) -> list[list[int]]:
    """Divides the data so that every rank computes about as many tokens, and no unit is split.
    Returns each rank's indices, in ascending order. A rank may get none."""
    if ranks == 1:
        return [list(range(len(data)))]
    by_prompt: defaultdict[ModelInput, list[range]] = defaultdict(list)
    for unit in unit_ranges(data):
        by_prompt[data[unit.start].prompt].append(unit)

    def item(indices: list[int], prompt_id: int, prompt: ModelInput) -> _WorkItem:
        members = [data[index] for index in indices]
        tokens = sum(len(s.prompt) + len(s.response) for each in members for s in each.segments)
        shared = sum(len(prompt) for each in members if each.prompt == prompt)
        return _WorkItem(indices, prompt_id, len(prompt), tokens - shared)

    groups, singles = [], []
    for prompt_id, (prompt, units) in enumerate(by_prompt.items()):
        groups.append(item([index for unit in units for index in unit], prompt_id, prompt))
        singles += [item(list(unit), prompt_id, prompt) for unit in units]
    by_group, group_load = _assign_greedily(groups, ranks)
    by_unit, unit_load = _assign_greedily(singles, ranks)
    return by_group if group_load <= WHOLE_GROUPS_SLACK * unit_load else by_unit


def _assign_greedily(items: list[_WorkItem], ranks: int) -> tuple[list[list[int]], int]:
    """Gives each item, largest first, to the rank that ends up least loaded with it. Returns each
    rank's indices, and the largest load."""
    assigned: list[list[int]] = [[] for _ in range(ranks)]
    loads, prompts = [0] * ranks, [set[int]() for _ in range(ranks)]

    def load_with(item: _WorkItem, rank: int) -> int:
        is_new_prompt = item.prompt_id not in prompts[rank]
        return loads[rank] + item.other_tokens + item.prompt_tokens * is_new_prompt

    for item in sorted(items, key=lambda item: -item.other_tokens - item.prompt_tokens):
        load, rank = min((load_with(item, rank), rank) for rank in range(ranks))
        loads[rank] = load
        prompts[rank].add(item.prompt_id)
        assigned[rank] += item.indices
    return [sorted(indices) for indices in assigned], max(loads)
