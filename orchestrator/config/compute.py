"""The `[compute]` and `[topology]` tables, and the GPU names and SLURM options in them."""

import re
import shlex
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, JsonValue, NonNegativeInt, PositiveInt

from orchestrator.config.kind import EngineKind
from orchestrator.config.registry import ENGINES, load_kind
from orchestrator.config.section import Deferred, Section, Text, Url, VariableName
from orchestrator.config.traits import Trait

SBATCH_SHORT_NAMES = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint",
    "c": "cpus-per-task", "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile",
    "G": "gpus", "H": "hold", "h": "help", "i": "input", "J": "job-name", "k": "no-kill",
    "L": "licenses", "M": "clusters", "m": "distribution", "N": "nodes", "n": "ntasks",
    "O": "overcommit", "o": "output", "p": "partition", "Q": "quiet", "q": "qos", "S": "core-spec",
    "s": "oversubscribe", "t": "time", "V": "version", "v": "verbose", "W": "wait",
    "w": "nodelist", "x": "exclude",
}  # fmt: skip
SBATCH_OPTION = re.compile(
    r"--(?P<long>[a-z][a-z\d-]*)(=(?P<value>.*))?|-(?P<short>\w)(?P<rest>.+)?"
)
SLURM_TIME = re.compile(
    r"((?P<days>\d{1,9})-)?(?P<clock>\d{1,9}(:\d{1,9}){0,2})|UNLIMITED|INFINITE"
)
# A directive with one of these takes the place of what rlrun would request.
MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
CPU_OPTIONS = ("cpus-per-task", "cpus-per-gpu")


class SbatchOption(NamedTuple):
    name: str
    value: str | None = None

    @classmethod
    def read(cls, text: str) -> Self:
        """Raises `ValueError` unless the text is exactly one option."""
        try:
            first, *others = shlex.split(require_one_line(text)) or [""]
        except ValueError as error:
            raise ValueError(f"cannot be read as an option of sbatch ({error})") from None
        if match := SBATCH_OPTION.fullmatch(first):
            values = [each for each in (match["value"], match["rest"], *others) if each is not None]
            name = match["long"] or SBATCH_SHORT_NAMES.get(match["short"])
            if name and len(values) <= 1 and not any(each.startswith("-") for each in others):
                return cls(name, *values)
        raise ValueError('must be one option of sbatch, such as "--qos=low"; quote any spaces')

    def __str__(self) -> str:
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"


def require_one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("contains a line break or another control character; remove it")
    return text


def slurm_time_seconds(time: str) -> int | None:
    """None means no limit. Raises `ValueError` if the text is not in one of SLURM's formats."""
    if not (match := SLURM_TIME.fullmatch(time)):
        raise ValueError(
            'is not a time that SLURM accepts; write it like "12:00:00" or "2-00:00:00"'
        )
    if not match["clock"]:
        return None
    numbers = [int(each) for each in match["clock"].split(":")]
    units = (3600, 60, 1) if match["days"] or len(numbers) == 3 else (60, 1)
    clock = sum(number * unit for number, unit in zip(numbers, units, strict=False))
    return 86400 * int(match["days"] or 0) + clock or None


def _slurm_time(value: str) -> str:
    slurm_time_seconds(value)
    return value


def _directive(value: str) -> str:
    SbatchOption.read(value)
    return value


class SlurmConfig(Section):
    """How jobs are submitted with `executor = "slurm"`."""

    partition: Annotated[Text, AfterValidator(require_one_line)] | None = None
    """The partition to submit to. Default: the cluster's default."""
    account: Annotated[Text, AfterValidator(require_one_line)] | None = None
    """The account to charge."""
    gres_type: Annotated[str, Field(pattern=r"^[\w.+-]+$")] | None = None
    """The cluster's name for the GPUs, as in `--gres=gpu:NAME:8`. Default: the one among those of
    `sinfo` that fits `compute.gpu_type`."""
    time: Annotated[str, AfterValidator(_slurm_time)] | None = None
    """A job's time limit, such as `12:00:00`. A run that needs longer is requeued."""
    notice_s: Annotated[int, Field(ge=1, le=65535)] | None = None
    """How long before the time limit a job saves a checkpoint. Default: 300, or a quarter of `time`
    if that is less."""
    setup: Text | None = None
    """Bash commands that run before each job. If one fails, the job ends."""
    directives: list[Annotated[Text, AfterValidator(_directive)]] = []
    """More options for `sbatch`, one per item, such as `--qos=low`. `--mem`, `--cpus-per-task` and
    `--gres` replace the values that rlrun would choose."""


class RayConfig(Section):
    """The cluster to use with `executor = "ray"`."""

    address: Annotated[Text | None, Trait.RUN_WIDE] = None
    """The head node's `host:port`, or `auto` for the cluster that this machine belongs to. Default:
    a private cluster is started on this machine."""
    wait_s: Annotated[float, Field(ge=0, allow_inf_nan=False), Trait.RUN_WIDE] = 1800.0
    """How long the run waits for free resources in a busy cluster."""


