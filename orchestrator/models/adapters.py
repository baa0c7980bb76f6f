"""Reads saved peft adapters, and attaches them to a model that they are checked to fit."""

import copy
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from peft.utils import load_peft_weights
from torch import Tensor

from orchestrator.errors import InputError, describe_error
from orchestrator.models.families import LM_HEAD, TOKEN_TABLE
from orchestrator.models.lora import cast_adapters_on_use
from orchestrator.models.text_model import (
    PEFT_PREFIX,
    VALUE_HEAD,
    Model,
    freeze_towers,
    from_text_only_names,
    is_multimodal,
    tower_parameters,
)

ADAPTER_NAME = "default"
HAS_OWN_EMBEDDINGS = "has_own_embeddings"
"""An attribute of a model whose adapter replaced the base's embeddings, and must save them."""
NAMING_SETTINGS = (
    "target_modules",
    "target_parameters",
    "modules_to_save",
    "trainable_token_indices",
    "rank_pattern",
    "alpha_pattern",
)


@dataclass(eq=False)
class Adapter:
    """An adapter, held in memory because its folder may be removed."""

    config: Any
    tensors: dict[str, Tensor]

    @property
    def base_tensors(self) -> list[str]:
        """Those that overwrite the base model's, as peft saves resized embeddings."""
        lists = (getattr(self.config, key, None) for key in ("modules_to_save", "modules_to_tie"))
        copies = [f".{name}." for names in lists for name in names or ()]
        marks = (".lora_", ".trainable_tokens_", *copies)
        return [
            name
            for name in self.tensors
            if ".original_module." in name or not any(mark in name for mark in marks)
        ]

    def has_layout_of(self, other: "Adapter") -> bool:
        own, theirs = ({n: t.shape for n, t in each.tensors.items()} for each in (self, other))
        return self.config == other.config and own == theirs

    def named_for(self, model: Model) -> "Adapter":
        """The same adapter under the model's names, if it was trained on the text-only class."""
        translate = from_text_only_names(model)
        tensors = {translate(name): value for name, value in self.tensors.items()}
        if tensors.keys() == self.tensors.keys():
            return self
        config = copy.deepcopy(self.config)
        for key in NAMING_SETTINGS:
            if isinstance(names := getattr(config, key, None), dict):
                setattr(config, key, {translate(name): value for name, value in names.items()})
            elif isinstance(names, list | set) and all(isinstance(each, str) for each in names):
                setattr(config, key, type(names)(map(translate, names)))
        if config.peft_type == "LORA":  # a short name such as `q_proj` would now match in a tower
            layers = {name.partition(".lora_")[0] for name in tensors if ".lora_" in name}
            config.target_modules = {
                name.removeprefix(PEFT_PREFIX) for name in layers if ".experts" not in name
            }
        return replace(self, config=config, tensors=tensors)

    def with_value_head(self, weight: Tensor) -> "Adapter":
        """The adapter of a language model, with this head in place of whatever it had for that
        model's. A classifier's adapter keeps its own head."""
        if self.config.task_type == "SEQ_CLS":
            return self
        config = copy.deepcopy(self.config)
        config.task_type, config.ensure_weight_tying = "SEQ_CLS", False
        for key in (*NAMING_SETTINGS, "modules_to_tie", "target_modules_to_tie"):
            if isinstance(names := getattr(config, key, None), dict):
                kept = {name: value for name, value in names.items() if not LM_HEAD.search(name)}
                setattr(config, key, kept)
            elif isinstance(names, list | set):
                setattr(config, key, type(names)(n for n in names if not LM_HEAD.search(str(n))))
        tensors = {name: each for name, each in self.tensors.items() if not LM_HEAD.search(name)}
        return Adapter(config, tensors | {f"{PEFT_PREFIX}{VALUE_HEAD}.weight": weight})


