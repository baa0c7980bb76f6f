"""What a config may ask for, and be checked and planned with, though this version can't run it."""

from collections.abc import Iterator

from orchestrator.config.environments.remote import RemoteConfig
from orchestrator.config.findings import Finding
from orchestrator.config.run import Config
from orchestrator.config.staged import Staged

ONE_PROCESS = "a launch is one process with the built-in engine, on the CPU or one GPU"


def launch_blockers(view: Staged[Config]) -> Iterator[Finding]:
    config = view.config
    compute, topology = config.compute, config.topology
    settings = (
        ("compute.executor", compute.executor, "local", ONE_PROCESS),
        ("compute.gpu_count", max(1, compute.gpu_count or 0), 1, ONE_PROCESS),
        ("topology.type", topology.type, "colocated", ONE_PROCESS),
    )
    for key, value, supported, reason in settings:
        if value != supported:
            yield _not_yet(key, value, reason)
    if topology.engine == "vllm":
        yield _not_yet("topology.engine", topology.engine, ONE_PROCESS)
    for number, environment in enumerate(config.environment):
        if isinstance(environment, RemoteConfig) and not environment.url:
            yield _left_open(f"environment.{number}.url", "environment.url=URL")
    for key, stage in config.sft_stages:
        if not stage.data and not stage.demonstrations:
            yield _left_open(f"{key}.data", f"stages.{view.number}.data=FILE")


def _not_yet(key: str, value: object, reason: str) -> Finding:
    message = f"launching with `{value}` is not supported yet; {reason}"
    return Finding(key, message, "note", blocks_launch=True)


def _left_open(key: str, override: str) -> Finding:
    message = f"a launch needs it; set it, or pass --set {override}"
    return Finding(key, message, "warning", blocks_launch=True)
