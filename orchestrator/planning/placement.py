"""Where each job runs, in words."""

from orchestrator.config.run import Config
from orchestrator.planning.hardware import Device


def sampling_place(config: Config, device: Device) -> str:
    topology = config.topology
    if topology.url:
        return f"{topology.engine} at {topology.url}"
    gpus, size = config.inference_gpus, topology.tensor_parallel
    replicas = f" ({gpus // size} x tensor parallel {size})" if gpus > 1 else ""
    replicas += f" ({topology.cpu_replicas} processes)" * (topology.cpu_replicas > 1)
    return f"{topology.engine} engine on {_devices(device, gpus)}{replicas}"


def training_place(config: Config, device: Device) -> str:
    ranks = config.topology.cpu_trainers
    processes = f" ({ranks} processes)" if ranks > 1 else ""
    return f"trainer on {_devices(device, config.training_gpus)}{processes}"


def rl_place(config: Config, device: Device) -> str:
    compute, topology = config.compute, config.topology
    if topology.type == "colocated":
        place = f"{sampling_place(config, device)}, in turn with the trainer"
    else:
        place = f"{sampling_place(config, device)}; {training_place(config, device)}"
    if topology.gpus_for_reference or topology.cpu_reference:
        place += f"; reference on {_devices(device, topology.gpus_for_reference)}"
    nodes = f" over {compute.nodes} nodes" if compute.nodes > 1 else ""
    return place if compute.executor == "local" else f"{place}; by {compute.executor}{nodes}"


def _devices(device: Device, gpus: int) -> str:
    return f"{max(1, gpus)} x {device.name}" if device.is_gpu else "the CPU"
