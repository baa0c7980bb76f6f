"""One model in memory, which wears one adapter at a time, or none."""

import copy
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import load_peft_weights
from torch import Tensor

from orchestrator.errors import InputError, describe
from orchestrator.models.loading import Model


@dataclass(frozen=True, eq=False)
class Adapter:
    """Held in memory, since its folder may be removed."""

    config: LoraConfig
    tensors: dict[str, Tensor]


def read_adapter(folder: Path) -> Adapter:
    if not all((folder / f"adapter_{n}").is_file() for n in ("config.json", "model.safetensors")):
        raise InputError(f"{folder} lacks adapter_config.json or adapter_model.safetensors")
    try:
        config = PeftConfig.from_pretrained(str(folder))
        tensors = load_peft_weights(str(folder), device="cpu")
    except Exception as error:
        raise InputError(f"can't read the adapter {folder}: {describe(error):.300}") from None
    if not isinstance(config, LoraConfig) or _changes_its_base(config, tensors):
        raise InputError(f"{folder} is no plain LoRA adapter; merge it into its model")
    return Adapter(config, {name: tensor.clone() for name, tensor in tensors.items()})


def _changes_its_base(config: LoraConfig, tensors: dict[str, Tensor]) -> bool:
    """Taking such an adapter off would not undo it."""
    return (
        config.init_lora_weights not in (True, False, "gaussian")
        or bool(config.layer_replication)
        or any(".lora_" not in name for name in tensors)
    )


class Variants:
    def __init__(self, base: Model) -> None:
        self.base = self.model = base
        self.adapter: Adapter | None = None

    def wear(self, adapter: Adapter | None) -> None:
        """One that does not fit raises `InputError`, and leaves the bare model."""
        if not (adapter and self.adapter and adapter.config == self.adapter.config):
            self._take_off()
        if adapter:
            try:
                self._put_on(adapter)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._take_off()
                reason = " ".join(describe(error).split())
                raise InputError(f"the adapter does not fit the model: {reason:.300}") from None

    def _put_on(self, adapter: Adapter) -> None:
        if not self.adapter:
            with warnings.catch_warnings(action="ignore"):  # of the base's name, which may differ
                self.model = get_peft_model(self.base, copy.deepcopy(adapter.config)).eval()
        self.adapter = adapter
        found: Any = set_peft_model_state_dict(self.model, adapter.tensors)
        if odd := [*found.unexpected_keys, *(n for n in found.missing_keys if ".lora_" in n)]:
            raise ValueError(f"only one of them has {odd[0]}")

    def _take_off(self) -> None:
        """peft's own `unload` needs a wrapper, and a failure halfway leaves none."""
        for name, module in list(self.base.named_modules()):
            if isinstance(module, BaseTunerLayer):
                self.base.set_submodule(name, module.get_base_layer())
        vars(self.base).pop("peft_config", None)
        self.model, self.adapter = self.base, None
