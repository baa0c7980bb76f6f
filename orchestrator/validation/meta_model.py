"""Tries a run's settings on its model's architecture, on the meta device, without any weights."""

import copy

import torch
from peft.tuners.lora import ParamWrapper

from orchestrator.config.settings import Settings
from orchestrator.errors import InputError
from orchestrator.inference.server import ServerKind
from orchestrator.models.adapters import has_own_embeddings
from orchestrator.models.loading import add_lora, load_meta_model
from orchestrator.models.source import ModelSource
from orchestrator.models.text_model import Model
from orchestrator.models.vision.tower import unfreeze_tower
from orchestrator.planning.placement import samples_in_driver
from orchestrator.planning.plan import Job
from orchestrator.training.activation_checkpointing import enable_activation_checkpointing


class MetaModels:
    """Builds each model once, however many jobs use it."""

    def __init__(self) -> None:
        self._built: dict[ModelSource, Model] = {}

    def check(self, base: ModelSource, settings: Settings, job: Job) -> None:
        """Raises `InputError` if a job could not sample from the model, or train it."""
        if base not in self._built:
            self._built[base] = load_meta_model(base)
        if has_own_embeddings(self._built[base]) and not samples_in_driver(settings):
            raise InputError(
                "model.base: this adapter replaces its base's embeddings, so servers cannot load "
                "it; first merge it into its base with a stage of kind `export`"
            )
        if not job.trains:
            return
        model = copy.deepcopy(self._built[base])
        if settings.model.lora:
            if not base.is_adapter:
                tokens = base.added_token_ids()
                with torch.device("meta"):
                    add_lora(model, settings.model.lora, base.revision, seed=0, token_ids=tokens)
            elif settings.model.train_vision and not job.weights:
                # The plan merges an earlier stage's adapter if it has no layers in the tower.
                unfreeze_tower(model)
            _check_adapted_experts(settings, model)
        if settings.training.gradient_checkpointing:
            enable_activation_checkpointing(model)


def _check_adapted_experts(settings: Settings, adapted: torch.nn.Module) -> None:
    """An attached server may be of any kind, and refuses such an adapter itself if it must."""
    kind = settings.topology.engine_kind
    if settings.topology.url or not isinstance(kind, ServerKind) or kind.adapts_fused_experts:
        return
    for name, layer in adapted.named_modules():
        if isinstance(layer, ParamWrapper) and layer.get_param().ndim == 3:
            raise InputError(
                f"model.lora.target_modules: `{settings.topology.engine}` cannot load an adapter "
                f"on fused experts, such as `{name}`; name only other layers, such as `q_proj` and "
                '`v_proj`, or use engine = "builtin"'
            )
