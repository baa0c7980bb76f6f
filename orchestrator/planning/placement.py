"""Assigns sampler replicas, trainer ranks and frozen models to nodes and GPUs."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from orchestrator.cluster.ray.sizing import ResourceRequest
from orchestrator.config.run import Config
from orchestrator.planning.inputs import Device


class Slot(NamedTuple):
    node: int
    gpus: tuple[int, ...] = ()
    """Counted among those that the run has on the node."""
    processes: int = 1


@dataclass(frozen=True)
class Placement:
    replicas: list[Slot]
    """One for each copy of the sampler's model. None, where a server is attached to."""
    trainers: list[Slot]
    """One for each node that has ranks."""
    reference: list[Slot]
    overlaps: bool

    def busy_at_once(self, role: list[Slot], node: int) -> int:
        """How many processes share the node's cores while those of this role work."""
        seats = [*self.replicas, *self.trainers, *self.reference] if self.overlaps else role
        return sum(seat.processes for seat in seats if seat.node == node)


def trains_in_driver(config: Config) -> bool:
    """Whether the trainer is part of the run's own process."""
    is_alone = config.topology.type == "colocated" and config.training_gpus <= 1
    return is_alone and config.compute.executor != "ray"


def samples_in_driver(config: Config) -> bool:
    return trains_in_driver(config) and config.topology.engine == "builtin"


def place_processes(config: Config, gpus_per_node: int) -> Placement:
    """`gpus_per_node` is `compute.gpu_count`, or what was found if that is left out."""
    roles = _on_gpus(config, gpus_per_node) if gpus_per_node else _on_cpus(config)
    replicas, trainers, reference = roles
    return Placement(
        [] if config.topology.url else replicas,
        trainers,
        reference if config.algorithm.kl_coef else [],
        overlaps=config.rollout.max_staleness > 0,
    )


def _on_gpus(config: Config, per_node: int) -> tuple[list[Slot], list[Slot], list[Slot]]:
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


def _replicas(gpus: list[tuple[int, int]], size: int) -> list[Slot]:
    return [
        Slot(seat.node, seat.gpus[start : start + size])
        for seat in _by_node(gpus)
        for start in range(0, len(seat.gpus) - size + 1, size)
    ]


def _by_node(gpus: list[tuple[int, int]]) -> list[Slot]:
    nodes = ((node, [gpu for _, gpu in own]) for node, own in groupby(gpus, lambda each: each[0]))
    return [Slot(node, tuple(own), len(own)) for node, own in nodes]


def _on_cpus(config: Config) -> tuple[list[Slot], list[Slot], list[Slot]]:
    """The processes are dealt to the nodes in turn."""
    topology, nodes = config.topology, config.compute.nodes
    replicas, end = topology.cpu_replicas, topology.cpu_replicas + topology.cpu_trainers
    ranks = Counter(number % nodes for number in range(replicas, end))
    return (
        [Slot(number % nodes) for number in range(replicas)],
        [Slot(node, (), count) for node, count in sorted(ranks.items())],
        [Slot(end % nodes)] * topology.cpu_reference,
    )


def resource_request(config: Config) -> ResourceRequest:
    """The most that any stage needs, since it holds its place from start to end."""
    stages = [view.config for view in config.views if not view.config.topology.is_remote]
    nodes = range(max((stage.compute.nodes for stage in stages), default=1))
    return ResourceRequest(
        tuple(max([1, *(_processes_on_node(stage, node) for stage in stages)]) for node in nodes),
        max(map(gpus_per_node, stages), default=0),
        any(s.compute.gpu_count is None and s.topology.type == "colocated" for s in stages),
    )


def gpus_per_node(stage: Config) -> int:
    compute = stage.compute
    return int(bool(compute.gpu_type)) if compute.gpu_count is None else compute.gpu_count


def _processes_on_node(stage: Config, node: int) -> int:
    seats = place_processes(stage, gpus_per_node(stage))
    in_turn = stage.topology.type == "colocated"
    roles = [seats.trainers] if in_turn else [seats.replicas, seats.trainers, seats.reference]
    return sum(seat.processes for role in roles for seat in role if seat.node == node)


def describe_sampling(config: Config, device: Device) -> str:
    topology = config.topology
    if topology.url:
        return f"{topology.engine} at {topology.url}"
    gpus, size = config.inference_gpus, topology.tensor_parallel
    replicas = f" ({gpus // size} x tensor parallel {size})" if gpus > 1 else ""
    replicas += f" ({topology.cpu_replicas} processes)" * (topology.cpu_replicas > 1)
    return f"{topology.engine} engine on {_devices(device, gpus)}{replicas}"


def describe_training(config: Config, device: Device) -> str:
    ranks = config.topology.cpu_trainers
    processes = f" ({ranks} processes)" if ranks > 1 else ""
    return f"trainer on {_devices(device, config.training_gpus)}{processes}"


def describe_rollout_training(config: Config, device: Device) -> str:
    compute, topology = config.compute, config.topology
    if topology.type == "colocated":
        place = f"{describe_sampling(config, device)}, in turn with the trainer"
    else:
        place = f"{describe_sampling(config, device)}; {describe_training(config, device)}"
    if topology.gpus_for_reference or topology.cpu_reference:
        place += f"; reference on {_devices(device, topology.gpus_for_reference)}"
    nodes = f" over {compute.nodes} nodes" if compute.nodes > 1 else ""
    return place if compute.executor == "local" else f"{place}; by {compute.executor}{nodes}"


def _devices(device: Device, gpus: int) -> str:
    return f"{max(1, gpus)} x {device.name}" if device.is_gpu else "the CPU"
