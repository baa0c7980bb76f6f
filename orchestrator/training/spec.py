"""Describes a model and how it is trained, so that any process can build it."""

from dataclasses import dataclass, field

import torch

from orchestrator.config.model import ModelConfig
from orchestrator.config.training import TrainingConfig
from orchestrator.models.adapters import Adapter
from orchestrator.models.device import choose_dtype
from orchestrator.models.loading import add_lora, load_model, load_value_model
from orchestrator.models.merging import merge_adapter
from orchestrator.models.source import ModelSource
from orchestrator.models.text_model import Model, freeze_towers
from orchestrator.models.vision.tower import unfreeze_tower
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
    resumed_adapter: Adapter | None = field(default=None, compare=False, repr=False)
    """The layout of the adapter that the job resumes from, which an older default may have set."""
    full_sharding: bool = True
    """Whether several ranks gather each layer only while they compute it. Otherwise each holds the
    whole model: during an update, or with LoRA all the time."""
    has_value_head: bool = False
    """Whether it computes values in place of logprobs. It is saved as a classifier."""

    def load(self, device: torch.device, on_host: bool = False) -> Model:
        """Loads the model in the dtype that suits `device`, into CPU memory if `on_host` is set.
        If the weights are an adapter, LoRA continues that, and full training merges it."""
        source, lora = self.weights, self.model.lora
        target = torch.device("cpu") if on_host else device
        dtype, quantization = choose_dtype(self.model, device), self.model.quantization
        if self.has_value_head:
            seed = derive_seed(*self.seed_names, "value head")
            model = load_value_model(source, target, dtype, quantization, seed)
        else:
            model = load_model(source, target, dtype, quantization)
        if lora and not source.is_adapter:
            seed, tokens = derive_seed(*self.seed_names, "lora"), source.added_token_ids()
            like, adapts_tower = self.resumed_adapter, self.model.train_vision
            model = add_lora(model, lora, source.revision, seed, tokens, like, adapts_tower)
        elif source.is_adapter and not lora and not quantization:
            model = merge_adapter(model).requires_grad_(True)
            freeze_towers(model)
        if self.frozen:
            model.requires_grad_(False)
        elif self.model.train_vision:
            unfreeze_tower(model)
        return model
