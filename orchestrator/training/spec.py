"""Describes a model and how it is trained, so that any process can build it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from orchestrator.config.run import Config
from orchestrator.config.training import TrainingConfig
from orchestrator.models.device import choose_dtype
from orchestrator.models.loading import Model, add_lora, load_model, restore_weights
from orchestrator.models.source import ModelSource


@dataclass(frozen=True)
class TrainerSpec:
    """All that it takes to make the same learner in any process."""

    kind: Literal["rl", "sft"]
    config: Config
    training: TrainingConfig
    weights: ModelSource
    lora_seed: int
    is_reference_apart: bool = False
    profile: Path | None = None
    """Where the first rank's profile of `training.profile_step` goes, if it is to take one."""

    def load(self, device: torch.device, on_host: bool = False) -> Model:
        """In the type that suits the device. With LoRA, it has a new adapter, or the one that
        the stage before has left."""
        source, settings = self.weights, self.config.model
        place = torch.device("cpu") if on_host else device
        model = load_model(source.base, place, choose_dtype(settings, device))
        if not settings.lora:
            return model
        model = add_lora(model, settings.lora, source.base.revision, self.lora_seed)
        if source.is_adapter:
            restore_weights(model, Path(source.location))
        return model
