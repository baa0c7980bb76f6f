"""The CPUs and GPUs that a run requests from a Ray cluster, and whether the cluster has them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.errors import InputError
from orchestrator.wording import counted


class NodeSize(NamedTuple):
    """The resources of a node, or of a run's bundle on it."""

    cpus: int
    gpus: int

    def __str__(self) -> str:
        return f"{counted(self.gpus, 'GPU')} and {counted(self.cpus, 'CPU')}"

    def fits(self, other: "NodeSize") -> bool:
        return self.cpus >= other.cpus and self.gpus >= other.gpus


class PlacedNode(NamedTuple):
    """The node that a bundle was placed on."""

    name: str
    address: str
    size: NodeSize
    has_driver: bool


class ResourceRequest(NamedTuple):
    processes: tuple[int, ...]
    """How many processes each node runs."""
    gpus: int
    """How many GPUs each node needs."""
    prefers_gpu: bool = False
    """Whether to take a GPU if the cluster has one, although none is required."""

    def bundles(self, nodes: Sequence[NodeSize]) -> list[NodeSize]:
        """The bundles of a placement group, with a CPU for each process as far as the nodes allow.
        Raises `InputError` if the cluster is too small even when idle."""
        has_gpus = any(node.fits(NodeSize(1, 1)) for node in nodes)
        gpus = self.gpus or int(self.prefers_gpu and has_gpus)
        suitable = sorted(
            (node.cpus for node in nodes if node.fits(NodeSize(1, gpus))), reverse=True
        )
        if len(suitable) < (count := len(self.processes)):
            key = "nodes" if len(nodes) < count or not gpus else "gpu_count"
            each = f" with {counted(gpus, 'GPU')}" if gpus else ""
            raise InputError(
                f"compute.{key}: the run needs {counted(count, 'node')}{each}, and the Ray cluster "
                f"has {_describe_nodes(nodes)}; ask for less, or add nodes"
            )
        return [NodeSize(min(processes, suitable[count - 1]), gpus) for processes in self.processes]


def runs_at_once(bundles: Sequence[NodeSize], nodes: Sequence[NodeSize]) -> int:
    """How many runs of this size fit in the idle cluster, with each run's bundles on different
    nodes."""
    cpus, gpus = max(bundles)
    capacities = [
        min(node.cpus // cpus, node.gpus // gpus if gpus else node.cpus) for node in nodes
    ]
    runs = sum(capacities) // len(bundles)
    while sum(min(capacity, runs) for capacity in capacities) < runs * len(bundles):
        runs -= 1
    return runs


def usable_cores(bundle: NodeSize, node: NodeSize) -> int:
    """A bundle's cores. Each GPU comes with its share of the node's cores."""
    return max(bundle.cpus, node.cpus * bundle.gpus // max(1, node.gpus))


def _describe_nodes(nodes: Sequence[NodeSize]) -> str:
    kinds = Counter(nodes).items()
    return ", ".join(f"{counted(count, 'node')} with {size}" for size, count in kinds) or "none"
