"""Linear layers that read the same input, each perhaps with a LoRA adapter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.models.tuned.products import linear, packed

Projections = Callable[[Tensor], Sequence[Tensor]]


@dataclass(frozen=True)
class Projection:
    weight: Tensor
    bias: Tensor | None
    adapter: tuple[Tensor, Tensor] | None = None
    scale: float = 1.0

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = linear(inputs, self.weight, self.bias)
        if not self.adapter:
            return outputs
        down, up = self.adapter
        narrow = functional.linear(inputs.to(down.dtype), down)
        return torch.addmm(outputs.to(up.dtype), narrow, up.T, alpha=self.scale).to(outputs.dtype)

    def merged(self) -> Tensor:
        if not self.adapter:
            return self.weight
        down, up = self.adapter
        return torch.addmm(self.weight, up, down, alpha=self.scale)


def projection_of(module: Any) -> Projection | None:
    """None for anything but a linear layer with at most one ordinary adapter."""
    if type(module) is nn.Linear:
        return Projection(module.weight, module.bias)
    if type(module) is not LoraLinear or len(module.active_adapters) != 1:
        return None
    (name,), base = module.active_adapters, module.base_layer
    if module.lora_variant or module.merged or module.disable_adapters or module.lora_bias[name]:
        return None
    adapter: Any = module.lora_A[name].weight, module.lora_B[name].weight
    own = projection_of(base)
    return own and replace(own, adapter=adapter, scale=module.scaling[name])


@dataclass(frozen=True)
class Live:
    """Reads the model's own parameters, and so can be trained."""

    parts: Sequence[Projection]

    def __call__(self, inputs: Tensor) -> Sequence[Tensor]:
        return [part(inputs) for part in self.parts]


@torch.no_grad()
def fused(parts: Sequence[Projection]) -> Projections:
    """One product, from a copy of the weights as they are now. For float32 only, since an
    adapter's update is smaller than bfloat16's rounding."""
    weights, biases = [part.merged() for part in parts], [part.bias for part in parts]
    bias = (
        torch.cat([each for each in biases if each is not None]) if biases[0] is not None else None
    )
    multiply = packed(torch.cat(weights) if len(parts) > 1 else weights[0].detach(), bias)
    sizes = [len(weight) for weight in weights]
    return lambda inputs: multiply(inputs).split_with_sizes(sizes, -1)
