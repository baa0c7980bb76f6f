"""Inspects a loaded model to see which fast paths it supports."""

import inspect
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn

from orchestrator.models.families import PROJECTIONS, ComputePath, compute_path
from orchestrator.models.fused.linear import projection_of
from orchestrator.models.text_model import (
    Model,
    has_value_head,
    is_multimodal,
    output_head,
    text_config,
    text_modules,
    unwrap_peft,
)


def uses_fused_path(model: Model) -> bool:
    if _path(model) != "tuned":
        return False
    # Other libraries' quantized layers store their weights in formats that it cannot read.
    modules = text_modules(model)
    linears = (m for name, m in modules.items() if name.rpartition(".")[2] in PROJECTIONS)
    head = output_head(model)
    is_known_head = has_value_head(model) or type(head) is nn.Linear
    if not is_known_head or not all(map(projection_of, linears)):
        return False
    if not isinstance(model, PeftModel):
        return True
    # An adapter that was trained elsewhere may be of any type, and on any layer.
    adapted = (
        each
        for each in modules.values()
        if isinstance(each, BaseTunerLayer | AuxiliaryTrainingWrapper) and each is not head
    )
    return model.active_peft_config.peft_type == "LORA" and all(map(projection_of, adapted))


def can_select_logits(model: Model) -> bool:
    return "logits_to_keep" in inspect.signature(unwrap_peft(model).forward).parameters


def cache_keyword(model: Model) -> str:
    """The name under which the model takes and returns its cache. It depends on the version of
    `transformers`, and a model ignores a cache that is passed under another name."""
    parameters = inspect.signature(unwrap_peft(model).forward).parameters
    older = (name for name in ("past_key_values", "cache_params") if name in parameters)
    return next(older, "cache")


def _path(model: Model) -> ComputePath:
    def values(config: Any) -> dict[str, Any]:
        return {**vars(config), "model_type": config.model_type}

    decoder = {"text_config": values(text_config(model))} if is_multimodal(model) else {}
    return compute_path(values(model.config) | decoder)
