"""Tensor parallelism, against the GPUs and the model's heads."""

from collections.abc import Iterator

from orchestrator.config.issues import Issue
from orchestrator.config.run import Config
from orchestrator.planning.model_shape import Architecture
from orchestrator.wording import either

MAX_SIZE = 64


def parallel_sizes(config: Config, architecture: Architecture) -> tuple[int, ...]:
    sizes = range(1, MAX_SIZE + 1)
    return tuple(size for size in sizes if not any(_objections(size, config, architecture)))


def parallel_faults(config: Config, architecture: Architecture) -> Iterator[Issue]:
    size = config.topology.tensor_parallel
    if config.topology.url or not (reasons := list(_objections(size, config, architecture))):
        return
    yield Issue(
        "topology.tensor_parallel",
        f"{size} {', and '.join(reasons)}; {either(parallel_sizes(config, architecture))} would do",
        related=("topology.gpus_for_inference", "compute.gpu_count", "topology.type"),
    )


def _objections(size: int, config: Config, architecture: Architecture) -> Iterator[str]:
    gpus, heads, kv_heads = config.inference_gpus, architecture.heads, architecture.kv_heads
    per_node = config.compute.gpu_count or gpus or 1
    if size > per_node:
        yield f"is more than the GPUs of one node ({config.compute.gpu_count or gpus})"
    elif gpus % size:
        yield f"does not divide the {gpus} inference GPUs"
    # Key/value heads are either divided among the GPUs or copied evenly to them.
    if heads and kv_heads and (heads % size or (kv_heads % size and size % kv_heads)):
        yield f"can't split the model's {heads} attention heads and {kv_heads} key/value heads"
