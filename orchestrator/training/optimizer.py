"""AdamW, with float32 master weights, gradient clipping and the learning rate schedule."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orchestrator.config.training import TrainingConfig
from orchestrator.models.sharded_weights import copy_into, full_tensor
from orchestrator.models.tensor_files import read_tensors, write_tensors

MASTER, STEP = "master", "step"


def learning_rate(config: TrainingConfig, step: int) -> float:
    """Steps count from 1. A decay reaches 0 one step after the last, so that no step is wasted."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    progress = (step - config.warmup_steps - 1) / (config.steps - config.warmup_steps)
    factor = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return config.learning_rate * factor[config.schedule]


class Optimizer:
    """Keeps master weights and gradients in float32 whatever the model's dtype, because an RL
    update is smaller than bfloat16's rounding error."""

    def __init__(self, parameters: Mapping[str, Tensor], config: TrainingConfig) -> None:
        self.updates = 0
        """The number of updates that have begun to change the weights."""
        self._config = config
        self._parameters = parameters
        self.masters = {
            p: p if p.dtype == torch.float32 else _master_of(p) for p in parameters.values()
        }
        """Each parameter's float32 master weights, which for a float32 parameter are itself."""
        matrices = [master for master in self.masters.values() if master.ndim > 1]
        others = [master for master in self.masters.values() if master.ndim <= 1]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others, "weight_decay": 0}]
        self._adamw = torch.optim.AdamW(
            groups,
            betas=(config.adam_beta1, config.adam_beta2),
            weight_decay=config.weight_decay,
            fused=True,
        )

    def update(self, step: int) -> float:
        """Applies the accumulated gradient unless it is not finite. Returns its norm before
        clipping."""
        masters = list(self.masters.values())
        gradients = [master.grad for master in masters if master.grad is not None]
        norm = full_tensor(torch.nn.utils.get_total_norm(gradients))
        if norm.isfinite():
            if 0 < self._config.max_grad_norm < norm:
                torch.nn.utils.clip_grads_with_norm_(masters, self._config.max_grad_norm, norm)
            for group in self._adamw.param_groups:
                group["lr"] = learning_rate(self._config, step)
            self.updates += 1
            self._adamw.step()
            for parameter, master in self.masters.items():
                if master is not parameter:
                    parameter.detach().copy_(master)
        self._adamw.zero_grad()
        return float(norm)

    def tensors(self) -> dict[str, Tensor]:
        """Returns the state, keyed by a parameter's name and a part such as `exp_avg`."""
        tensors: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            master = self.masters[parameter]
            parts = self._adamw.state.get(master, {})
            own = parts if master is parameter else parts | {MASTER: master}
            tensors |= {f"{name}.{part}": value for part, value in own.items()}
        return tensors

    def save(self, file: Path) -> None:
        file.parent.mkdir(exist_ok=True)
        write_tensors(self.tensors(), file)

    def load(self, file: Path) -> None:
        """Restores the state. The model's weights must have been restored first."""
        for parameter, master in self.masters.items():
            master.detach().copy_(parameter.detach())
        for key, value in read_tensors(file):
            name, _, part = key.rpartition(".")
            master = self.masters[self._parameters[name]]
            if part == MASTER:
                copy_into(master, value)
            elif part == STEP:
                self._adamw.state[master][part] = value.to(master.device, copy=True)
            else:
                self._adamw.state[master][part] = copy_into(torch.empty_like(master), value)


def finite_or_none(value: float | None) -> float | None:
    """JSON has no NaN or infinity, so metrics hold None instead."""
    return value if value is not None and math.isfinite(value) else None


def _master_of(parameter: Tensor) -> Tensor:
    master = parameter.detach().float()
    parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
    return master


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = (
        parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    )
    parameter.grad = None
