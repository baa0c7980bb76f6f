"""What a run asks of the machines that it is placed on."""

from orchestrator.cluster.ray.fitting import Demand
from orchestrator.config.run import Config
from orchestrator.planning.seating import seating


def demand(config: Config) -> Demand:
    """The most that any stage needs, since it holds its place from start to end."""
    stages = [view.config for view in config.views if not view.config.topology.is_remote]
    nodes = range(max((stage.compute.nodes for stage in stages), default=1))
    return Demand(
        tuple(max([1, *(_processes(stage, node) for stage in stages)]) for node in nodes),
        max(map(gpus_per_node, stages), default=0),
        any(s.compute.gpu_count is None and s.topology.type == "colocated" for s in stages),
    )


def gpus_per_node(stage: Config) -> int:
    compute = stage.compute
    return int(bool(compute.gpu_type)) if compute.gpu_count is None else compute.gpu_count


def _processes(stage: Config, node: int) -> int:
    seats = seating(stage, gpus_per_node(stage))
    in_turn = stage.topology.type == "colocated"
    roles = [seats.trainers] if in_turn else [seats.replicas, seats.trainers, seats.reference]
    return sum(seat.processes for role in roles for seat in role if seat.node == node)