class ComputeConfig(Section):
    """The hardware, and how jobs are started on it."""

    executor: Annotated[Literal["local", "ray", "slurm"], Trait.PLACEMENT, Trait.RUN_WIDE] = "local"
    """Whether jobs run on this machine, on a Ray cluster or through SLURM."""
    gpu_type: Annotated[Text | None, Trait.PLACEMENT] = None
    """Words from the GPU's name, and optionally its memory: `H100`, `A100 40GB`. The plan is made
    for this GPU, and a launch on any other is refused."""
    gpu_count: Annotated[NonNegativeInt | None, Trait.PLACEMENT] = None
    """GPUs per node. 0 forces the CPU. Default: one GPU if there is one, which on a Mac may be
    Apple's."""
    nodes: Annotated[PositiveInt, Trait.PLACEMENT] = 1
    """The number of nodes. More than one needs `topology.type = "multi_node"`."""
    stall_timeout_s: Annotated[
        float, Field(ge=1, allow_inf_nan=False), Trait.OPERATIONAL, Trait.RUN_WIDE
    ] = 1800.0
    """The run fails if nothing makes progress for this long. A wait that has its own timeout does
    not count."""
    max_restarts: Annotated[NonNegativeInt, Trait.OPERATIONAL, Trait.RUN_WIDE] = 3
    """How many times each of rlrun's long-lived child processes is restarted if it dies or stalls.
    After that, the run fails."""
    slurm: Annotated[Deferred[SlurmConfig] | None, Trait.PLACEMENT] = None
    ray: Annotated[Deferred[RayConfig] | None, Trait.PLACEMENT] = None


if TYPE_CHECKING:
    EngineName = str
else:
    EngineName = Literal[*ENGINES]


class TopologyConfig(Section):
    """How sampling and training share the hardware."""

    type: Annotated[Literal["colocated", "single_node_split", "multi_node"], Trait.PLACEMENT] = (
        "colocated"
    )
    """With `colocated`, sampling and training alternate on the same devices. The other two are
    splits, which give each its own devices."""
    engine: EngineName = "builtin"
    """The inference engine. `openai` is any OpenAI-compatible endpoint, which can be evaluated but
    not trained."""
    url: Url | None = None
    """For `openai`, the endpoint, ending in `/v1`. For `vllm`, a server that is already running."""
    api_key_env: VariableName | None = None
    """The environment variable that holds that server's API key."""
    extra_body: dict[str, JsonValue] | None = None
    """For `openai`, more fields for each request, such as `reasoning_effort`."""
    gpus_for_inference: Annotated[NonNegativeInt | None, Trait.PLACEMENT] = None
    """In a split, the GPUs for sampling, over all nodes. The three `gpus_for_` keys must add up to
    `gpu_count` x `nodes`."""
    gpus_for_training: Annotated[NonNegativeInt | None, Trait.PLACEMENT] = None
    """In a split, the GPUs for training, over all nodes."""
    gpus_for_reference: Annotated[NonNegativeInt, Trait.PLACEMENT] = 0
    """In a split, the GPUs for a reference model or a teacher. With 0, they share the trainer's."""
    tensor_parallel: Annotated[PositiveInt, Trait.PLACEMENT] = 1
    """How many GPUs each replica of the sampler's model is spread over."""
    full_sharding: Annotated[bool | None, Trait.PLACEMENT] = None
    """Whether trainer ranks gather each layer again for every pass, which takes the least memory.
    With `false` they exchange gradients only once an update, and with LoRA each holds the whole
    base model. Default: `false` where the plan finds room on the GPUs, or the base is quantized."""
    cpu_trainers: Annotated[PositiveInt, Trait.PLACEMENT] = 1
    """In a split without GPUs, the number of trainer processes."""
    cpu_replicas: Annotated[PositiveInt, Trait.PLACEMENT] = 1
    """In a split without GPUs, the number of sampling processes."""
    cpu_reference: Annotated[bool, Trait.PLACEMENT] = False
    """In a split without GPUs, gives a reference model or a teacher its own process."""
    vllm: dict[str, JsonValue] | None = None
    """More options for `vllm serve`. `max_num_seqs = 512` becomes `--max-num-seqs=512`, `false`
    gives the `--no-` form, a list gives several values, and a table is passed as JSON."""

    @property
    def engine_kind(self) -> EngineKind:
        kind: EngineKind = load_kind(ENGINES[self.engine])()
        return kind

    @property
    def is_remote(self) -> bool:
        """Whether the model is behind an endpoint, so that this machine has no weights or
        tokenizer."""
        return self.engine_kind.is_remote


GPU_SIZE = re.compile(r"(?<![A-Z\d])(\d{1,4}) ?G(?:I?B)?\b|(?<=[AV]100-)(\d\d)$")

MIG_PROFILE = re.compile(r"(?:MIG )?(?:\d+C\.)?\d+G\.(\d+)GB\b")


class GpuType(NamedTuple):
    """The name of a GPU, as a user or a driver writes it."""

    words: tuple[str, ...]
    gib: int | None

    @classmethod
    def read(cls, name: str) -> Self:
        name = name.upper().replace("RTX", "RTX ")
        if profile := MIG_PROFILE.search(name):  # a slice has less memory than its card
            return cls((*cls.read(MIG_PROFILE.sub(" ", name)).words, "MIG"), int(profile[1]))
        size = GPU_SIZE.search(name)
        words = re.findall(r"[A-Z\d]+", GPU_SIZE.sub(" ", name))
        return cls(tuple(words), int(size[1] or size[2]) if size else None)

    def describes(self, name: str, total_bytes: int) -> bool:
        """Whether a real GPU, with this name and memory, is of this type."""
        is_that_large = not self.gib or abs(total_bytes / 2**30 / self.gib - 1) < 0.15
        return is_that_large and set(self.words) <= set(self.read(name).words)
