"""Where a run's work happens."""

from typing import Literal

from pydantic import JsonValue, NonNegativeInt, PositiveInt

from orchestrator.config.section import Section, Text, Url, VariableName


class SlurmConfig(Section):
    partition: Text | None = None
    account: Text | None = None
    time: Text | None = None
    setup: Text | None = None
    directives: list[Text] = []


class RayConfig(Section):
    address: Text | None = None


class ComputeConfig(Section):
    executor: Literal["local", "ray", "slurm"] = "local"
    gpu_type: Text | None = None
    """Part of the GPU's name, such as H100. The run is refused on another."""
    gpu_count: NonNegativeInt | None = None
    """Per node; 0 forces the CPU. Left out: a GPU if there is one."""
    nodes: PositiveInt = 1
    slurm: SlurmConfig | None = None
    ray: RayConfig | None = None


class TopologyConfig(Section):
    type: Literal["colocated", "single_node_split", "multi_node"] = "colocated"
    engine: Literal["builtin", "vllm", "openai"] = "builtin"
    url: Url | None = None
    """The endpoint of `openai`, up to and with `/v1`; or a `vllm` server that is already running."""
    api_key_env: VariableName | None = None
    """The environment variable that holds that server's key."""
    gpus_for_inference: NonNegativeInt | None = None
    gpus_for_training: NonNegativeInt | None = None
    gpus_for_reference: NonNegativeInt = 0
    tensor_parallel: PositiveInt = 1
    cpu_trainers: PositiveInt = 1
    vllm: dict[str, JsonValue] | None = None


class SandboxConfig(Section):
    backend: Literal["local", "container", "collimate", "subprocess"] = "local"
