"""Where a run's work happens."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, JsonValue, NonNegativeInt, PositiveInt

from orchestrator.config.directives import Directive, one_line, seconds_in
from orchestrator.config.section import Section, Text, Url, VariableName


def _slurm_time(value: str) -> str:
    seconds_in(value)
    return value


def _directive(value: str) -> str:
    Directive.read(value)
    return value


class SlurmConfig(Section):
    """How jobs are submitted with `executor = "slurm"`."""

    partition: Annotated[Text, AfterValidator(one_line)] | None = None
    """Left out: the cluster's default."""
    account: Annotated[Text, AfterValidator(one_line)] | None = None
    """The account that is charged."""
    time: Annotated[str, AfterValidator(_slurm_time)] | None = None
    """A job's time limit, such as `12:00:00`. A run that needs longer is requeued."""
    notice_s: Annotated[int, Field(ge=1, le=65535)] | None = None
    """How long before the limit a job saves a checkpoint. Left out: 300, or a quarter of `time`
    if that is less."""
    setup: Text | None = None
    """Bash lines that run before a job. The first command that fails ends it."""
    directives: list[Annotated[Text, AfterValidator(_directive)]] = []
    """Further options for `sbatch`, one each, such as `--qos=low`. `--mem`, `--cpus-per-task` and
    `--gres` take the place of rlrun's."""


class RayConfig(Section):
    """The cluster of `executor = "ray"`."""

    address: Text | None = None
    """The head's `host:port`, or `auto` for the cluster that this machine is a node of. Left out:
    a private cluster is started on this machine."""
    wait_s: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1800.0
    """How long the run waits for room in a busy cluster."""


class ComputeConfig(Section):
    """The hardware, and what starts jobs on it."""

    executor: Literal["local", "ray", "slurm"] = "local"
    """What starts the jobs."""
    gpu_type: Text | None = None
    """Words of the GPU's name, and perhaps its size: `H100`, `A100 40GB`. Plans are made for it,
    and a run on another is refused."""
    gpu_count: NonNegativeInt | None = None
    """Per node; 0 forces the CPU. Left out: a GPU if there is one."""
    nodes: PositiveInt = 1
    """More than one needs `topology.type = "multi_node"`."""
    stall_timeout_s: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 1800.0
    """The run fails when nothing has shown progress for this long. A wait that is within a
    deadline of its own does not count."""
    max_restarts: NonNegativeInt = 3
    """How often each of rlrun's long-lived children is replaced if it dies or stalls. Once more
    fails the run."""
    slurm: SlurmConfig | None = None
    ray: RayConfig | None = None


class TopologyConfig(Section):
    """How sampling and training share the hardware."""

    type: Literal["colocated", "single_node_split", "multi_node"] = "colocated"
    """`colocated` samples and trains in turn on the same devices. The others divide them."""
    engine: Literal["builtin", "vllm", "openai"] = "builtin"
    """What samples. `openai` is any such endpoint, and can only be evaluated."""
    url: Url | None = None
    """The endpoint of `openai`, ending in `/v1`; or a `vllm` server that is already running."""
    api_key_env: VariableName | None = None
    """The environment variable that holds that server's key."""
    gpus_for_inference: NonNegativeInt | None = None
    """In a split, over all nodes. The three roles must add up to `gpu_count` x `nodes`."""
    gpus_for_training: NonNegativeInt | None = None
    """In a split, over all nodes."""
    gpus_for_reference: NonNegativeInt = 0
    """For the KL's reference model. With 0 it is on the training GPUs."""
    tensor_parallel: PositiveInt = 1
    """GPUs that one copy of the sampler's model is spread over."""
    cpu_trainers: PositiveInt = 1
    """Trainer processes of a split without GPUs."""
    cpu_replicas: PositiveInt = 1
    """Sampling processes of a split without GPUs."""
    cpu_reference: bool = False
    """Gives the KL's reference model a process of its own, in a split without GPUs."""
    vllm: dict[str, JsonValue] | None = None
    """Further options for the vLLM server."""

    @property
    def is_remote(self) -> bool:
        """Whether there is no model here, and no tokenizer."""
        return self.engine == "openai"
