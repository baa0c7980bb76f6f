"""Which seeds a synth-ai environment trains and evaluates on."""

import logging
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from orchestrator.config.environment import DEFAULT_HELD_OUT_SEEDS, DEFAULT_TRAINING_SEEDS
from orchestrator.config.section import Section, Text
from orchestrator.errors import InputError

log = logging.getLogger(__name__)

MAX_SEEDS = 1_000_000


class Seeds(Section):
    """Tasks that are identified by seeds."""

    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    """The seeds to use. Default: `count` seeds from `first_seed` on."""
    first_seed: NonNegativeInt = 0
    """The first of the `count` seeds."""
    count: PositiveInt | None = None
    """How many seeds to use. Default: in evaluation `evaluation.instances` or 128, and in training
    all that are not evaluated on."""


class SeededTasks(Seeds):
    """Tasks of a task app, which names each by a split and a seed."""

    split: Text | None = None
    """The split, such as `train` or `test`. Default: the app's own default."""


def held_out_seeds(name: str, tasks: Seeds, size: int | None, is_shared: bool) -> Sequence[int]:
    """`size` is the number of tasks in the split, if known. Seeds beyond it repeat those tasks.

    If the split `is_shared` with training, at most half of it is held out by default."""
    if tasks.seeds:
        return tasks.seeds
    count = tasks.count or DEFAULT_HELD_OUT_SEEDS
    if size and not tasks.count:
        count = min(count, max(size // 2, 1) if is_shared else size)
    elif size and count > size:
        log.warning("%s: the split has only %d tasks to evaluate on, not %d", name, size, count)
        count = size
    return range(tasks.first_seed, tasks.first_seed + count)


def training_seeds(
    name: str, tasks: Seeds, size: int | None, held_out: Sequence[int]
) -> Sequence[int]:
    """Seeds that the config lists or counts are used as they are. Others avoid `held_out`."""
    count = tasks.count or min(size or DEFAULT_TRAINING_SEEDS, MAX_SEEDS)
    seeds = tasks.seeds or range(tasks.first_seed, tasks.first_seed + count)
    evaluated = {seed % size if size else seed for seed in held_out}
    free = [seed for seed in seeds if (seed % size if size else seed) not in evaluated]
    if tasks.seeds or tasks.count:
        if shared := len(seeds) - len(free):
            log.warning(
                "%s: %d training tasks are also evaluated on, so not held out", name, shared
            )
        return seeds
    if not free:
        raise InputError(
            f"{name}: the evaluation takes every task of the split; give `eval` another `split`, "
            f"or a `count` below {size or len(seeds)}"
        )
    return free
