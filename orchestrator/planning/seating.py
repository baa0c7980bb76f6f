"""Which process sits where."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from orchestrator.config.run import Config


class Seat(NamedTuple):
    node: int
    gpus: tuple[int, ...] = ()
    """Counted among those that the run has on the node."""
    processes: int = 1


@dataclass(frozen=True)
class Seating:
    replicas: list[Seat]
    """One for each copy of the sampler's model. None, where a server is attached to."""
    trainers: list[Seat]
    """One for each node that has ranks."""
    reference: list[Seat]
    overlaps: bool

    def busy_at_once(self, role: list[Seat], node: int) -> int:
        """How many processes share the node's cores while those of this role work."""
        seats = [*self.replicas, *self.trainers, *self.reference] if self.overlaps else role
        return sum(seat.processes for seat in seats if seat.node == node)


def trains_in_driver(config: Config) -> bool:
    """Whether the trainer is part of the run's own process."""
    is_alone = config.topology.type == "colocated" and config.training_gpus <= 1
    return is_alone and config.compute.executor != "ray"


def samples_in_driver(config: Config) -> bool:
    return trains_in_driver(config) and config.topology.engine == "builtin"


def seating(config: Config, gpus_per_node: int) -> Seating:
    """`gpus_per_node` is `compute.gpu_count`, or what was found if that is left out."""
    roles = _on_gpus(config, gpus_per_node) if gpus_per_node else _on_cpus(config)
    replicas, trainers, reference = roles
    return Seating(
        [] if config.topology.url else replicas,
        trainers,
        reference if config.algorithm.kl_coef else [],
        overlaps=config.rollout.max_staleness > 0,
    )


def _on_gpus(config: Config, per_node: int) -> tuple[list[Seat], list[Seat], list[Seat]]:
    """Replicas come first, and none lies across two nodes."""
    topology, size = config.topology, config.topology.tensor_parallel
    free = [divmod(number, per_node) for number in range(per_node * config.compute.nodes)]
    if topology.type == "colocated":
        return _replicas(free, size), _by_node(free), []
    replicas = _replicas(free, size)[: config.inference_gpus // size]
    taken = {(seat.node, gpu) for seat in replicas for gpu in seat.gpus}
    free = [gpu for gpu in free if gpu not in taken]
    ranks = config.training_gpus
    return replicas, _by_node(free[:ranks]), _by_node(free[ranks:])


def _replicas(gpus: list[tuple[int, int]], size: int) -> list[Seat]:
    return [
        Seat(seat.node, seat.gpus[start : start + size])
        for seat in _by_node(gpus)
        for start in range(0, len(seat.gpus) - size + 1, size)
    ]


def _by_node(gpus: list[tuple[int, int]]) -> list[Seat]:
    nodes = ((node, [gpu for _, gpu in own]) for node, own in groupby(gpus, lambda each: each[0]))
    return [Seat(node, tuple(own), len(own)) for node, own in nodes]


def _on_cpus(config: Config) -> tuple[list[Seat], list[Seat], list[Seat]]:
    """The processes are dealt to the nodes in turn."""
    topology, nodes = config.topology, config.compute.nodes
    replicas, end = topology.cpu_replicas, topology.cpu_replicas + topology.cpu_trainers
    ranks = Counter(number % nodes for number in range(replicas, end))
    return (
        [Seat(number % nodes) for number in range(replicas)],
        [Seat(node, (), count) for node, count in sorted(ranks.items())],
        [Seat(end % nodes)] * topology.cpu_reference,
    )
