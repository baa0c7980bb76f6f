"""Sets up torch in a process: its device, dtype and threads."""

import logging
import os
from collections.abc import Sequence
from itertools import islice
from typing import Any, Literal

import torch
import transformers
from torch import Tensor

from orchestrator.config.compute import ComputeConfig, GpuType
from orchestrator.config.model import ModelConfig
from orchestrator.errors import InputError, describe_error
from orchestrator.runtime.hardware import (
    available_memory,
    keep_freed_memory,
    requested_threads,
    usable_cpu_count,
)

log = logging.getLogger(__name__)

CPU, MPS = torch.device("cpu"), torch.device("mps")
MPS_FREE_SHARE = 0.5
"""Apple's GPU shares the machine's memory, so a cache leaves the rest to other programs."""
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def choose_device(compute: ComputeConfig) -> torch.device:
    """A CUDA GPU or the CPU."""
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
    device = torch.device("cuda")
    use_expandable_segments(device)
    return device


def named_device(name: str | None) -> torch.device:
    """The device that a grader's or a seat's `device` names. By default it is a GPU, if any."""
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= (found := torch.cuda.device_count()):
        raise InputError(f'`device` is "{name}", and the number of GPUs here is {found}')
    return device


def apple_gpu(compute: ComputeConfig) -> torch.device | None:
    """Apple's GPU, if there is one and the config leaves the choice open. It is only for a model
    that one process holds, and that has been compared with the CPU there."""
    is_open = compute.gpu_count is None and not compute.gpu_type
    return MPS if is_open and torch.backends.mps.is_available() else None


def is_mps(device: torch.device) -> bool:
    return device.type == MPS.type


def has_own_memory(device: torch.device) -> bool:
    """Whether it is a GPU whose memory is not the host's."""
    return device_kind(device) == "gpu" and not is_mps(device)


def use_expandable_segments(device: torch.device) -> None:
    """Passes of ever-changing sizes fragment torch's default allocator, which then cannot return
    its memory for a sampler to use. A user's own allocator settings are left alone."""
    if any(map(os.environ.get, ALLOCATOR_VARIABLES)):
        return
    # vLLM would inherit an environment variable, and parts of it fail with this setting.
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        torch.empty(1, device=device)
    except Exception as error:  # some virtual GPUs cannot map memory
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        log.warning("expandable segments are turned off: %s", describe_error(error))


def device_kind(device: torch.device) -> Literal["cpu", "gpu"]:
    """The key of settings that differ between a CPU and any accelerator."""
    return "cpu" if device.type == "cpu" else "gpu"


def free_memory(device: torch.device) -> int:
    """The bytes that this process could still allocate on a GPU, with those that torch caches."""
    if is_mps(device):
        used = torch.mps.current_allocated_memory()
        on_host = available_memory() + torch.mps.driver_allocated_memory() - used
        return int(min(torch.mps.recommended_max_memory() - used, MPS_FREE_SHARE * on_host))
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def total_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1]


def empty_cache() -> None:
    """Returns the GPU memory that torch holds and does not use."""
    torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def synchronize(device: torch.device) -> None:
    if is_mps(device):
        torch.mps.synchronize()
    elif device_kind(device) == "gpu":
        torch.cuda.synchronize(device)


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Puts numbers or a host tensor on the device. A copy from pinned memory is only queued, while
    any other makes the host wait for all of the GPU's earlier work."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    # On MPS, a queued copy may read its source after that has been freed.
    return tensor.to(device, non_blocking=not is_mps(device))


def download(tensors: Sequence[Tensor]) -> list[list[float]]:
    """Returns each tensor's values, flattened. The host waits for a GPU once for all of them."""
    remote = [each.detach().flatten().float() for each in tensors if not each.is_cpu]
    values = iter(torch.cat(remote).tolist() if remote else [])
    return [
        each.flatten().tolist() if each.is_cpu else list(islice(values, each.numel()))
        for each in tensors
    ]


def set_up_libraries() -> int:
    """Quiets `transformers`, and sets torch's kernels and threads. Returns the number of threads.
    Every process that runs a model calls this first."""
    # torch prefers cuDNN's attention on recent GPUs. It builds a plan for each new shape, which can
    # take a second, and passes and decoding steps hardly ever repeat a shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not torch.cuda.is_available():
        keep_freed_memory()
    return limit_threads()


def limit_threads() -> int:
    """By default torch starts a thread for each of the host's cores, even in a container that may
    use only two."""
    if not requested_threads() and torch.get_num_threads() > usable_cpu_count():
        torch.set_num_threads(usable_cpu_count())
    return torch.get_num_threads()


def choose_dtype(model: ModelConfig, device: torch.device) -> torch.dtype:
    if model.dtype == "auto":
        on_modern_gpu = has_own_memory(device) and torch.cuda.is_bf16_supported(False)
        return torch.bfloat16 if on_modern_gpu else torch.float32
    return torch.bfloat16 if model.dtype == "bfloat16" else torch.float32
