"""`rlrun doctor`: what this machine can run."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Literal

from orchestrator.checks.machine import gpus, memory_bytes
from orchestrator.checks.services import service_faults
from orchestrator.cluster.ray.installation import require_ray
from orchestrator.config.environments.shell import ShellConfig
from orchestrator.config.graders import (
    CodeGraderSection,
    GraderConfig,
    ScriptGraderConfig,
)
from orchestrator.config.run import Config
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.inference.vllm.installation import find_vllm
from orchestrator.processes.cores import cores
from orchestrator.processes.signals import run_async
from orchestrator.sandbox.pool import Sandboxes
from orchestrator.store.queue import SLURM_PROGRAMS
from orchestrator.wording import counted, size

EXTRAS = {
    "train": (("torch", "transformers", "peft", "math-verify"), "`launch` and `eval`"),
    "data": (("datasets", "pyarrow"), "Parquet and hub data sets"),
    "ray": (("ray",), '`compute.executor = "ray"`'),
    "sweep": (("optuna",), "`sweep.search`"),
    "tensorboard": (("tensorboard",), "`tracking.tensorboard`"),
    "wandb": (("wandb",), "`tracking.wandb`"),
}
# In a process of its own: a torch that doesn't suit its driver can crash or hang on import.
TORCH_PROBE = "import torch, transformers, peft; print(torch.cuda.device_count())"
TORCH_DEADLINE_S = 120
LOW_DISK_BYTES = 10**10


@dataclass(frozen=True)
class Result:
    status: Literal["ok", "absent", "warning", "problem"]
    subject: str
    detail: str


def examine_machine(config: Config | None) -> Iterator[Result]:
    yield Result("ok", "python", f"{platform.python_version()} on {platform.platform()}")
    tools = {name: _extra(name) for name in EXTRAS} | {"vllm": _vllm(), "slurm": _slurm()}
    needed = _needed_tools(config) if config else ()
    for name, tool in tools.items():
        yield replace(tool, status="problem") if tool.status != "ok" and name in needed else tool
    memory = f", {size(total)} of memory" if (total := memory_bytes()) else ""
    yield Result("ok", "cpu", counted(cores(), "core") + memory)
    found = gpus()
    for gpu in found:
        yield Result("ok", "gpu", f"{gpu.name}, {size(gpu.capacity or 0)}")
    if not found:
        yield Result("absent", "gpu", "no NVIDIA GPU is visible, so runs use the CPU")
    if tools["train"].status == "ok":
        yield _torch(expects_gpu=bool(found))
    yield _disk(Path.cwd())
    yield run_async(_sandbox(config))
    if config:
        faults = [Result("problem", "services", each) for each in run_async(service_faults(config))]
        yield from faults or [Result("ok", "services", "none that the config names is silent")]


def _needed_tools(config: Config) -> set[str]:
    executor = config.compute.executor
    topologies = (view.config.topology for view in config.views)
    starts_vllm = any(each.engine == "vllm" and not each.url for each in topologies)
    # SLURM's nodes may have what the login node lacks.
    return {executor, "vllm"} if starts_vllm and executor != "slurm" else {executor}


def _vllm() -> Result:
    try:
        return Result("ok", "vllm", str(find_vllm()))
    except InputError as error:
        return Result("absent", "vllm", str(error).removeprefix("topology.engine: "))


def _slurm() -> Result:
    for program in (each for each in SLURM_PROGRAMS if not shutil.which(each)):
        fix = 'for `compute.executor = "slurm"`, launch from the cluster\'s login node'
        return Result("absent", "slurm", f"`{program}` is not on the PATH; {fix}")
    return Result("ok", "slurm", str(shutil.which("sbatch")))


async def _sandbox(config: Config | None) -> Result:
    settings = config.sandbox if config else SandboxConfig()
    sandboxes = Sandboxes(settings)
    try:
        await sandboxes.start()
    except InputError as error:
        is_needed = any(
            isinstance(each, CodeGraderSection | ScriptGraderConfig | ShellConfig)
            for each in (*_graders(config), *(config.environment if config else ()))
        )
        return Result("problem" if is_needed else "absent", "sandbox", str(error))
    finally:
        await sandboxes.close()
    return Result("ok", "sandbox", f"`{settings.backend}` starts")


def _graders(config: Config | None) -> list[GraderConfig]:
    return [each for _, graders in config.grader_lists() for each in graders] if config else []


def _extra(name: str) -> Result:
    packages, purpose = EXTRAS[name]
    try:
        versions = ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    except metadata.PackageNotFoundError as error:
        fix = f"for {purpose}, install the extra: in a clone, `pip install '.[{name}]'`"
        return Result("absent", name, f"{error.name} is not installed; {fix}")
    try:
        if name == "ray":
            require_ray()
    except InputError as error:
        return Result("absent", name, str(error))
    return Result("ok", name, versions)


def _torch(expects_gpu: bool) -> Result:
    try:
        probe = subprocess.run(
            [sys.executable, "-P", "-c", TORCH_PROBE],
            capture_output=True,
            text=True,
            timeout=TORCH_DEADLINE_S,
        )
    except subprocess.TimeoutExpired:
        return Result("problem", "torch", f"did not import within {TORCH_DEADLINE_S} s")
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2] or f"exit code {probe.returncode}"
        return Result("problem", "torch", f"the training libraries do not import: {cause}")
    count = int(probe.stdout.split()[-1])
    if expects_gpu and not count:
        return Result("problem", "torch", "sees no GPU; install a build for this machine's CUDA")
    return Result("ok", "torch", f"imports, and sees {counted(count, 'GPU')}")


def _disk(folder: Path) -> Result:
    if not os.access(folder, os.W_OK):
        return Result("warning", "disk", f"{folder} is not writable, so a launch needs --run-dir")
    free = shutil.disk_usage(folder).free
    return Result("ok" if free > LOW_DISK_BYTES else "warning", "disk", f"{size(free)} free here")
