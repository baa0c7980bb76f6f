"""Describes a model and how it is trained, so that any process can build it."""

from dataclasses import dataclass
from pathlib import Path

import torch

from orchestrator.config.model import ModelConfig
from orchestrator.config.training import TrainingConfig
from orchestrator.models.device import choose_dtype
from orchestrator.models.loading import Model, add_lora, load_model, restore_weights
from orchestrator.models.lora_targets import adapts_routers
from orchestrator.models.source import ModelSource
from orchestrator.seeding import derive_seed


@dataclass(frozen=True)
class TrainerSpec:
    model: ModelConfig
    training: TrainingConfig
    weights: ModelSource
    seed_names: tuple[int | str, ...] = ()
    """The run's seed and the stage's name, from which the trainer derives its seeds."""
    frozen: bool = False
    """A frozen model has no optimizer, and only computes logprobs."""
    adapts_routers: bool = False
    """Whether the job resumes from an adapter that has weights for routers."""
    full_sharding: bool = True
    """Whether several ranks gather each layer only while they compute it. Otherwise each holds the
    whole model: during an update, or with LoRA all the time."""

    def load(self, device: torch.device, on_host: bool = False) -> Model:
        """Loads the model in the dtype that suits `device`, into CPU memory if `on_host` is set.
        With LoRA it gets a new adapter, or the one that an earlier stage trained."""
        source, lora = self.weights, self.model.lora
        target = torch.device("cpu") if on_host else device
        model = load_model(
            source.base, target, choose_dtype(self.model, device), self.model.quantization
        )
        if lora:
            seed = derive_seed(*self.seed_names, "lora")
            is_continued = source.is_adapter and adapts_routers(Path(source.location))
            model = add_lora(
                model, lora, source.base.revision, seed, self.adapts_routers or is_continued
            )
            if source.is_adapter:
                restore_weights(model, Path(source.location))
        if self.frozen:
            model.requires_grad_(False)
        return model
