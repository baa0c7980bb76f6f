"""A model's vision tower, with the layers that connect it to the decoder, and its processor."""

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.models.device import upload
from orchestrator.models.families import VISION_FAMILIES
from orchestrator.models.source import ModelSource
from orchestrator.models.support import why_no_images
from orchestrator.models.text_model import Model, is_multimodal, tower_modules, unwrap_peft
from orchestrator.models.vision.processor import Processor, load_processor
from orchestrator.models.vision.processor_settings import read_settings
from orchestrator.records import Image

ATTRIBUTE = "image_processing"

_fingerprints = WeakKeyDictionary[nn.Module, tuple[object, str, list[nn.Parameter]]]()
"""Each model's state and fingerprint, and its weights, so that no others can take their ids."""


@dataclass(frozen=True)
class _Processing:
    """Nothing is read before the first image."""

    source: ModelSource

    def __deepcopy__(self, _: object) -> Self:
        return self

    @cached_property
    def processor(self) -> Processor | None:
        return load_processor(self.source)

    @cached_property
    def settings(self) -> str:
        return repr((read_settings(self.source.find_file), self.source.max_pixels))


def attach_processor(model: Model, source: ModelSource) -> None:
    """Weights that a run has saved take the processor of the model that it began with, as its
    renderer does. Their folder may lack a tokenizer, and may be gone by the first image."""
    budget = source.max_pixels
    while source.adapted:
        source = source.adapted
    if is_multimodal(model):
        source = replace(source, max_pixels=budget or source.max_pixels)
        vars(unwrap_peft(model))[ATTRIBUTE] = _Processing(source)


def processor_of(model: Model) -> Processor | None:
    """None for a model that cannot read images."""
    base = unwrap_peft(model)
    processing: _Processing | None = vars(base).get(ATTRIBUTE)
    return processing.processor if processing and _is_known(base) else None


def require_processor(model: Model) -> Processor:
    if processor := processor_of(model):
        return processor
    raise InputError(f"an input contains an image, but {_why_no_images(unwrap_peft(model))}")


def _is_known(base: Any) -> bool:
    return base.config.model_type in VISION_FAMILIES


def _why_no_images(base: Any) -> str:
    lacks_processor = "cannot read images, since its checkpoint has no image processor"
    reason = why_no_images(base.config.to_dict()) or lacks_processor
    return f"this `{base.config.model_type}` model {reason}"


def encode_image(model: Model, image: Image) -> Tensor:
    """Returns (depths, tokens, hidden). The first depth takes the place of the embeddings. Qwen3-VL
    has more, each of which is added to the output of one of its first layers (DeepStack).

    An image is encoded alone, so that the rounding does not depend on what it came with.
    """
    inputs = {
        name: upload(each, model.device, model.dtype if each.is_floating_point() else None)
        for name, each in require_processor(model).tensors(image).items()
        if name in ("pixel_values", "pixel_attention_mask", "image_grid_thw")
    }
    with ExitStack() as hooks:
        for module in tower_modules(model).values():
            if isinstance(module, GradientCheckpointingLayer):  # on a CPU, each can take seconds
                hooks.enter_context(module.register_forward_hook(lambda *_: beat()))
        output = unwrap_peft(model).base_model.get_image_features(**inputs, return_dict=True)
    depths = (output.pooler_output, *(output.get("deepstack_features") or ()))
    whole = (each if isinstance(each, Tensor) else torch.cat(list(each)) for each in depths)
    return torch.stack([each.flatten(0, -2) for each in whole])


def tower_weights(model: Model) -> list[nn.Parameter]:
    return [each for module in tower_modules(model).values() for each in module.parameters(False)]


def trains_tower(model: Model) -> bool:
    return any(each.requires_grad for each in tower_weights(model))


def unfreeze_tower(model: Model) -> None:
    """With an adapter, that is its part in the tower."""
    base = unwrap_peft(model)
    if not _is_known(base):
        raise InputError(f"model.train_vision: {_why_no_images(base)}")
    modules = tower_modules(model)
    if isinstance(model, PeftModel):
        modules = {name: each for name, each in modules.items() if ".lora_" in name}
        if not modules:
            raise InputError(
                "model.train_vision: the adapter that this stage continues has no layers in the "
                "vision tower; first merge it into its base with a stage of kind `export`"
            )
    for module in modules.values():
        for weight in module.parameters(recurse=False):
            weight.requires_grad_(True)


def fingerprint(model: Model) -> str:
    """It is the same for two models that make the same features of an image. The weights are read
    again only after torch has counted a change to one of them."""
    base, weights = unwrap_peft(model), tower_weights(model)
    adapters = (each for each in tower_modules(model).values() if isinstance(each, LoraLayer))
    settings = repr([(each.scaling, each.disable_adapters) for each in adapters])
    state = (settings, model.dtype, model.device, [(id(each), each._version) for each in weights])
    if base not in _fingerprints or _fingerprints[base][0] != state:
        config = base.config
        described = (config.model_type, config.vision_config, vars(base)[ATTRIBUTE].settings)
        digest = hashlib.sha256(repr((described, state[:3])).encode())
        digest.update(torch.cat([*map(_checksums, weights)]).cpu().numpy().tobytes())
        _fingerprints[base] = state, digest.hexdigest(), weights
    return _fingerprints[base][1]


def _checksums(weight: Tensor) -> Tensor:
    """The sums of the bits of each row and of each column, so that little has to leave a GPU."""
    dtype = torch.int32 if weight.element_size() == 4 else torch.int16
    bits = weight.detach().reshape(len(weight), -1).view(dtype)
    return torch.cat([bits.sum(0, dtype=dtype), bits.sum(1, dtype=dtype)]).int()
