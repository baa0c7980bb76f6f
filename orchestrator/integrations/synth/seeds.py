"""Which seeds a run trains and evaluates on."""

import logging
from collections.abc import Sequence

from orchestrator.config.environments.python import HELD_OUT_SEEDS, TRAINING_SEEDS
from orchestrator.config.environments.synth import Seeds
from orchestrator.errors import InputError

log = logging.getLogger(__name__)

MAX_SEEDS = 1_000_000


def held_out_seeds(name: str, tasks: Seeds, size: int | None, is_shared: bool) -> Sequence[int]:
    """Past the `size` of a split its tasks repeat. A shared one is also trained on."""
    if tasks.seeds:
        return tasks.seeds
    count = tasks.count or HELD_OUT_SEEDS
    if size and not tasks.count:
        count = min(count, max(size // 2, 1) if is_shared else size)
    elif size and count > size:
        log.warning("%s: the split has only %d tasks to evaluate on, not %d", name, size, count)
        count = size
    return _span(name, tasks.first_seed, count)


def training_seeds(
    name: str, tasks: Seeds, size: int | None, held_out: Sequence[int]
) -> Sequence[int]:
    """Seeds that the config counts or lists are kept as they are. Others avoid `held_out`."""
    seeds = tasks.seeds or _span(
        name, tasks.first_seed, tasks.count or min(size or TRAINING_SEEDS, MAX_SEEDS)
    )
    taken = {seed % size if size else seed for seed in held_out}
    free = [seed for seed in seeds if (seed % size if size else seed) not in taken]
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


def _span(name: str, first: int, count: int) -> range:
    if count > MAX_SEEDS:
        raise InputError(f"{name}: `count` is {count:,}; the most is {MAX_SEEDS:,}")
    return range(first, first + count)
