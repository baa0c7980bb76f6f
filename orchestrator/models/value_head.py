"""Gives a causal model a value head, which computes one number at each position.

Such a model is its family's classifier in `transformers`, with one label. It is therefore saved and
adapted like any other model, and other programs load it as a reward model.
"""

import copy
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    PreTrainedModel,
)
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import BaseModelOutputWithPast

from orchestrator.errors import InputError
from orchestrator.models.source import ModelSource
from orchestrator.models.support import CLASSIFIER, is_classifier
from orchestrator.models.text_model import VALUE_HEAD, text_config

HEAD_WEIGHT = f"{VALUE_HEAD}.weight"
NEW_HEAD_NORM = 0.1
"""Final hidden states are large in some families. With the usual initialization, a new head's
values would be far larger than any reward."""


def classifier_class(config: Any) -> Any:
    """The family's class in `transformers`. For a family that has none, it builds the class that
    `transformers` would have."""
    if type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    if type(config) not in MODEL_MAPPING:
        raise ValueError(f"transformers cannot build `{config.model_type}` without its LM head")
    return _generic_classifier(config.__class__)


class _GenericClassifier(GenericForSequenceClassification):
    def __init__(self, config: Any) -> None:
        super().__init__(config)  # type: ignore[no-untyped-call]
        # A family without attention returns other fields than the classifier reads.
        getattr(self, self.base_model_prefix).register_forward_hook(
            lambda _, __, output: BaseModelOutputWithPast(last_hidden_state=output[0])
        )


@cache
def _generic_classifier(config_class: Any) -> Any:
    body: Any = MODEL_MAPPING[config_class]
    family = next(each for each in body.__mro__[1:] if issubclass(each, PreTrainedModel))
    attributes = {
        "config_class": config_class,
        "base_model_prefix": family.base_model_prefix or "model",
        "__module__": body.__module__,  # transformers reads a class's file to see what it supports
    }
    name = body.__name__.removesuffix("Model") + CLASSIFIER
    return type(name, (_GenericClassifier, family), attributes)


def meta_classifier(config: Any) -> Any:
    """The layers without weights."""
    with torch.device("meta"):
        return _checked(classifier_class(config)(_with_one_label(config)))


def load_classifier(source: ModelSource, config: Any, seed: int, options: dict[str, Any]) -> Any:
    """Loads the source's base model. A multimodal one may have been saved without its towers."""
    decoder = config.get_text_config(decoder=True)
    for each in (config,) if decoder is config else (config, decoder):
        model, report = classifier_class(each).from_pretrained(
            source.base.location,
            config=_with_one_label(each),
            output_loading_info=True,
            use_kernels=False,
            **options,
        )
        head = getattr(_checked(model), VALUE_HEAD)
        missing = set(report["missing_keys"])
        if HEAD_WEIGHT in missing and not is_classifier(config.to_dict()):
            missing.remove(HEAD_WEIGHT)
            _initialize(head, seed)
        if not missing:
            # Set any earlier, it would also stop the gradient of that token's embedding.
            text_config(model).pad_token_id = pad_token_id(source)
            return model
        del model
    raise ValueError(f"it has no weights for {len(missing)} tensors, such as {min(missing)}")


def pad_token_id(source: ModelSource) -> int:
    """The token that a classifier skips at the end of a text. An existing classifier keeps its own.
    Otherwise it is the one that the tokenizer pads with or, as in TRL, the end of text."""
    config = source.config()
    own = getattr(config.get_text_config(decoder=True), "pad_token_id", None)
    choices = [own] if is_classifier(config.to_dict()) else []
    with suppress(InputError):  # a model may have been saved without its tokenizer
        tokenizer = source.tokenizer()
        choices += [tokenizer.pad_token_id, tokenizer.eos_token_id]
    size = source.vocabulary_size()
    return next(each for each in (*choices, own, 0) if each is not None and 0 <= each < size)


def _with_one_label(config: Any) -> Any:
    config = copy.deepcopy(config)
    config.num_labels = 1
    return config


def _checked(model: Any) -> Any:
    head = getattr(model, VALUE_HEAD, None)
    if not isinstance(head, nn.Linear) or head.bias is not None:
        raise ValueError(f"the head of {type(model).__name__} is not the usual linear layer")
    return model


@torch.no_grad()
def _initialize(head: nn.Linear, seed: int) -> None:
    """The values are drawn on the host, so that they are the same on every rank and device."""
    values = torch.randn(head.weight.shape, generator=torch.Generator().manual_seed(seed))
    head.weight.copy_(values * NEW_HEAD_NORM / head.in_features**0.5)
