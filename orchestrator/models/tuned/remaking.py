"""Tensors that the backward pass makes again, since that is cheap beside keeping them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


def remade(make: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """`make(*sources)`. Under `remaking`, whatever would keep it keeps its sources instead."""
    result = make(*sources)
    if result.requires_grad:
        vars(result)["remake"] = partial(make, *(source.detach() for source in sources))
    return result


def remaking() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Tensor | Callable[[], Tensor]:
    return vars(tensor).get("remake") or tensor.detach()


@torch.no_grad()
def _unpack(kept: Tensor | Callable[[], Tensor]) -> Tensor:
    return kept if isinstance(kept, Tensor) else kept()
