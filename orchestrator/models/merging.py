"""Merges an adapter into its model's weights."""

from collections.abc import Iterator
from typing import Any

import torch
from peft import PeftModel
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import Tensor, nn

from orchestrator.models.quantization import dequantize
from orchestrator.models.text_model import Model, output_head, record_untied_head


@torch.no_grad()
def merge_adapter(model: Model) -> Model:
    """Merges the adapter, if there is one, into the weights. The model given cannot be reused."""
    if not isinstance(model, PeftModel):
        return model
    base: Any = model.get_base_model()
    dequantize(base)  # quantizing the sum would round the update away
    tables = base.get_input_embeddings(), output_head(base)
    embeddings, head = map(_original, tables)
    unties = (embeddings, head) != tables and head.weight is embeddings.weight
    if unties:  # so that one's update does not change the other
        head.weight = nn.Parameter(head.weight.clone())

    for name, wrapper in list(base.named_modules()):
        if isinstance(wrapper, AuxiliaryTrainingWrapper):
            for weight, trained in _replaced_weights(wrapper):
                # Every tensor gets the same noise, so that tied ones stay equal.
                weight.data = _rounded(trained, weight.dtype, _generator(model))
            base.set_submodule(name, wrapper.original_module)
    is_bfloat16 = model.dtype == torch.bfloat16
    merged: Model = _merge_in_bfloat16(model) if is_bfloat16 else model.merge_and_unload()

    if unties and torch.equal(head.weight, embeddings.weight):
        head.weight = embeddings.weight
        base.config.tie_word_embeddings = True  # peft has seen them apart
    elif unties:
        record_untied_head(merged)
    return merged


def _original(layer: Any) -> Any:
    if isinstance(layer, AuxiliaryTrainingWrapper):
        return layer.original_module
    return getattr(layer, "base_layer", layer)


def _replaced_weights(wrapper: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """The weights that the wrapper trains whole or in some rows, each with its trained values."""
    original = wrapper.original_module
    if isinstance(wrapper, ModulesToSaveWrapper):
        (trained,) = wrapper.modules_to_save.values()
        for name, values in trained.named_parameters():
            yield original.get_parameter(name), values
    else:
        layer = wrapper.token_adapter
        (rows,) = layer.trainable_tokens_delta.values()
        yield original.weight, original.weight.float().index_copy(0, layer.indices, rows.float())


def _merge_in_bfloat16(model: PeftModel) -> Any:
    generator = _generator(model)
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            base = layer.get_base_layer().float()
            layer.merge()
            for weight in base.parameters():
                weight.data = _rounded(weight, torch.bfloat16, generator)
    return model.unload()


def _generator(model: Model) -> torch.Generator:
    return torch.Generator(model.device).manual_seed(0)


def _rounded(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Rounding to the nearest bfloat16 would erase an update smaller than the spacing of its
    values. So each is rounded up or down at random, with probabilities that preserve its mean."""
    if dtype != torch.bfloat16:
        return values.to(dtype, copy=True)
    bits = values.float().view(torch.int32)  # a bfloat16 is the upper half of a float32
    noise = torch.empty_like(bits).random_(2**16, generator=generator)
    return ((bits + noise) & -(2**16)).view(torch.float32).bfloat16()


@torch.no_grad()
def share_kept_by_rounding(model: Model) -> float:
    """Returns the fraction of an adapter's update, measured along its own direction, that survives
    if the merged weights are rounded to the nearest value of the model's dtype."""
    kept = whole = 0.0
    for weight, update in _updates(model):
        left = (weight + update).to(weight.dtype).float() - weight
        kept += float((left * update).sum())
        whole += float(update.square().sum())
    return kept / whole if whole else 1.0


def _updates(model: Model) -> Iterator[tuple[Tensor, Tensor]]:
    for layer in model.modules():
        if isinstance(layer, lora.Linear | lora.Embedding | lora.ParamWrapper):
            weight = layer.get_param() if isinstance(layer, lora.ParamWrapper) else layer.weight
            yield weight, layer.get_delta_weight(layer.active_adapters[0]).float()
        elif isinstance(layer, AuxiliaryTrainingWrapper):
            yield from ((old, new.float() - old) for old, new in _replaced_weights(layer))
