"""Reads and writes weights that may be sharded over ranks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

GATHERING_METHOD = "run_with_weights"
"""The method of a sharded module that FSDP wraps with its all-gather."""


def is_sharded(module: nn.Module) -> bool:
    return GATHERING_METHOD in vars(module)


def with_full_weights(module: nn.Module, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Runs `work` with the module's weights gathered, and gathers them again for its backward pass.
    For a whole model, these are the weights outside its layers."""
    result: Tensor = vars(module).get(GATHERING_METHOD, call_with)(work, *inputs)
    return result


def full_tensor(tensor: Tensor) -> Tensor:
    """Gathers a sharded tensor, for which every rank must call this at the same time."""
    if not isinstance(tensor, DTensor):
        return tensor
    on_device: Any = tensor.to(tensor.device_mesh.device_type)  # it may have been offloaded
    gathered: Tensor = on_device.full_tensor()
    return gathered


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, in the same memory and without a gradient."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def copy_into(target: Tensor, value: Tensor) -> Tensor:
    """Copies a full tensor into `target`. A sharded target takes only its own shard."""
    if isinstance(target, DTensor):
        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    return target.detach().copy_(value)


def call_with(work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return work(*inputs)
