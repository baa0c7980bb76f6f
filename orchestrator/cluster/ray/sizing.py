"""The CPUs and GPUs that a run requests from a Ray cluster, and whether the cluster has them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.errors import InputError
from orchestrator.wording import counted


class NodeSize(NamedTuple):
    """Of a node, or of a run's share of one."""

    cpus: int
    gpus: int

    def __str__(self) -> str:
        return f"{counted(self.gpus, 'GPU')} and {counted(self.cpus, 'CPU')}"

    def holds(self, other: "NodeSize") -> bool:
        return self.cpus >= other.cpus and self.gpus >= other.gpus


class PlacedNode(NamedTuple):
    """The node that a bundle was placed on."""

    name: str
    address: str
    size: NodeSize
    is_beside_driver: bool


class ResourceRequest(NamedTuple):
    processes: tuple[int, ...]
    """For each node."""
    gpus: int
    """On each node."""
    would_take_a_gpu: bool = False
    """If there is one."""

    def bundles(self, nodes: Sequence[NodeSize]) -> list[NodeSize]:
        """A CPU for each process, as far as the nodes have them. Raises `InputError` if they
        would be too few even when idle."""
        has_gpus = any(node.holds(NodeSize(1, 1)) for node in nodes)
        gpus = self.gpus or int(self.would_take_a_gpu and has_gpus)
        suitable = sorted(
            (node.cpus for node in nodes if node.holds(NodeSize(1, gpus))), reverse=True
        )
        if len(suitable) < (count := len(self.processes)):
            key = "nodes" if len(nodes) < count or not gpus else "gpu_count"
            each = f" with {counted(gpus, 'GPU')}" if gpus else ""
            raise InputError(
                f"compute.{key}: the run needs {counted(count, 'node')}{each}, and the Ray cluster "
                f"has {_listed(nodes)}; ask for less, or add nodes"
            )
        return [NodeSize(min(processes, suitable[count - 1]), gpus) for processes in self.processes]


def runs_at_once(bundles: Sequence[NodeSize], nodes: Sequence[NodeSize]) -> int:
    """How many runs of that size the idle cluster holds, each on nodes that all differ."""
    cpus, gpus = max(bundles)
    rooms = [min(node.cpus // cpus, node.gpus // gpus if gpus else node.cpus) for node in nodes]
    runs = sum(rooms) // len(bundles)
    while sum(min(room, runs) for room in rooms) < runs * len(bundles):
        runs -= 1
    return runs


def usable_cores(bundle: NodeSize, node: NodeSize) -> int:
    """A GPU comes with its share of the node's cores."""
    return max(bundle.cpus, node.cpus * bundle.gpus // max(1, node.gpus))


def _listed(nodes: Sequence[NodeSize]) -> str:
    kinds = Counter(nodes).items()
    return ", ".join(f"{counted(count, 'node')} with {size}" for size, count in kinds) or "none"
