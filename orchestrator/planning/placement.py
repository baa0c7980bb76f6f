"""Assigns sampler replicas, trainer ranks and frozen models to nodes and GPUs."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from orchestrator.cluster.ray.sizing import ResourceRequest
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.settings import Settings
from orchestrator.planning.inputs import Device


class Slot(NamedTuple):
    """A share of one node."""

    node: int
    gpus: tuple[int, ...] = ()
    """Indices among the GPUs that the run has on the node."""
    processes: int = 1


class Placement(NamedTuple):
    replicas: list[Slot]
    """One for each copy of the sampler's model. Empty if the stage uses a running server."""
    trainers: list[Slot]
    """One for each node that has trainer ranks. They hold every trained role."""
    reference: list[Slot]
    """For the frozen roles. If there are none, the trainer ranks hold those too."""
    overlaps: bool
    """Whether sampling and training run at the same time."""

    def busy_at_once(self, slots: list[Slot], node: int) -> int:
        """How many processes share the node's cores while the ones in `slots` are working."""
        busy = [*self.replicas, *self.trainers, *self.reference] if self.overlaps else slots
        return sum(slot.processes for slot in busy if slot.node == node)


def trains_in_driver(settings: Settings) -> bool:
    """Whether the trainer runs in the run's main process."""
    has_one_device = settings.topology.type == "colocated" and settings.training_gpus <= 1
    return has_one_device and settings.compute.executor != "ray"


def samples_in_driver(settings: Settings) -> bool:
    """Whether the engine samples from the trainer's own model, in the run's main process."""
    return trains_in_driver(settings) and settings.topology.engine_kind.runs_in_driver


def syncs_in_memory(settings: Settings) -> bool:
    """Whether weights may reach the replicas through this machine's shared memory. An attached
    server or a Ray node may be in a container that has its own."""
    compute = settings.compute
    is_local = compute.nodes == 1 and compute.executor != "ray" and not settings.topology.url
    return is_local and not samples_in_driver(settings)


def gpus_per_node(settings: Settings) -> int:
    """The GPUs that the config asks for. A `gpu_type` without a count means one."""
    compute = settings.compute
    return int(bool(compute.gpu_type)) if compute.gpu_count is None else compute.gpu_count


def place_processes(stage: ResolvedStage, gpus: int) -> Placement:
    """`gpus` is the count per node: `compute.gpu_count`, or what was found if that is not set."""
    settings = stage.settings
    replicas, trainers, reference = _on_gpus(settings, gpus) if gpus else _on_cpus(settings)
    has_frozen_role = any(not role.is_trained for role in stage.roles)
    return Placement(
        replicas=[] if settings.topology.url else replicas,
        trainers=trainers,
        reference=reference if has_frozen_role else [],
        overlaps=settings.rollout.max_staleness > 0,
    )


def _on_gpus(settings: Settings, per_node: int) -> tuple[list[Slot], list[Slot], list[Slot]]:
    """Replicas are placed first, since none may span two nodes."""
    size = settings.topology.tensor_parallel
    free = [divmod(number, per_node) for number in range(per_node * settings.compute.nodes)]
    if settings.topology.type == "colocated":
        return _replica_slots(free, size), _slots_by_node(free), []
    replicas = _replica_slots(free, size)[: settings.inference_gpus // size]
    taken = {(slot.node, gpu) for slot in replicas for gpu in slot.gpus}
    free = [gpu for gpu in free if gpu not in taken]
    ranks = settings.training_gpus
    return replicas, _slots_by_node(free[:ranks]), _slots_by_node(free[ranks:])


def _replica_slots(gpus: list[tuple[int, int]], size: int) -> list[Slot]:
    return [
        Slot(slot.node, slot.gpus[start : start + size])
        for slot in _slots_by_node(gpus)
        for start in range(0, len(slot.gpus) - size + 1, size)
    ]


def _slots_by_node(gpus: list[tuple[int, int]]) -> list[Slot]:
    """Groups (node, GPU) pairs into one slot for each node, with a process for each GPU."""
    nodes = ((node, [gpu for _, gpu in own]) for node, own in groupby(gpus, lambda each: each[0]))
    return [Slot(node, tuple(own), len(own)) for node, own in nodes]


def _on_cpus(settings: Settings) -> tuple[list[Slot], list[Slot], list[Slot]]:
    """The processes are spread over the nodes round-robin."""
    topology, nodes = settings.topology, settings.compute.nodes
    replicas, end = topology.cpu_replicas, topology.cpu_replicas + topology.cpu_trainers
    ranks = Counter(number % nodes for number in range(replicas, end))
    return (
        [Slot(number % nodes) for number in range(replicas)],
        [Slot(node, (), count) for node, count in sorted(ranks.items())],
        [Slot(end % nodes)] if topology.cpu_reference else [],
    )


def resource_request(stages: Iterable[ResolvedStage]) -> ResourceRequest:
    """The most that any of the stages needs, since a run keeps its nodes from start to end."""
    local = [stage for stage in stages if not stage.settings.topology.is_remote]
    settings = [stage.settings for stage in local]
    nodes = range(max((each.compute.nodes for each in settings), default=1))
    return ResourceRequest(
        tuple(max([1, *(_processes_on_node(stage, node) for stage in local)]) for node in nodes),
        max(map(gpus_per_node, settings), default=0),
        any(s.compute.gpu_count is None and s.topology.type == "colocated" for s in settings),
    )


def _processes_on_node(stage: ResolvedStage, node: int) -> int:
    placement = place_processes(stage, gpus_per_node(stage.settings))
    slots = placement.trainers
    if stage.settings.topology.type != "colocated":  # colocated roles take turns on the same cores
        slots = [*placement.replicas, *slots, *placement.reference]
    return sum(slot.processes for slot in slots if slot.node == node)


def describe_sampling(settings: Settings, device: Device) -> str:
    """Where an evaluation runs, for the plan."""
    topology = settings.topology
    if topology.url:
        return f"{topology.engine} at {topology.url}"
    gpus, size = settings.inference_gpus, topology.tensor_parallel
    text = f"{topology.engine} engine on {_describe_devices(device, gpus)}"
    if gpus > 1:
        text += f" ({gpus // size} x tensor parallel {size})"
    if topology.cpu_replicas > 1:
        text += f" ({topology.cpu_replicas} processes)"
    return text


def describe_training(stage: ResolvedStage, device: Device) -> str:
    """Where a training stage runs, for the plan."""
    settings = stage.settings
    compute, topology = settings.compute, settings.topology
    text = f"trainer on {_describe_devices(device, settings.training_gpus)}"
    if topology.cpu_trainers > 1:
        text += f" ({topology.cpu_trainers} processes)"
    samples = stage.spec.samples_rollouts
    if samples:
        rest = ", in turn with the trainer" if topology.type == "colocated" else f"; {text}"
        text = describe_sampling(settings, device) + rest
    frozen = " and ".join(role.name for role in stage.roles if not role.is_trained)
    if frozen and (topology.gpus_for_reference or topology.cpu_reference):
        text += f"; {frozen} on {_describe_devices(device, topology.gpus_for_reference)}"
    if samples and compute.executor != "local":
        nodes = f" over {compute.nodes} nodes" if compute.nodes > 1 else ""
        text += f"; by {compute.executor}{nodes}"
    return text


def _describe_devices(device: Device, gpus: int) -> str:
    return f"{max(1, gpus)} x {device.name}" if device.is_gpu else "the CPU"
