"""Decides which tasks a stage samples, and remembers those that still teach.

Every environment goes through its tasks in a shuffled order, as `task_stream` does. Under a
curriculum, a task whose group had signal also joins a queue. Each task of the order that gives no
signal is then made up for by a few repeats from that queue. So the more the order wastes, the more
is repeated, and where it wastes nothing, nothing is. No step costs more for a larger set of tasks.
"""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple

from orchestrator.environments.base import Environment, environment_order, task_order

REPEATS_PER_DRAW = 3
"""At least one draw in four thus follows the order, which comes back to every task."""
MIN_QUEUED, MAX_REPEATS = 16, 8
"""In the first epoch, nothing is repeated until more tasks than this are queued, and none more
often than this. A model that trains on the first few that teach loses its chance at the others."""
MAX_MISSES = 2
"""A task leaves the queue after this many groups in a row without signal. One may be chance."""
QUEUED_STEPS = 64
"""The queue has room for this many steps' draws. Older results say little about the model."""


class Draw(NamedTuple):
    """A task, with its results since the order last reached it."""

    environment: str
    row: int
    """Its index in the environment's training tasks."""
    weight: int = 1
    """See `Group.weight`."""
    repeats: int = 0
    misses: int = 0


@dataclass
class _Pool:
    """What is remembered about one environment."""

    tasks: int
    position: int
    """How many tasks have been taken from the order."""
    repeats_owed: int = 0
    repeats_in_a_row: int = 0
    queue: dict[int, Draw] = field(default_factory=dict)
    """By row, with the task that has waited longest first."""

    @property
    def is_in_first_epoch(self) -> bool:
        return self.position < self.tasks


class Curriculum:
    """Without `repeats`, its draws are those of `task_stream`."""

    def __init__(
        self,
        environments: Sequence[Environment],
        weights: Sequence[float | Literal["size"]],
        seed: int,
        draws_per_step: int,
        *,
        repeats: bool = True,
        tasks_drawn: int = 0,
        state: dict[str, Any] | None = None,
    ) -> None:
        """Continues from a `state`, or else after the first `tasks_drawn` tasks."""
        self._draws_per_step, self._repeats = draws_per_step, repeats
        self._drawn: int = state["drawn"] if state else tasks_drawn
        self._names = (environments[n].name for n in environment_order(environments, weights))
        counts = Counter(islice(self._names, self._drawn))
        self._pools = {e.name: _Pool(len(e.train_tasks), counts[e.name]) for e in environments}
        self._returned: deque[Draw] = deque()
        if state:
            self._restore(state)
        self._orders = {
            each.name: islice(task_order(each, seed), self._pools[each.name].position, None)
            for each in environments
        }

    def draw(self) -> list[Draw]:
        """Returns the draws of one step."""
        return [
            self._returned.popleft() if self._returned else self._next()
            for _ in range(self._draws_per_step)
        ]

    def put_back(self, unused: Sequence[Draw]) -> None:
        """These draws were not sampled, and so come next."""
        self._returned.extendleft(reversed(unused))

    def record(self, draw: Draw, has_signal: bool | None) -> None:
        """Takes the result of a draw's group. None means that an outage hid it."""
        if not self._repeats:
            return
        pool = self._pools[draw.environment]
        if has_signal is False and not draw.repeats:
            most = REPEATS_PER_DRAW * self._draws_per_step
            pool.repeats_owed = min(pool.repeats_owed + REPEATS_PER_DRAW, most)
        misses = 0 if has_signal else draw.misses + (has_signal is False)
        is_spent = pool.is_in_first_epoch and draw.repeats >= MAX_REPEATS
        if (has_signal or draw.repeats) and misses < MAX_MISSES and not is_spent:
            pool.queue[draw.row] = draw._replace(misses=misses)
            if len(pool.queue) > QUEUED_STEPS * self._draws_per_step:
                del pool.queue[next(iter(pool.queue))]

    def state(self, under_way: Iterable[Draw]) -> dict[str, Any]:
        """Returns JSON data. A resume begins with the draws that were `under_way`."""
        pools = self._pools.items()
        return {
            "drawn": self._drawn,
            "next": [*under_way, *self._returned],
            "environments": {n: vars(p) | {"queue": list(p.queue.values())} for n, p in pools},
        }

    def _restore(self, state: dict[str, Any]) -> None:
        """After a forced resume, an environment may have other tasks, and so starts afresh."""
        kept = set()
        for name, saved in state["environments"].items():
            if name in self._pools and self._pools[name].tasks == saved["tasks"]:
                queue = {draw.row: draw for draw in map(Draw._make, saved["queue"])}
                self._pools[name] = _Pool(**saved | {"queue": queue if self._repeats else {}})
                kept.add(name)
        self._returned += (d for d in map(Draw._make, state["next"]) if d.environment in kept)

    def _next(self) -> Draw:
        self._drawn += 1
        name = next(self._names)
        pool = self._pools[name]
        has_enough = len(pool.queue) > (MIN_QUEUED if pool.is_in_first_epoch else 0)
        if has_enough and pool.repeats_owed and pool.repeats_in_a_row < REPEATS_PER_DRAW:
            pool.repeats_owed -= 1
            pool.repeats_in_a_row += 1
            earlier = pool.queue.pop(next(iter(pool.queue)))
            return earlier._replace(weight=0, repeats=earlier.repeats + 1)
        draw = Draw(name, next(self._orders[name]), weight=1 + pool.repeats_in_a_row)
        pool.position += 1
        pool.repeats_in_a_row = 0
        pool.queue.pop(draw.row, None)
        return draw
