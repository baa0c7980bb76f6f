"""The order in which training meets its tasks."""

import random
from collections.abc import Iterator, Sequence
from itertools import count

from orchestrator.environments.protocol import Environment
from orchestrator.records import Task
from orchestrator.seeding import derive_seed


def task_stream(
    environments: Sequence[Environment], weights: Sequence[float], seed: int, skip: int = 0
) -> Iterator[tuple[Environment, Task]]:
    """Endless. Each environment goes through its tasks in a new order every epoch, and the
    next task comes from the environment that is furthest behind its share."""
    epochs = [_epochs(environment, seed) for environment in environments]
    drawn = [0] * len(environments)
    while True:
        index = min(range(len(drawn)), key=lambda i: (drawn[i] + 0.5) / weights[i])
        drawn[index] += 1
        row = next(epochs[index])
        if sum(drawn) > skip:
            yield environments[index], environments[index].train_tasks[row]


def _epochs(environment: Environment, seed: int) -> Iterator[int]:
    rows = len(environment.train_tasks)
    for epoch in count():
        rng = random.Random(derive_seed(seed, environment.name, epoch))
        yield from rng.sample(range(rows), rows)
