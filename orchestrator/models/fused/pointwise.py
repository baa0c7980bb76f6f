"""RMSNorm and SwiGLU, whose outputs the backward pass recomputes instead of storing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def recomputable(compute: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """Returns `compute(*sources)`. Under `recompute_in_backward`, an operation that would save the
    result for its backward pass saves the sources instead."""
    result = compute(*sources)
    if result.requires_grad:
        vars(result)["recompute"] = partial(compute, *(source.detach() for source in sources))
    return result


def recompute_in_backward() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Tensor | Callable[[], Tensor]:
    return vars(tensor).get("recompute") or tensor.detach()


@torch.no_grad()
def _unpack(saved: Tensor | Callable[[], Tensor]) -> Tensor:
    return saved if isinstance(saved, Tensor) else saved()


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return recomputable(partial(_rms_norm, epsilon=epsilon), hidden, weight)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return functional.silu(gate).mul_(up)
    return recomputable(_SwiGlu.apply, gate, up)


def _rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if not hidden.is_cpu or hidden.dtype != torch.float32:  # torch has a fused kernel for GPUs
        return functional.rms_norm(hidden, weight.shape, weight, epsilon)
    if not torch.is_grad_enabled():
        return (hidden * _inverse_rms(hidden, epsilon)).mul_(weight)
    result: Tensor = _RmsNorm.apply(hidden, weight, epsilon)  # type: ignore[no-untyped-call]
    return result


def _inverse_rms(hidden: Tensor, epsilon: float) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
    return lengths.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(hidden, weight, scales := _inverse_rms(hidden, epsilon))
        return (hidden * scales).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (hidden, weight, scales), (gradient,) = ctx.saved_tensors, incoming
        unit = hidden * scales
        aligned = gradient * unit
        along = (aligned @ weight).unsqueeze_(-1)
        grad_hidden = (gradient * weight).addcmul_(unit, along, value=-1 / len(weight)).mul_(scales)
        grad_weight = aligned.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        return grad_hidden, grad_weight, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor, Tensor]:
        (gate, up), (gradient,) = ctx.saved_tensors, incoming
        grad_gate = torch.ops.aten.silu_backward(gradient * up, gate)
        return grad_gate, functional.silu(gate).mul_(gradient)
