"""The steps between matrix products, in forms that keep little for the backward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from orchestrator.models.tuned.remaking import remade


def normalized(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return remade(partial(_normalized, epsilon=epsilon), hidden, weight)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return functional.silu(gate).mul_(up)
    return remade(_Gated.apply, gate, up)


def _normalized(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if not hidden.is_cpu or hidden.dtype != torch.float32:  # a GPU has a kernel for it
        return functional.rms_norm(hidden, weight.shape, weight, epsilon)
    if not torch.is_grad_enabled():
        return (hidden * _scales(hidden, epsilon)).mul_(weight)
    result: Tensor = _Normalized.apply(hidden, weight, epsilon)  # type: ignore[no-untyped-call]
    return result


def _scales(hidden: Tensor, epsilon: float) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
    return lengths.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()


class _Normalized(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(hidden, weight, scales := _scales(hidden, epsilon))
        return (hidden * scales).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (hidden, weight, scales), (gradient,) = ctx.saved_tensors, incoming
        unit = hidden * scales
        aligned = gradient * unit
        along = (aligned @ weight).unsqueeze_(-1)
        for_hidden = (gradient * weight).addcmul_(unit, along, value=-1 / len(weight)).mul_(scales)
        for_weight = aligned.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        return for_hidden, for_weight, None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor, Tensor]:
        (gate, up), (gradient,) = ctx.saved_tensors, incoming
        return torch.ops.aten.silu_backward(gradient * up, gate), functional.silu(gate).mul_(
            gradient
        )
