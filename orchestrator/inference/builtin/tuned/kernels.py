"""The model as the decoder runs it: packed on a CPU, compiled on a GPU."""

import copy
import logging
from collections.abc import Callable
from typing import Any

import torch

from orchestrator.errors import describe
from orchestrator.heartbeat import beat
from orchestrator.inference.builtin.tuned.attention import attend
from orchestrator.models.loading import Model
from orchestrator.models.tuned.projections import Live, Projection, fused
from orchestrator.models.tuned.stack import Layer, Stack

log = logging.getLogger(__name__)

COMPILED_ON = ("cuda",)
MAX_VARIANTS = 64
"""Of one function. Each size that is 1, and each buffer that is full, makes another."""


class Kernels:
    """On a CPU in float32 it holds a copy of the weights, so it must not outlive them."""

    def __init__(self, model: Model) -> None:
        is_packed = model.device.type == "cpu" and model.dtype == torch.float32
        combine = fused if is_packed and model.device.type not in COMPILED_ON else Live
        self.prefilling = self.decoding = Stack(model, combine)
        self.head = combine([Projection(self.prefilling.head.weight, None)])
        self.attend = attend
        if model.device.type in COMPILED_ON:
            self.decoding = copy.copy(self.prefilling)
            self.decoding.before_attention = _compiled(Layer.before_attention)
            self.decoding.after_attention = _compiled(Layer.after_attention)
            self.attend = _compiled(attend)
        beat()


_uncompilable: set[object] = set()


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """All layers share the code, at any size. The functions change nothing, so after a failure,
    such as the lack of a C compiler, the plain one can simply take over."""
    limit: dict[str, Any] = {"recompile_limit": MAX_VARIANTS}  # torch's overloads leave it out
    fast = torch.compile(function, dynamic=True, fullgraph=True, **limit)

    def call(*arguments: Any) -> Any:
        if function not in _uncompilable:
            try:
                return fast(*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                _uncompilable.add(function)
                log.warning("decoding goes on without torch.compile: %.200s", describe(error))
        return function(*arguments)

    return call
