"""Moves weights along AdamW's latest update, to show where any learning rate would have put them.

The update's direction is read from the optimizer's moments, so this needs no copy of the weights.
Both functions leave the weights a rounding error from where they were, and so are for a trial only.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from orchestrator.config.training import TrainingConfig
from orchestrator.heartbeat import beat
from orchestrator.models.sharded_weights import local_shard
from orchestrator.training.adamw import adamw_direction
from orchestrator.training.optimizer import MASTER, Optimizer


@torch.no_grad()
def move_weights(optimizer: Optimizer, config: TrainingConfig, rate: float) -> None:
    """Repeats the latest update at this rate, which may be negative. It leaves out weight decay."""
    for weights, state in _float32_weights(optimizer):
        weights.sub_(adamw_direction(state, config), alpha=rate)


@torch.no_grad()
def dither_weights(optimizer: Optimizer, dtype: torch.dtype) -> None:
    """Puts each float32 weight at a random place among those that round to its value in `dtype`.

    At the start of a run, each is exactly on its value, so bfloat16 rounds away most of the first
    update. Later updates find them anywhere between two values, and move them fully on average.
    """
    for weights, _ in _float32_weights(optimizer):
        spacing = weights.abs().log2_().floor_().exp2_().mul_(torch.finfo(dtype).eps)
        weights.addcmul_(spacing, torch.rand_like(weights).sub_(0.5))


def _float32_weights(optimizer: Optimizer) -> Iterator[tuple[Tensor, Mapping[str, Tensor]]]:
    """Yields this rank's part of each parameter and of its state, on the parameter's device. What
    the caller does to the weights reaches both the model and the master weights."""
    for whole, kept in optimizer.states():
        beat()
        parameter = local_shard(whole)
        state = {part: local_shard(value).to(parameter.device) for part, value in kept.items()}
        yield state.get(MASTER, parameter), state
        if MASTER in state:
            parameter.copy_(state[MASTER])
            local_shard(kept[MASTER]).copy_(state[MASTER])
