"""Finds, before any weights load, what a node lacks that the run's own process has."""

import asyncio
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from orchestrator.cluster.base import Cluster
from orchestrator.cluster.ray.cluster import RayHost
from orchestrator.config.compute import GpuType
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.errors import InputError
from orchestrator.planning.machine import visible_gpus
from orchestrator.store import files
from orchestrator.store.inputs import model_hash

# A network file system may take a moment to show a new file.
SHARING_DEADLINE_S = 10.0
POLL_S = 0.1
SHARE_IT = "put it on a file system that every node has at the same path"


class NodeRequirements(NamedTuple):
    model: str
    model_hash: str | None
    plugin_files: dict[str, str]
    """Each with its checksum."""
    plugin_packages: set[str]
    gpu_types: set[str]


async def start_and_check(cluster: Cluster, placed: Sequence[ResolvedStage], folder: Path) -> None:
    """The cluster itself compares the nodes' interpreters and versions as it starts."""
    await cluster.start()
    if hosts := [host for host in cluster.hosts if isinstance(host, RayHost)]:
        needs = _needs(placed)
        found = await asyncio.gather(*(_faults_of(host, needs, folder) for host in hosts))
        if faults := [fault for each in found for fault in each]:
            raise InputError("\n".join(faults))


def _needs(placed: Sequence[ResolvedStage]) -> NodeRequirements:
    config = placed[0].settings
    stages = [view.config for view in placed if not view.config.topology.is_remote]
    paths = (path for stage in stages for path in (stage.algorithm.advantage, stage.algorithm.loss))
    sources = {path.rpartition(":")[0] for path in paths if ":" in path}
    scripts = {source for source in sources if source.endswith(".py")}
    packages = {source.partition(".")[0] for source in sources - scripts}
    computes = (stage.compute for stage in stages if stage.compute.gpu_count != 0)
    # What is missing here too gets a better message later.
    return NodeRequirements(
        config.model.base,
        model_hash(config.model.base) if stages else None,
        {script: checksum for script in scripts if (checksum := _checksum(script))},
        set(filter(find_spec, packages)),
        {compute.gpu_type for compute in computes if compute.gpu_type},
    )


async def _faults_of(host: RayHost, needs: NodeRequirements, folder: Path) -> list[str]:
    faults = await host.call(_look_around, needs)
    if not await _is_shared(host, folder):
        faults.append(f"does not share the run folder {folder}; with --run-dir, {SHARE_IT}")
    return [f"{host.name} {fault}" for fault in faults]


async def _is_shared(host: RayHost, folder: Path) -> bool:
    token = secrets.token_hex(8)
    call, answer = folder / f".call-{token}", folder / f".answer-{token}"
    try:
        call.write_text(token)
        return await host.call(_echo, call, answer) and await _read(answer) == token
    finally:
        call.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)


async def _echo(_: object, call: Path, answer: Path) -> bool:
    """On the node."""
    with suppress(OSError):
        return bool((token := await _read(call)) and answer.write_text(token))  # noqa: ASYNC240
    return False


async def _read(file: Path) -> str | None:
    for _ in range(round(SHARING_DEADLINE_S / POLL_S)):
        with suppress(OSError):
            os.listdir(file.parent)  # noqa: PTH208 (NFS then forgets that it was missing)
            return file.read_text()  # noqa: ASYNC240
        await asyncio.sleep(POLL_S)
    return None


async def _look_around(_: object, needs: NodeRequirements) -> list[str]:
    """On the node."""
    return await asyncio.to_thread(lambda: list(faults_here(needs)))


def faults_here(needs: NodeRequirements) -> Iterator[str]:
    if needs.model_hash and model_hash(needs.model) != needs.model_hash:
        yield f"lacks model.base, or has other files in {needs.model}; {SHARE_IT}"
    for script, checksum in needs.plugin_files.items():
        if _checksum(script) != checksum:
            yield f"lacks the plug-in {script}, or has another; {SHARE_IT}"
    for package in needs.plugin_packages:
        if not find_spec(package):
            yield f"can't import the plug-in `{package}`; install it on every node"
    for wanted in needs.gpu_types:
        kind, found = GpuType.read(wanted), visible_gpus()
        others = {gpu.name for gpu in found if not kind.describes(gpu.name, gpu.capacity or 0)}
        if others or not found:
            has = ", ".join(sorted(others)) or "no GPU that nvidia-smi shows"
            yield f"has {has}, and compute.gpu_type asks for {wanted}"


def _checksum(file: str) -> str | None:
    with suppress(OSError):
        return files.sha256(Path(file))
    return None
