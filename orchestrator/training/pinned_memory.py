"""Pins host tensors, so that copies to and from a GPU are fast and do not make the host wait."""

import weakref
from typing import Any

import torch
from torch import Tensor

from orchestrator.errors import RunError
from orchestrator.wording import size


class PinnedMemory:
    """Keeps tensors pinned for as long as it lives. torch's `pin_memory` would round each one up to
    a power of two, and never return the memory to the system."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        weakref.finalize(self, _unpin, self._tensors).atexit = False

    def pin(self, tensor: Tensor) -> None:
        if not tensor.nbytes:
            return
        if code := int(_runtime().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
            pinned = size(sum(each.nbytes for each in self._tensors))
            raise RunError(
                f"CUDA could pin only {pinned} of host memory for the optimizer's state (error "
                f"{code}); free some, or set training.offload_optimizer = false"
            )
        self._tensors.append(tensor)


def _unpin(tensors: list[Tensor]) -> None:
    if tensors:
        torch.cuda.synchronize()  # a copy may still be under way
    for tensor in tensors:
        _runtime().cudaHostUnregister(tensor.data_ptr())


def _runtime() -> Any:
    return torch.cuda.cudart()
