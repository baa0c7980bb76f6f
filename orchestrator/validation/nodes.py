"""Checks that every node of a Ray cluster has the files, programs and GPUs that the run needs."""

import asyncio
import os
import secrets
import shutil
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
from orchestrator.planning.placement import gpus_per_node, place_processes
from orchestrator.store import files
from orchestrator.store.inputs import model_hash

# A network file system may take a moment to show a new file.
SHARING_DEADLINE_S = 10.0
POLL_S = 0.1
SHARING_FIX = "put it on a file system that every node has at the same path"


class NodeRequirements(NamedTuple):
    model: str
    model_hash: str | None
    plugin_files: dict[str, str]
    """The checksum of each file."""
    plugin_packages: set[str]
    gpu_types: set[str]
    programs: tuple[str, ...] = ()
    """Those of the inference servers that this node will run."""


async def start_and_check_cluster(
    cluster: Cluster, placed: Sequence[ResolvedStage], folder: Path
) -> None:
    """The nodes' interpreters and library versions are compared by the cluster as it starts."""
    await cluster.start()
    if hosts := [host for host in cluster.hosts if isinstance(host, RayHost)]:
        required = _requirements(placed)
        found = await asyncio.gather(
            *(
                _check_host(host, required._replace(programs=programs_on(node, placed)), folder)
                for node, host in enumerate(hosts)
            )
        )
        if problems := [problem for each in found for problem in each]:
            raise InputError("\n".join(problems))


def _requirements(placed: Sequence[ResolvedStage]) -> NodeRequirements:
    config = placed[0].settings
    stages = [view.settings for view in placed if not view.settings.topology.is_remote]
    paths = [path for stage in stages for path in (stage.algorithm.advantage, stage.algorithm.loss)]
    paths += [each.spec.kind for each in placed]  # a user's stage may send its loss to the ranks
    sources = {path.rpartition(":")[0] for path in paths if ":" in path}
    scripts = {source for source in sources if source.endswith(".py")}
    packages = {source.partition(".")[0] for source in sources - scripts}
    computes = (stage.compute for stage in stages if stage.compute.gpu_count != 0)
    # What this machine lacks too is left out, since a later check has a better message for it.
    return NodeRequirements(
        config.model.base,
        model_hash(config.model.base) if stages else None,
        {script: checksum for script in scripts if (checksum := _checksum(script))},
        set(filter(find_spec, packages)),
        {compute.gpu_type for compute in computes if compute.gpu_type},
    )


def programs_on(node: int, placed: Sequence[ResolvedStage]) -> tuple[str, ...]:
    """A node starts a server by the path that its program has on this machine."""
    programs = set()
    for stage in placed:
        settings = stage.settings
        replicas = place_processes(stage, gpus_per_node(settings)).replicas
        samples = settings.set_names or stage.spec.samples_tasks
        if samples and any(slot.node == node for slot in replicas):
            with suppress(InputError):  # a later check reports that this machine lacks it
                programs.add(settings.topology.engine_kind.find_program())
    return tuple(sorted(str(each) for each in programs if each))


async def _check_host(host: RayHost, required: NodeRequirements, folder: Path) -> list[str]:
    problems = await host.call(_check_node, required)
    if not await _is_shared(host, folder):
        problems.append(f"does not share the run folder {folder}; with --run-dir, {SHARING_FIX}")
    return [f"{host.name} {problem}" for problem in problems]


async def _is_shared(host: RayHost, folder: Path) -> bool:
    """Has the node copy a token from one file of the folder into another."""
    token = secrets.token_hex(8)
    request, answer = folder / f".call-{token}", folder / f".answer-{token}"
    try:
        request.write_text(token)
        return await host.call(_echo, request, answer) and await _read(answer) == token
    finally:
        request.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)


async def _echo(_: object, request: Path, answer: Path) -> bool:
    """Runs on the node."""
    with suppress(OSError):
        return bool((token := await _read(request)) and answer.write_text(token))  # noqa: ASYNC240
    return False


async def _read(file: Path) -> str | None:
    for _ in range(round(SHARING_DEADLINE_S / POLL_S)):
        with suppress(OSError):
            os.listdir(file.parent)  # noqa: PTH208 (NFS then forgets that it was missing)
            return file.read_text()  # noqa: ASYNC240
        await asyncio.sleep(POLL_S)
    return None


async def _check_node(_: object, required: NodeRequirements) -> list[str]:
    """Runs on the node."""
    return await asyncio.to_thread(lambda: list(problems_here(required)))


def problems_here(required: NodeRequirements) -> Iterator[str]:
    if required.model_hash and model_hash(required.model) != required.model_hash:
        yield f"lacks model.base, or has other files in {required.model}; {SHARING_FIX}"
    for script, checksum in required.plugin_files.items():
        if _checksum(script) != checksum:
            yield f"lacks the plug-in {script}, or has a different file there; {SHARING_FIX}"
    for package in required.plugin_packages:
        if not find_spec(package):
            yield f"can't import the plug-in `{package}`; install it on every node"
    for program in required.programs:
        if not shutil.which(program):
            yield f"lacks {program}, which its replicas run; install it at that path on every node"
    for wanted in required.gpu_types:
        kind, found = GpuType.read(wanted), visible_gpus()
        others = {gpu.name for gpu in found if not kind.describes(gpu.name, gpu.capacity or 0)}
        if others or not found:
            has = ", ".join(sorted(others)) or "no GPU that nvidia-smi shows"
            yield f"has {has}, and compute.gpu_type asks for {wanted}"


def _checksum(file: str) -> str | None:
    with suppress(OSError):
        return files.sha256(Path(file))
    return None
