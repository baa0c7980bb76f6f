"""Turns `model.lora` into peft's settings: which of a model's layers get an adapter."""

import re
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from orchestrator.config.model import LoraConfig
from orchestrator.errors import InputError, did_you_mean
from orchestrator.models.families import LM_HEAD, STACKED_EXPERTS
from orchestrator.models.quantization import is_quantized
from orchestrator.models.text_model import (
    VALUE_HEAD,
    has_tied_head,
    has_value_head,
    is_multimodal,
    matching,
    name_of,
    output_head,
    text_modules,
    tower_modules,
)

ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.|$)")
MIXTURE = re.compile(r"\.(experts|router)$")
TARGETS, SAVED = "model.lora.target_modules", "model.lora.modules_to_save"


def peft_settings(
    model: PreTrainedModel, config: LoraConfig, token_ids: Sequence[int], adapts_tower: bool = False
) -> dict[str, Any]:
    """`token_ids` are the tokens whose rows of the embeddings and the head are trained."""
    if has_value_head(model):
        config = _without_lm_head(config)
    saved = _saved_modules(model, config.modules_to_save or [])
    if config.target_modules:
        targets = _named_targets(model, config.target_modules)
    else:
        targets = {"target_modules": default_targets(model)}
    if adapts_tower and is_multimodal(model):
        tower = tower_modules(model).items()
        targets["target_modules"] += [name for name, each in tower if type(each) is nn.Linear]
    return targets | {
        "r": config.rank,
        "lora_alpha": config.alpha,
        "modules_to_save": saved or None,
        "trainable_token_indices": _token_rows(model, config, token_ids) or None,
        "task_type": "SEQ_CLS" if has_value_head(model) else "CAUSAL_LM",  # which trains the head
    }


def _without_lm_head(config: LoraConfig) -> LoraConfig:
    """A run's settings may name the policy's head, whose place the value head has taken."""
    kept = {
        key: [name for name in getattr(config, key) or () if not LM_HEAD.search(name)]
        for key in ("target_modules", "modules_to_save")
    }
    return config.model_copy(update=kept)


def default_targets(model: PreTrainedModel) -> list[str] | str:
    """The text decoder's linear layers, except routers and the output projections of Mamba layers,
    whose kernels read the weight and would skip an adapter.

    peft's `all-linear` is right only for a dense text model. It adapts towers too. In some mixtures
    it adapts the routers, so that a small update sends tokens to other experts, and the experts'
    stacked weights, in a format that vLLM does not load by default.
    """
    modules, head = text_modules(model), output_head(model)
    mixers = [each for each in modules.values() if hasattr(each, "A_log") and hasattr(each, "D")]
    if not (is_multimodal(model) or mixers or any(map(MIXTURE.search, modules))):
        return "all-linear"
    skipped = [head, *(getattr(each, "out_proj", None) for each in mixers)]
    return [
        name
        for name, module in modules.items()
        if isinstance(module, nn.Linear | Conv1D)
        and module not in skipped
        and not ROUTER.search(name)
    ]


def _named_targets(model: PreTrainedModel, targets: list[str]) -> dict[str, Any]:
    """A name that no layer has may be that of a projection of the experts, whose weights are
    stacked in one tensor for all of them."""
    modules = text_modules(model)
    parameters = [
        f"{path}.{name}"
        for path, module in modules.items()
        for name, each in module.named_parameters(recurse=False)
        if each.ndim == 3
    ]
    layers, stacked = list[str](), set[str]()
    for target in targets:
        tensor = f"experts.{STACKED_EXPERTS.get(target.removeprefix('experts.'))}"
        if found := matching(target, modules):
            layers += found if is_multimodal(model) else [target]
        elif matching(tensor, parameters):
            if target in ("gate_proj", "up_proj") and not {"gate_proj", "up_proj"} <= set(targets):
                raise InputError(
                    f"{TARGETS}: the experts hold `gate_proj` and `up_proj` in one tensor; "
                    "name both or neither"
                )
            stacked.add(tensor)
        else:
            raise _no_such_layer(TARGETS, target, model)
    return {"target_modules": layers, "target_parameters": sorted(stacked) or None}


def _saved_modules(model: PreTrainedModel, names: list[str]) -> list[str]:
    modules, saved = text_modules(model), list[str]()
    for name in names:
        if not (found := matching(name, modules)):
            raise _no_such_layer(SAVED, name, model)
        if any(is_quantized(modules[each]) for each in found):
            raise InputError(f"{SAVED}: `{name}` is held in 4 bits, so it cannot be trained whole")
        saved += found  # peft 0.21 would match a short name within a longer one
    return saved


def _token_rows(
    model: PreTrainedModel, config: LoraConfig, token_ids: Sequence[int]
) -> dict[str, list[int]]:
    """Leaves out a layer that is trained whole, and a tied head, which shares the embeddings'."""
    if not token_ids:
        return {}
    names = [name_of(each, model) for each in _tables(model)]
    for target in config.target_modules or ():
        if matching(target, names):
            raise InputError(
                f"{TARGETS}: `{target}` cannot have both an adapter and the rows of "
                f"model.added_tokens; move it to {SAVED}"
            )
    whole = [name for each in config.modules_to_save or () for name in matching(each, names)]
    embeddings, head = names
    if has_tied_head(model) and embeddings not in whole:
        if head in whole:
            raise InputError(
                f"{SAVED}: the head is tied to the embeddings, so with model.added_tokens also "
                f"name `{embeddings.rpartition('.')[2]}`"
            )
        names = [embeddings]
    return {name: list(token_ids) for name in names if name not in (*whole, VALUE_HEAD)}


def _tables(model: Any) -> tuple[nn.Module, nn.Module]:
    return model.get_input_embeddings(), output_head(model)


def _no_such_layer(key: str, target: str, model: PreTrainedModel) -> InputError:
    if matching(target, dict(model.named_modules())):
        return InputError(
            f"{key}: `{target}` is outside the text decoder; model.train_vision gives an adapter "
            "to every linear layer of the vision tower"
        )
    hint = did_you_mean(target, {name.rpartition(".")[2] for name in text_modules(model)})
    return InputError(f"{key}: no layer is named `{target}`{hint}")
