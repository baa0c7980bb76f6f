"""Makes peft's LoRA layers compute in the model's dtype, while their weights stay float32."""

from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn import functional


class CastingLinear(nn.Linear):
    """Casts its weight to the input's dtype. The weight's gradient is still float32."""

    def forward(self, inputs: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(inputs.dtype)
        return functional.linear(inputs, self.weight.to(inputs.dtype), bias)


def cast_adapters_on_use(model: nn.Module) -> None:
    """By itself peft casts a layer's input to float32, which is far larger than the adapter, and
    keeps that copy for the backward pass. Variants such as DoRA are left as they are."""
    for layer in model.modules():
        if type(layer) is LoraLinear and not layer.lora_variant:
            layer.cast_input_dtype_enabled = False
            for matrix in (*layer.lora_A.values(), *layer.lora_B.values()):
                matrix.__class__ = CastingLinear
