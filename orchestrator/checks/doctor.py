"""`rlrun doctor`: what this machine can run."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from orchestrator.checks.machine import gpus, memory_bytes
from orchestrator.checks.services import service_faults
from orchestrator.config.environments.remote import RemoteConfig
from orchestrator.config.environments.shell import ShellConfig
from orchestrator.config.graders import (
    CodeGraderSection,
    GraderConfig,
    JudgeGraderConfig,
    ScriptGraderConfig,
)
from orchestrator.config.run import Config
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.environments.building import build_environment
from orchestrator.errors import InputError
from orchestrator.grading.judge import JudgeGrader
from orchestrator.processes.cores import cores
from orchestrator.processes.signals import run_async
from orchestrator.sandbox.pool import Sandboxes
from orchestrator.wording import counted, size

EXTRAS = {
    "train": (("torch", "transformers", "peft", "math-verify"), "`launch` and `eval`"),
    "data": (("datasets", "pyarrow"), "Parquet and hub data sets"),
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
    extras = {name: _extra(name) for name in EXTRAS}
    yield from extras.values()
    memory = f", {size(total)} of memory" if (total := memory_bytes()) else ""
    yield Result("ok", "cpu", counted(cores(), "core") + memory)
    found = gpus()
    for gpu in found:
        yield Result("ok", "gpu", f"{gpu.name}, {size(gpu.capacity or 0)}")
    if not found:
        yield Result("absent", "gpu", "no NVIDIA GPU is visible, so runs use the CPU")
    if extras["train"].status == "ok":
        yield _torch(expects_gpu=bool(found))
    yield _disk(Path.cwd())
    yield run_async(_sandbox(config))
    if config:
        faults = [
            Result("problem", "services", each) for each in run_async(_service_faults(config))
        ]
        yield from faults or [Result("ok", "services", "none that the config names is silent")]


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


async def _environment_faults(config: RemoteConfig) -> list[str]:
    impatient: Any = config.model_copy(update={"health_timeout_s": min(config.health_timeout_s, 3)})
    try:
        environment = build_environment(impatient, Sandboxes(SandboxConfig()))
        try:
            await environment.start()
        finally:
            await environment.close()
    except InputError as error:
        return [str(error)]
    return []


async def _service_faults(config: Config) -> list[str]:
    faults = await service_faults(config)
    for remote in (each for each in config.environment if isinstance(each, RemoteConfig)):
        faults += await _environment_faults(remote)
    for settings in _graders(config):
        if isinstance(settings, JudgeGraderConfig):
            judge = JudgeGrader(settings, render_rubric=str)
            try:
                await judge.start()
            except InputError as error:
                faults.append(str(error))
            await judge.close()
    return faults


def _graders(config: Config | None) -> list[GraderConfig]:
    return [each for _, graders in config.grader_lists() for each in graders] if config else []


def _extra(name: str) -> Result:
    packages, purpose = EXTRAS[name]
    try:
        versions = ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    except metadata.PackageNotFoundError as error:
        fix = f"for {purpose}, install the extra: in a clone, `pip install '.[{name}]'`"
        return Result("absent", name, f"{error.name} is not installed; {fix}")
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
