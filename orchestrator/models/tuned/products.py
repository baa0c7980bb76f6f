"""Matrix products. On a CPU, oneDNN's are up to twice as fast as those that torch picks."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

SMALLEST_WORTHWHILE = 2**16
"""Elements of a weight. Below it, making the kernel takes longer than it saves."""
USUAL_ROWS = 32
KEPT_KERNELS = 64
"""Each new number of tokens makes new kernels, of up to a megabyte each. A pass uses about 20."""

# oneDNN and torch's wrapper of it would each keep 1,024. They read these at their first product.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, str(KEPT_KERNELS))


def suits_onednn(weight: Tensor) -> bool:
    is_large = weight.numel() >= SMALLEST_WORTHWHILE
    return is_large and weight.is_cpu and weight.dtype == torch.float32 and _has_onednn()


@cache
def _has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`, with no gradient."""
    if suits_onednn(weight):
        return _onednn(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same, with its gradient."""
    if not suits_onednn(weight):
        return functional.linear(inputs, weight, bias)
    outputs: Tensor = _Linear.apply(inputs, weight, bias)  # type: ignore[no-untyped-call]
    return outputs


def packed(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Holds a copy in the order in which the kernel reads it, which pays for few rows."""
    if not suits_onednn(weight):
        return lambda inputs: functional.linear(inputs, weight, bias)
    reordered = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)
    return lambda inputs: _onednn(inputs, reordered, bias)


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _onednn(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (gradient,) = ctx.saved_tensors, incoming
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            _onednn(gradient, weight.T) if for_inputs else None,
            _onednn(gradient.T, inputs.T) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )
