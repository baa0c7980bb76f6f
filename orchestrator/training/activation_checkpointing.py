"""Activation checkpointing, which `training.gradient_checkpointing` turns on.

The version in `transformers` works only in train mode, which would also turn dropout on.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from orchestrator.errors import InputError
from orchestrator.models.text_model import Model, text_decoder, text_modules, tower_modules
from orchestrator.models.tree_forward import resuming_pass


def enable_activation_checkpointing(model: Model) -> None:
    if not _enable(text_modules(model).values()):
        raise InputError("training.gradient_checkpointing: this architecture does not support it")


def enable_tower_checkpointing(model: Model) -> None:
    """A tower has 4 to 16 patches for each token, which the size of a pass does not count."""
    _enable(tower_modules(model).values())


def _enable(modules: Iterable[torch.nn.Module]) -> bool:
    layers = [each for each in modules if isinstance(each, GradientCheckpointingLayer)]
    for layer in layers:
        vars(layer)["forward"] = partial(_checkpointed, layer.forward)
    return bool(layers)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(
        partial(forward, **kwargs),
        *args,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), resuming_pass()),
    )


def has_activation_checkpointing(model: Model) -> bool:
    """For a model on the fused path."""
    layer = text_decoder(model).layers[0]
    return getattr(layer.forward, "func", None) is _checkpointed
