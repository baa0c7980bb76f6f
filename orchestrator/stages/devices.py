"""Opens the cluster, and assigns its machines and GPUs to the planned slots."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.cluster.base import Cluster, DeviceAssignment
from orchestrator.cluster.local import LocalCluster, LocalHost
from orchestrator.cluster.ray.cluster import RayCluster
from orchestrator.cluster.ray.sizing import NodeSize
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.errors import InputError
from orchestrator.planning.machine import gpu_ids
from orchestrator.planning.placement import Slot, place_processes, resource_request
from orchestrator.wording import counted


class DeviceAssignments(NamedTuple):
    replicas: list[DeviceAssignment]
    trainers: list[DeviceAssignment]
    reference: list[DeviceAssignment]


def open_cluster(stages: Sequence[ResolvedStage]) -> Cluster:
    """A cluster with room for each of the stages. The first one's `[compute]` says where."""
    compute = stages[0].settings.compute
    if compute.executor == "ray":
        here = LocalHost(gpu_ids())
        address = compute.ray and compute.ray.address
        return RayCluster(
            address or NodeSize(here.cores, len(here.gpus)), resource_request(stages), compute
        )
    if compute.executor == "slurm" and compute.nodes > 1:
        if not (address := os.environ.get("RAY_ADDRESS")):
            raise InputError(
                "compute.nodes: under SLURM the batch script starts Ray on the nodes, and "
                "RAY_ADDRESS is not set; submit the run with `rlrun launch` or `rlrun resume`"
            )
        return RayCluster(address, resource_request(stages), compute)
    return LocalCluster(gpu_ids())


def assign_devices(stage: ResolvedStage, cluster: Cluster) -> DeviceAssignments:
    """Raises `InputError` if the cluster has too few GPUs."""
    gpus = stage.settings.compute.gpu_count
    if gpus is None:  # a split would have had to say how to divide them
        gpus = int(stage.settings.topology.type == "colocated" and bool(cluster.hosts[0].gpus))
    for host in cluster.hosts:
        if len(host.gpus) < gpus:
            raise InputError(
                f"compute.gpu_count: asks for {counted(gpus, 'GPU')}, and {host.name} has "
                f"{len(host.gpus)} for this run; check nvidia-smi and CUDA_VISIBLE_DEVICES"
            )
    seats = place_processes(stage, gpus)

    def station(role: list[Slot], seat: Slot) -> DeviceAssignment:
        host = cluster.hosts[seat.node]
        threads = max(1, host.cores // seats.busy_at_once(role, seat.node))
        return DeviceAssignment(
            host, tuple(host.gpus[n] for n in seat.gpus), seat.processes, threads
        )

    roles = seats.replicas, seats.trainers, seats.reference
    return DeviceAssignments(*([station(role, seat) for seat in role] for role in roles))
