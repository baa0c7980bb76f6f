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
    """Opens a cluster with room for each of the stages, as the first one's `[compute]` says."""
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
    """Gives each of the stage's processes a host, GPUs and threads. Raises `InputError` if the
    cluster has too few GPUs."""
    gpus = stage.settings.compute.gpu_count
    if gpus is None:  # only a colocated run may leave the count out and still use a GPU
        gpus = int(stage.settings.topology.type == "colocated" and bool(cluster.hosts[0].gpus))
    for host in cluster.hosts:
        if len(host.gpus) < gpus:
            raise InputError(
                f"compute.gpu_count: asks for {counted(gpus, 'GPU')}, and {host.name} has "
                f"{len(host.gpus)} for this run; check nvidia-smi and CUDA_VISIBLE_DEVICES"
            )
    placement = place_processes(stage, gpus)

    def assign(slots: list[Slot], slot: Slot) -> DeviceAssignment:
        host = cluster.hosts[slot.node]
        ids = tuple(host.gpus[n] for n in slot.gpus)
        if len(ids) > 1 and any(each.startswith("MIG-") for each in ids):
            raise InputError(
                f"compute.gpu_count: {host.name} has MIG slices, which NCCL cannot connect; give "
                "the trainer one GPU and leave topology.tensor_parallel at 1, or use whole GPUs"
            )
        threads = max(1, host.cores // placement.busy_at_once(slots, slot.node))
        return DeviceAssignment(host, ids, slot.processes, threads)

    roles = placement.replicas, placement.trainers, placement.reference
    return DeviceAssignments(*([assign(slots, slot) for slot in slots] for slots in roles))
