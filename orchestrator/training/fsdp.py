"""Shards a model over the ranks with FSDP2, and saves and loads it."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from orchestrator.models.device import choose_dtype
from orchestrator.models.loading import (
    Model,
    merge_adapter,
    restore_weights,
    save_model,
    save_streamed,
    trained_weights,
)
from orchestrator.models.sharded_weights import copy_into, full_tensor, shard_model
from orchestrator.models.source import ModelSource
from orchestrator.models.tensor_files import FetchTensor, write_tensors
from orchestrator.runtime.hardware import release_memory
from orchestrator.training import distributed
from orchestrator.training.optimizer import MASTER, Optimizer
from orchestrator.training.reference import HeldReference, reference_of
from orchestrator.training.spec import TrainerSpec


class LocalModel:
    def __init__(self, recipe: TrainerSpec, device: torch.device, is_frozen: bool = False) -> None:
        self._config = recipe.config
        self.model = recipe.load(device)
        if is_frozen:
            self.model.requires_grad_(False)

    def reference(self) -> HeldReference:
        return reference_of(self.model, self._config)

    def save(self, folder: Path, merge: bool) -> None:
        save_model(merge_adapter(self.model) if merge else self.model, folder)

    def save_optimizer(self, optimizer: Optimizer, file: Path) -> None:
        optimizer.save(file)

    def restore(self, checkpoint: Path) -> None:
        restore_weights(self.model, checkpoint)


class FsdpModel:
    def __init__(self, recipe: TrainerSpec, device: torch.device, is_frozen: bool = False) -> None:
        self._recipe, self._device = recipe, device
        has_masters = not is_frozen and not recipe.config.model.lora  # an adapter is float32
        with distributed.one_rank_at_a_time():
            self.model = recipe.load(device, on_host=True)
            if is_frozen:
                self.model.requires_grad_(False)
            self._outline = _outline(self.model)
            shard_model(
                self.model,
                device,
                choose_dtype(recipe.config.model, device) if has_masters else None,
            )
            release_memory()

    def reference(self) -> HeldReference:
        config = self._recipe.config
        owner = self if config.model.lora else FsdpModel(self._recipe, self._device, is_frozen=True)
        return HeldReference(owner.model, config)

    def save(self, folder: Path, merge: bool) -> None:
        def save_merged(fetch: FetchTensor) -> None:
            model = self._recipe.load(self._device, on_host=True)
            for name, weight in trained_weights(model).items():
                copy_into(weight, fetch(name))
            save_model(merge_adapter(model), folder)

        is_merged = merge and self._recipe.config.model.lora
        write = save_merged if is_merged else partial(save_streamed, self._outline, folder)
        _on_first_rank(write, self.model.state_dict())

    def save_optimizer(self, optimizer: Optimizer, file: Path) -> None:
        weights, tensors = trained_weights(self.model), optimizer.tensors()
        for name, saved in trained_weights(self._outline).items():
            if saved.dtype != torch.float32:
                tensors[f"{name}.{MASTER}"] = weights[name].detach()

        def write(fetch: FetchTensor) -> None:
            file.parent.mkdir(exist_ok=True)
            write_tensors(tensors, file, fetch=fetch)

        _on_first_rank(write, tensors)

    def restore(self, checkpoint: Path) -> None:
        source = ModelSource(str(checkpoint), adapted=self._recipe.weights.base)
        with distributed.one_rank_at_a_time():
            saved = replace(self._recipe, weights=source).load(self._device, on_host=True)
            for name, weight in trained_weights(self.model).items():
                copy_into(weight, saved.get_parameter(name).detach())
            del saved
            release_memory()


def hold(
    recipe: TrainerSpec, device: torch.device, is_frozen: bool = False
) -> LocalModel | FsdpModel:
    return (FsdpModel if distributed.world_size() > 1 else LocalModel)(recipe, device, is_frozen)


def _outline(model: Model) -> Model:
    """A copy whose weights have their shapes and types, but no values."""
    empty = {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, empty)


def _on_first_rank(work: Callable[[FetchTensor], None], tensors: Mapping[str, Tensor]) -> None:
    """The others hand it their shards of each tensor that it asks for."""

    def fetch(name: str) -> Tensor:
        distributed.all_gather(name)
        return full_tensor(tensors[name])

    if distributed.current_rank() == 0:
        work(fetch)
        distributed.all_gather("")
    else:
        while name := distributed.all_gather("")[0]:
            full_tensor(tensors[name])
