"""Moves a config onto this machine, since a probe waits in no queue and uses no cluster."""

from orchestrator.config.compute import ComputeConfig, GpuType, TopologyConfig
from orchestrator.config.run import Config
from orchestrator.config.settings import Settings
from orchestrator.config.traits import Trait, keys_with
from orchestrator.planning.machine import this_machine, visible_gpus
from orchestrator.planning.placement import gpus_per_node
from orchestrator.planning.plan import Plan
from orchestrator.wording import size

EXECUTOR_KEYS = ("compute.executor", "compute.slurm", "compute.ray")
HARDWARE_KEYS = (
    *(f"compute.{key}" for key in keys_with(Trait.PLACEMENT, ComputeConfig)),
    "rollout.max_staleness",
    "rollout.concurrency",
    "training.offload_optimizer",
)
MAX_CPU_PARAMETERS = 1_000_000_000
"""A CPU would take too long to stand in for GPUs with a larger model."""
WEIGHTS_SHARE = 0.6
"""Of a GPU's memory, at two bytes a parameter. Sampling needs the rest."""


def lacks_hardware(config: Config) -> bool:
    """Whether any stage asks for nodes or GPUs that this machine does not have."""
    return not all(_fits(each.settings) for each in config.views)


def _fits(settings: Settings) -> bool:
    compute, wanted = settings.compute, gpus_per_node(settings)
    if settings.topology.is_remote or not (wanted or compute.nodes > 1):
        return True
    kind, found = GpuType.read(compute.gpu_type or ""), visible_gpus()
    is_of_kind = all(kind.describes(gpu.name, gpu.capacity or 0) for gpu in found)
    return compute.nodes == 1 and len(found) >= wanted and is_of_kind


def local_overrides(config: Config) -> list[str]:
    """Removes the executor. Without the hardware, it also removes the topology, which leaves one
    device with the built-in engine."""
    is_lacking = lacks_hardware(config)
    if not is_lacking and config.compute.executor == "local":
        return []
    overrides = []
    for stage in config.views:
        keys = list(HARDWARE_KEYS if is_lacking else EXECUTOR_KEYS)
        if is_lacking and not stage.settings.topology.is_remote:
            keys += [f"topology.{key}" for key in TopologyConfig.model_fields]
        table = "" if stage.number is None else f"stages.{stage.number}."
        overrides += [f"{table}{key}=" for key in keys]
        graders = stage.settings.grader_models() if is_lacking else ()
        overrides += [f"{stage.written_key(key)}.device=" for key, *_ in graders]
    return overrides


def why_model_cannot_run(config: Config, plan: Plan) -> str | None:
    """For a config that was meant for other hardware, and whose model is too large for this."""
    device, parameters = this_machine(config.compute), plan.parameters
    if not parameters:
        return None
    if not device.is_gpu and parameters > MAX_CPU_PARAMETERS:
        return f"this machine has no GPU, and the model has {parameters / 1e9:.1f}B parameters"
    if device.is_gpu and device.capacity and 2 * parameters > WEIGHTS_SHARE * device.capacity:
        return f"the model is too large for the {size(device.capacity)} of this machine's GPU"
    return None
