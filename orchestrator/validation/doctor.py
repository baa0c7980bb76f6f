"""`rlrun doctor`: what this machine can run, and whether a config's servers answer."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Literal

from orchestrator.cluster.ray.installation import require_ray
from orchestrator.config.compute import TopologyConfig
from orchestrator.config.environment import PromptedConfig, RemoteConfig
from orchestrator.config.evaluation import EvaluationSet
from orchestrator.config.graders import GraderConfig
from orchestrator.config.registry import ENGINES, load_kind
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.run import Config
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.config.section import HubData
from orchestrator.config.settings import Settings
from orchestrator.config.tools import McpServer
from orchestrator.errors import InputError
from orchestrator.planning.machine import visible_gpus
from orchestrator.rollout.openai_model import remote_chat_model
from orchestrator.runtime.hardware import memory_bytes, usable_cpu_count
from orchestrator.runtime.http import HttpClient, HttpError, read_api_key
from orchestrator.runtime.signals import run_async
from orchestrator.sandbox.local import apparmor
from orchestrator.sandbox.local.backend import LocalBackend, NoIsolationError
from orchestrator.sandbox.local.namespaces import Namespaces
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.slurm_client import SLURM_PROGRAMS
from orchestrator.wording import counted, either, size

SERVICE_DEADLINE_S = 10.0
ENVIRONMENT_DEADLINE_S = 3.0
EXTRAS = {
    "train": (("torch", "transformers", "peft"), "training, and running a model here"),
    "eval": (("math-verify", "starlette", "uvicorn", "websockets"), "`math` and harnesses"),
    "data": (("datasets", "pyarrow"), "Parquet and hub data sets"),
    "vision": (("pillow",), "images"),
    "quantization": (("bitsandbytes",), "`model.quantization` and `adamw_8bit`"),
    "mcp": (("mcp",), "`environment.mcp`"),
    "prime": (("prime-sandboxes",), '`sandbox.backend = "prime"`'),
    "ray": (("ray",), '`compute.executor = "ray"`'),
    "sweep": (("optuna",), "`sweep.search`"),
    "tensorboard": (("tensorboard",), "`tracking.tensorboard`"),
    "wandb": (("wandb",), "`tracking.wandb`"),
}
# This runs in a child process, since a torch that does not match the driver can crash or hang.
TORCH_PROBE = "import torch, transformers, peft; print(torch.cuda.device_count())"
TORCH_DEADLINE_S = 120
LOW_DISK_BYTES = 10**10
RUNTIMES = ("podman", "docker", "apptainer")


@dataclass(frozen=True)
class DoctorResult:
    """One line of the report."""

    status: Literal["ok", "absent", "warning", "problem"]
    """Something that is `absent` becomes a `problem` if the config needs it."""
    subject: str
    detail: str


def examine_machine(config: Config | None) -> Iterator[DoctorResult]:
    yield DoctorResult("ok", "python", f"{platform.python_version()} on {platform.platform()}")
    tools = {name: _extra(name) for name in EXTRAS}
    tools |= {each.subject: each for each in (*_engine_programs(), _slurm())}
    needed = _needed_tools(config) if config else ()
    for name, tool in tools.items():
        yield replace(tool, status="problem") if tool.status != "ok" and name in needed else tool
    memory = f", {size(total)} of memory" if (total := memory_bytes()) else ""
    yield DoctorResult("ok", "cpu", counted(usable_cpu_count(), "core") + memory)
    found = visible_gpus()
    for gpu in found:
        yield DoctorResult("ok", "gpu", f"{gpu.name}, {size(gpu.capacity or 0)}")
    if not found:
        is_apple = (platform.system(), platform.machine()) == ("Darwin", "arm64")
        instead = "Apple's GPU if it agrees with the CPU" if is_apple else "the CPU"
        yield DoctorResult("absent", "gpu", f"no NVIDIA GPU is visible, so runs use {instead}")
    if tools["train"].status == "ok":
        yield _torch(expects_gpu=bool(found))
    yield _disk(Path.cwd())
    yield from run_async(_sandbox(config))
    yield _container_runtimes()
    if config:
        errors = run_async(_service_errors(config))
        yield from (DoctorResult("problem", "services", error) for error in errors)
        if not errors:
            yield DoctorResult("ok", "services", "the servers of its engines and tasks answer")


def _needed_tools(config: Config) -> set[str]:
    if (executor := config.compute.executor) == "slurm":
        return {executor}  # its nodes may have what the login node lacks
    return {executor, *(name for view in config.views for name in _needs_of(view, config))}


def _needs_of(stage: ResolvedStage, config: Config) -> Iterator[str]:
    settings, needs = stage.settings, stage.needs
    kinds = [kind for _, kind in settings.kinds()]
    uses = {
        settings.topology.engine: not settings.topology.url,
        "train": not settings.topology.is_remote,
        "eval": any(each.kind in ("math", "agent", "openenv") for each in kinds),
        "data": any(map(_needs_datasets, needs.data.values())),
        "vision": _names_images(stage),
        "quantization": settings.model.quantization or settings.training.optimizer == "adamw_8bit",
        "mcp": any(getattr(each, "mcp", None) for each in (*kinds, *settings.evaluation.sets)),
        "prime": needs.sandbox and settings.sandbox.backend == "prime",
        "sweep": config.sweep and config.sweep.search,
        "tensorboard": config.tracking.tensorboard,
        "wandb": config.tracking.wandb,
    }
    return (name for name, is_used in uses.items() if is_used)


def _needs_datasets(source: str | HubData) -> bool:
    if isinstance(source, HubData):
        return not source.has_class_folders
    return source.lower().endswith(".parquet")


def _names_images(stage: ResolvedStage) -> bool:
    settings, model = stage.settings, stage.settings.model
    tables = stage.spec, *settings.environment, *settings.evaluation.sets
    draws = any(each.picture_side for each in settings.environment)
    has_column = any(getattr(each, "images", None) for each in tables)
    return bool(draws or has_column or model.max_pixels or model.train_vision)


def _engine_programs() -> Iterator[DoctorResult]:
    for name, import_path in ENGINES.items():
        try:
            if program := load_kind(import_path)().find_program():
                yield DoctorResult("ok", name, str(program))
        except InputError as error:
            yield DoctorResult("absent", name, str(error).removeprefix("topology.engine: "))


def _slurm() -> DoctorResult:
    for program in (each for each in SLURM_PROGRAMS if not shutil.which(each)):
        fix = 'for `compute.executor = "slurm"`, launch from the cluster\'s login node'
        return DoctorResult("absent", "slurm", f"`{program}` is not on the PATH; {fix}")
    return DoctorResult("ok", "slurm", str(shutil.which("sbatch")))


async def _sandbox(config: Config | None) -> list[DoctorResult]:
    settings, caveats = config.sandbox if config else SandboxConfig(), list[str]()
    sandboxes = SandboxPool(settings, on_caveat=caveats.append)
    try:
        backend = await sandboxes.start()
    except InputError as error:
        is_needed = config and config.needs.sandbox
        results = [DoctorResult("problem" if is_needed else "absent", "sandbox", str(error))]
        lacks_namespaces = isinstance(error, NoIsolationError)
    else:
        isolation = backend.isolation if isinstance(backend, LocalBackend) else None
        how = f", and isolates with {isolation}" if isolation else ""
        results = [DoctorResult("ok", "sandbox", f"`{settings.backend}` starts{how}")]
        results += [DoctorResult("warning", "sandbox", each) for each in caveats]
        lacks_namespaces = isolation not in (None, Namespaces.name)
    finally:
        await sandboxes.close()
    if lacks_namespaces and apparmor.restricts_namespaces():
        results.append(DoctorResult("warning", "apparmor", apparmor.how_to_allow_namespaces()))
    return results


def _container_runtimes() -> DoctorResult:
    if found := [f"{name} ({path})" for name in RUNTIMES if (path := shutil.which(name))]:
        return DoctorResult("ok", "containers", ", ".join(found))
    fix = 'for `sandbox.backend = "container"`, install one'
    return DoctorResult("absent", "containers", f"none of {either(RUNTIMES)} is on the PATH; {fix}")


def _extra(name: str) -> DoctorResult:
    packages, purpose = EXTRAS[name]
    try:
        versions = ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    except metadata.PackageNotFoundError as error:
        fix = f"for {purpose}, install the extra: in a clone, `pip install '.[{name}]'`"
        return DoctorResult("absent", name, f"{error.name} is not installed; {fix}")
    try:
        if name == "ray":
            require_ray()
    except InputError as error:
        return DoctorResult("absent", name, str(error))
    return DoctorResult("ok", name, versions)


def _torch(expects_gpu: bool) -> DoctorResult:
    try:
        probe = subprocess.run(
            [sys.executable, "-P", "-c", TORCH_PROBE],
            capture_output=True,
            text=True,
            timeout=TORCH_DEADLINE_S,
        )
    except subprocess.TimeoutExpired:
        return DoctorResult("problem", "torch", f"did not import within {TORCH_DEADLINE_S} s")
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2] or f"exit code {probe.returncode}"
        return DoctorResult("problem", "torch", f"the training libraries do not import: {cause}")
    count = int(probe.stdout.split()[-1])
    if expects_gpu and not count:
        return DoctorResult(
            "problem", "torch", "sees no GPU; install a build for this machine's CUDA"
        )
    return DoctorResult("ok", "torch", f"imports, and sees {counted(count, 'GPU')}")


def _disk(folder: Path) -> DoctorResult:
    if not os.access(folder, os.W_OK):
        return DoctorResult(
            "warning", "disk", f"{folder} is not writable, so a launch needs --run-dir"
        )
    free = shutil.disk_usage(folder).free
    return DoctorResult(
        "ok" if free > LOW_DISK_BYTES else "warning", "disk", f"{size(free)} free here"
    )


async def _service_errors(config: Config) -> list[str]:
    """Asks each stage's engine, remote environments, MCP servers and graders that call a service.
    What stages share is asked once."""
    asked: list[object] = []
    errors = []
    for view in config.views:
        for service, find_error in _services(view.settings):
            if service not in asked:
                asked.append(service)
                errors.append(await find_error())
    return list(dict.fromkeys(filter(None, errors)))


def _services(settings: Settings) -> Iterator[tuple[object, Callable[[], Awaitable[str | None]]]]:
    if (topology := settings.topology).is_remote:
        yield (topology, settings.model.base), partial(_endpoint_error, settings)
    else:
        yield topology, partial(_server_error, topology)
    for kind in (*(kind for _, kind in settings.kinds()), *settings.evaluation.sets):
        if isinstance(kind, RemoteConfig):
            timeout_s = min(kind.health_timeout_s, ENVIRONMENT_DEADLINE_S)
            impatient = kind.model_copy(update={"health_timeout_s": timeout_s})
            yield kind, partial(_start_error, impatient)
        elif isinstance(kind, GraderConfig) and kind.uses_service:
            yield kind, partial(_start_error, kind)
        elif isinstance(kind, PromptedConfig | EvaluationSet) and kind.mcp:
            yield kind.mcp, partial(_mcp_error, kind.mcp)


async def _mcp_error(settings: list[McpServer]) -> str | None:
    from orchestrator.environments.prompted import mcp_servers

    try:
        servers = mcp_servers(settings)
        try:
            await servers.start([])
        finally:
            await servers.close()
    except InputError as error:
        return str(error)
    return None


async def _endpoint_error(settings: Settings) -> str | None:
    try:
        model = remote_chat_model(settings)
        try:
            await model.check()
        finally:
            await model.close()
    except InputError as error:
        return str(error)
    return None


async def _server_error(topology: TopologyConfig) -> str | None:
    url, api_key_env = topology.url, topology.api_key_env
    if not url or not (route := topology.engine_kind.health_route):
        return None
    try:
        client = HttpClient(url, 1, read_api_key(api_key_env))
    except InputError as error:
        return f"{url} needs a key, and {error}"
    try:
        await client.request("GET", route, timeout_s=SERVICE_DEADLINE_S)
    except HttpError as error:
        if error.status in (400, 401, 403):
            return f"{error}; check the key in {api_key_env or '`api_key_env`'}"
        if error.kind != "malformed":  # a health route need not answer in JSON
            return f"{error}; check the URL, and that the server is up"
    finally:
        await client.close()
    return None


async def _start_error(config: RemoteConfig | GraderConfig) -> str | None:
    try:
        built = config.build(SandboxPool(SandboxConfig()))
        try:
            await built.start()
        finally:
            await built.close()
    except InputError as error:
        return str(error)
    return None
