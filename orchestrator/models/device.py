"""Sets up torch in a process: its device, dtype, threads and random generators."""

import random
from typing import Any, Literal

import numpy as np
import torch
import transformers
from torch import Tensor

from orchestrator.config.compute import ComputeConfig, GpuType
from orchestrator.config.model import ModelConfig
from orchestrator.errors import InputError
from orchestrator.runtime.hardware import requested_threads, usable_cpu_count
from orchestrator.seeding import derive_seed


def choose_device(compute: ComputeConfig) -> torch.device:
    if compute.gpu_count == 0:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if compute.gpu_count or compute.gpu_type:
            raise InputError(
                "[compute] asks for a GPU, and torch sees none here; "
                "to run on the CPU, add --set compute.gpu_count=0"
            )
        return torch.device("cpu")
    name, total = torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1]
    if compute.gpu_type and not GpuType.read(compute.gpu_type).describes(name, total):
        raise InputError(
            f"compute.gpu_type: asks for {compute.gpu_type}, but this GPU is {name}, "
            f"with {total / 2**30:.0f} GB"
        )
    return torch.device("cuda")


def device_kind(device: torch.device) -> Literal["cpu", "gpu"]:
    """The key of settings that differ between a CPU and any accelerator."""
    return "cpu" if device.type == "cpu" else "gpu"


def free_memory(device: torch.device) -> int:
    """The bytes that this process could still allocate on a GPU, with those that torch caches."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Puts numbers or a host tensor on the device. A copy from pinned memory is only queued, while
    any other makes the host wait for all of the GPU's earlier work."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def set_up_libraries() -> int:
    """Quiets `transformers` and limits torch's threads. Returns the number of threads."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return limit_threads()


def limit_threads() -> int:
    """By default torch starts a thread for each of the host's cores, even in a container that may
    use only two."""
    if not requested_threads() and torch.get_num_threads() > usable_cpu_count():
        torch.set_num_threads(usable_cpu_count())
    return torch.get_num_threads()


def choose_dtype(model: ModelConfig, device: torch.device) -> torch.dtype:
    if model.dtype == "auto":
        on_modern_gpu = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        return torch.bfloat16 if on_modern_gpu else torch.float32
    return torch.bfloat16 if model.dtype == "bfloat16" else torch.float32


def seed_global_generators(*names: int | str) -> None:
    """Seeds Python's, NumPy's and torch's generators, for users' code. They are seeded anew for
    each step, so a checkpoint need not save their state."""
    seed = derive_seed(*names, "global")
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
