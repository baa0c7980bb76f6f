"""Reads and writes weights that may be sharded over ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from orchestrator.heartbeat import beat

WITH_WEIGHTS = "run_with_weights"


def shard_model(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """Moves it to the device a layer at a time. With a `dtype`, it computes in that one, while
    the shards and the sums of their gradients are float32."""
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    stacks = (each for each in model.modules() if isinstance(each, nn.ModuleList))
    layers = max(stacks, key=lambda stack: sum(each.numel() for each in stack.parameters()))
    root = _Root(model)
    for module in (*layers, root):
        for parameter in module.parameters():
            if dtype and not isinstance(parameter, DTensor):
                parameter.data = parameter.data.to(device).float()
        # The root too lets go after a pass, or one without a gradient would leave it stale.
        sharded: Any = fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        # Each rank's loss is already its share of the whole, so the gradients are only added.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        sharded.set_reduce_scatter_unused_params(True, recurse=False)  # another rank may use them
        vars(module)[WITH_WEIGHTS] = _run
        register_fsdp_forward_method(module, WITH_WEIGHTS)
        beat()
    vars(model)[WITH_WEIGHTS] = vars(root)[WITH_WEIGHTS]


def is_sharded(module: nn.Module) -> bool:
    return WITH_WEIGHTS in vars(module)


def with_full_weights(module: nn.Module, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """For work that reads a layer's weights, or a model's outside its layers. They are whole
    meanwhile, and again in its backward pass."""
    result: Tensor = vars(module).get(WITH_WEIGHTS, _run)(work, *inputs)
    return result


def full_tensor(tensor: Tensor) -> Tensor:
    """Of a sharded one, every rank must ask at once."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def copy_into(target: Tensor, value: Tensor) -> Tensor:
    """A sharded target takes its own part."""
    if isinstance(target, DTensor):
        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    return target.detach().copy_(value)


class _Root(nn.Module):
    """The model itself can't be the root, since peft and the tuned path go around its hooks."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model


def _run(work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return work(*inputs)