def read_adapter(folder: Path) -> Adapter:
    weights = (folder / f"adapter_model.{kind}" for kind in ("safetensors", "bin"))
    if not ((folder / "adapter_config.json").is_file() and any(map(Path.is_file, weights))):
        raise InputError(f"{folder} lacks adapter_config.json or adapter_model.safetensors")
    try:
        config: Any = PeftConfig.from_pretrained(str(folder))
        tensors = load_peft_weights(str(folder), device="cpu")
    except Exception as error:
        raise InputError(
            f"cannot read the adapter {folder}: {describe_error(error):.300}"
        ) from None
    # Beside resized embeddings, peft saves a second copy of those that were trained whole.
    kept = {name: each.clone() for name, each in tensors.items() if ".modules_to_save." not in name}
    if saved := getattr(config, "modules_to_save", None):
        config.modules_to_save = [name for each in saved for name in _full_names(each, kept)]
    return Adapter(config, kept)


def _full_names(ending: str, tensors: Iterable[str]) -> list[str]:
    """The modules that an entry of `modules_to_save` meant when these tensors were saved. That
    depends on the model's class, and in peft 0.21 `norm` also means `input_layernorm`."""
    paths = (name.removeprefix(PEFT_PREFIX).partition(f"{ending}.") for name in tensors)
    found = (start + ending for start, is_found, rest in paths if is_found and "lora_" not in rest)
    return sorted(set(found)) or [ending]


def read_layout(folders: Iterable[Path]) -> Adapter | None:
    """The first adapter that can be read from these folders, with its tensors' names only."""
    for folder in folders:
        with suppress(InputError):  # a damaged checkpoint is reported when it is restored
            adapter = read_adapter(folder)
            return replace(adapter, tensors=dict.fromkeys(adapter.tensors, torch.empty(0)))
    return None


def add_adapter(model: Model, config: Any, revision: str | None) -> PeftModel:
    """Gives the model a new adapter that can be trained, with peft's settings `config`."""
    targets, config = getattr(config, "target_modules", None), copy.deepcopy(config)
    config.inference_mode = False
    with warnings.catch_warnings(action="ignore"):  # of what peft corrects, such as the base's name
        adapted = get_peft_model(model, config, revision=revision)
    assert isinstance(adapted, PeftModel)
    cast_adapters_on_use(adapted)
    freeze_towers(adapted)
    if isinstance(targets, set) and all("." in each or each == "lm_head" for each in targets):
        # peft shortens full names, which on loading could also match the experts or a tower.
        config.target_modules = set(targets)
    if is_multimodal(model) and getattr(config, "target_parameters", None):
        # Short names would match in the text-only class too, which would then load no weights.
        tuner: Any = adapted.base_model
        config.target_parameters = sorted(tuner.targeted_parameter_names)
    return adapted.eval()


def load_adapter(model: PeftModel, adapter: Adapter) -> None:
    """Copies the adapter's values into the model's own. Raises `ValueError` if either has a tensor
    that the other lacks, which peft alone would ignore."""
    adapter = adapter.named_for(model)
    try:
        found: Any = set_peft_model_state_dict(model, adapter.tensors)
    except KeyError as error:
        raise ValueError(f"the adapter has no weights for {error.args[0]}") from None
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise ValueError(str(error).split("\n")[1].strip()) from None

    # Tied tensors have several names, of which one is needed and the others are harmless.
    missing, named = set(found.missing_keys), dict(model.named_parameters(remove_duplicate=False))
    for name in found.unexpected_keys:
        if f"{name}.{ADAPTER_NAME}" not in named:
            raise ValueError(f"the adapter has {name}, which fits no layer")
    settled = tower_parameters(model) | {named[name] for name in named.keys() - missing}
    for name, parameter in named.items():
        is_adapters = name.startswith(PEFT_PREFIX) and ADAPTER_NAME in name.split(".")
        if is_adapters and parameter not in settled:
            raise ValueError(f"the adapter has no weights for {name}")
    if any(map(TOKEN_TABLE.search, adapter.base_tensors)):
        vars(model)[HAS_OWN_EMBEDDINGS] = True


def has_own_embeddings(model: Model) -> bool:
    return HAS_OWN_EMBEDDINGS in vars(model)
