"""Shards a model over the ranks with FSDP2, and saves and restores it.

The files are the same as one process writes, so a checkpoint resumes on any number of ranks.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from orchestrator.heartbeat import beat
from orchestrator.models.device import choose_dtype
from orchestrator.models.loading import (
    Model,
    merge_adapter,
    save_model,
    save_streamed,
    trained_weights,
)
from orchestrator.models.sharded_weights import GATHERING_METHOD, call_with, copy_into, full_tensor
from orchestrator.models.source import ModelSource
from orchestrator.models.tensor_files import FetchTensor, write_tensors
from orchestrator.runtime.hardware import release_memory
from orchestrator.training.distributed import (
    all_gather,
    current_rank,
    one_rank_at_a_time,
    world_size,
)
from orchestrator.training.optimizer import MASTER, Optimizer
from orchestrator.training.spec import TrainerSpec


class FsdpModel:
    """This rank's shards of a model. Every rank must call each method at the same time."""

    def __init__(self, spec: TrainerSpec, device: torch.device) -> None:
        self._spec, self._device = spec, device
        # A LoRA adapter is float32 already, so only full training needs master weights.
        needs_masters = not spec.frozen and not spec.model.lora
        compute_dtype = choose_dtype(spec.model, device) if needs_masters else None
        with one_rank_at_a_time():
            self.model = spec.load(device, on_host=True)
            self._meta_model = _meta_copy(self.model)
            shard_model(self.model, device, compute_dtype)
            release_memory()

    def save(self, folder: Path, merge: bool) -> None:
        def save_merged(fetch: FetchTensor) -> None:
            model = self._spec.load(self._device, on_host=True)
            for name, weight in trained_weights(model).items():
                copy_into(weight, fetch(name))
            save_model(merge_adapter(model), folder)

        is_merged = merge and self._spec.model.lora
        write = save_merged if is_merged else partial(save_streamed, self._meta_model, folder)
        _write_on_first_rank(write, self.model.state_dict())

    def save_optimizer(self, optimizer: Optimizer, file: Path) -> None:
        weights, tensors = trained_weights(self.model), optimizer.tensors()
        for name, saved in trained_weights(self._meta_model).items():
            if saved.dtype != torch.float32:  # then the float32 shards are the master weights
                tensors[f"{name}.{MASTER}"] = weights[name].detach()

        def write(fetch: FetchTensor) -> None:
            file.parent.mkdir(exist_ok=True)
            write_tensors(tensors, file, fetch=fetch)

        _write_on_first_rank(write, tensors)

    def restore(self, checkpoint: Path) -> None:
        source = ModelSource(str(checkpoint), adapted=self._spec.weights.base)
        with one_rank_at_a_time():
            saved = replace(self._spec, weights=source).load(self._device, on_host=True)
            for name, weight in trained_weights(self.model).items():
                copy_into(weight, saved.get_parameter(name).detach())
            del saved
            release_memory()


def shard_model(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """Shards the model and moves it to the device, one layer at a time. With a `dtype`, it computes
    in that dtype, while the shards and the gradient reduction are float32."""
    mesh = init_device_mesh(device.type, (world_size(),))
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    stacks = (each for each in model.modules() if isinstance(each, nn.ModuleList))
    layers = max(stacks, key=lambda stack: sum(each.numel() for each in stack.parameters()))
    root = _Root(model)
    for module in (*layers, root):
        for parameter in module.parameters():
            if dtype and not isinstance(parameter, DTensor):
                parameter.data = parameter.data.to(device).float()
        # The root reshards too, or a pass without gradients would leave its full weights stale.
        sharded: Any = fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        # Each rank's loss is already its share of the whole, so gradients are summed, not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        sharded.set_reduce_scatter_unused_params(True, recurse=False)  # another rank may use them
        vars(module)[GATHERING_METHOD] = call_with
        register_fsdp_forward_method(module, GATHERING_METHOD)
        beat()
    vars(model)[GATHERING_METHOD] = vars(root)[GATHERING_METHOD]


class _Root(nn.Module):
    """The model itself cannot be FSDP's root, because peft and the fused path bypass its hooks."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model


def _meta_copy(model: Model) -> Model:
    """Copies the model onto the meta device, where weights have shapes and dtypes but no values."""
    empty = {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, empty)


def _write_on_first_rank(
    write: Callable[[FetchTensor], None], tensors: Mapping[str, Tensor]
) -> None:
    """Rank 0 announces the name of each tensor that it needs, and all ranks then gather that one.
    An empty name ends the exchange."""

    def fetch(name: str) -> Tensor:
        all_gather(name)
        return full_tensor(tensors[name])

    if current_rank() == 0:
        write(fetch)
        all_gather("")
    else:
        while name := all_gather("")[0]:
            full_tensor(tensors[name])
