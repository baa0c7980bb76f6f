"""Turns a sequence with images into what a model's text decoder needs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orchestrator.errors import InputError
from orchestrator.models.device import upload
from orchestrator.models.sharded_weights import is_sharded
from orchestrator.models.text_model import (
    Model,
    is_multimodal,
    text_config,
    text_decoder,
    unwrap_peft,
)
from orchestrator.models.vision.features import Encode, encoder_for
from orchestrator.models.vision.keys import Keys, Placeholder, image_runs, placeholders
from orchestrator.models.vision.tower import require_processor, tower_weights
from orchestrator.records import Image, ModelInput


def token_keys(model: Model, sequence: ModelInput) -> Keys:
    """It encodes nothing. The keys of a text are its ids."""
    if not sequence.images:
        return sequence.token_ids
    processor, keys = require_processor(model), list(sequence.token_ids)
    placeholder, offset = processor.placeholder_id, 0
    for span in sequence.images:
        within = enumerate(keys[span.start : span.stop], span.start)
        places = [place for place, key in within if key == placeholder]
        if len(places) != (count := processor.expansion_ids(span.image).count(placeholder)):
            raise InputError(
                f"an image has {len(places):,} placeholders in its sequence, but this model's "
                f"processor gives it {count:,}"
            )
        grid = processor.grid(span.image)
        own = placeholders(span.image, count, places[0] + offset, grid[1] if grid else None)
        offset += max(grid) - count if grid else 0
        for place, key in zip(places, own, strict=True):
            keys[place] = key
    return tuple(keys)


def attends_within_images(model: Model) -> bool:
    """Whether a placeholder also sees the later ones of its image, so that a pass needs all."""
    return bool(unwrap_peft(model).config.model_type == "gemma3")


@dataclass(frozen=True)
class PlacedImages:
    """The images of one pass."""

    places: Tensor
    """The index of each placeholder among the pass's tokens, counted over all its rows."""
    features: Tensor
    """Its shape is (depths, placeholders, hidden)."""

    def into(self, embeddings: Tensor) -> Tensor:
        own = self.features[0].to(embeddings.dtype)
        return embeddings.flatten(0, -2).index_copy(0, self.places, own).view_as(embeddings)

    @contextmanager
    def applied(self, model: Model) -> Iterator[None]:
        """Gives the model's own forward pass the features. Its arguments could neither take a part
        of an image, nor take Qwen3-VL's deeper features in every version of `transformers`."""
        embeddings = unwrap_peft(model).get_input_embeddings()
        with ExitStack() as hooks:
            hooks.enter_context(embeddings.register_forward_hook(lambda *got: self.into(got[-1])))
            for layer, added in zip(text_decoder(model).layers, self.features[1:], strict=False):
                hooks.enter_context(layer.register_forward_hook(partial(self._add, added)))
            yield

    def _add(self, added: Tensor, _: Any, __: Any, hidden: Tensor) -> Tensor:
        flat = hidden.flatten(0, -2)
        return flat.index_add(0, self.places, added.to(flat.dtype)).view_as(hidden)


def place_images(
    model: Model, keys: Sequence[int], encode: Encode | None = None
) -> PlacedImages | None:
    """`keys` are all the tokens of a pass, row after row, and may begin or end within an image.
    This may run the tower, so it must come before the model's attention is replaced."""
    runs, zero = image_runs(keys), _zero_from_sharded_tower(model)
    if not runs:
        if zero is None:
            return None
        nothing = zero.expand(1, 0, text_config(model).hidden_size)
        return PlacedImages(upload([], model.device, torch.long), nothing)
    encode = encode or encoder_for(model)
    features: dict[Image, Tensor] = {}
    parts = []
    for run in runs:
        first = keys[run.start]
        assert isinstance(first, Placeholder)
        if (image := first.image) not in features:
            features[image] = encode(image)
            if (count := features[image].shape[1]) != first.count:
                raise InputError(
                    f"the model's vision tower makes {count:,} tokens of an image, but its "
                    f"processor expects {first.count:,}; their settings do not fit together"
                )
        parts.append(features[image].narrow(1, first.index, len(run)))
    places = upload([index for run in runs for index in run], model.device)
    joined = torch.cat(parts, 1)
    return PlacedImages(places, joined if zero is None else joined + zero)


def _zero_from_sharded_tower(model: Model) -> Tensor | None:
    """A rank without images must take part in the same backward pass as the others. FSDP reduces
    a layer later if its input needs no gradient, and in some versions skips unused weights."""
    if not (is_sharded(model) and is_multimodal(model) and torch.is_grad_enabled()):
        return None
    zeros = [0 * each.flatten()[0] for each in tower_weights(model) if each.requires_grad]
    return torch.stack(zeros).sum() if zeros else None
