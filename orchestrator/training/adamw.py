"""The arithmetic of AdamW, with moments in float32 or in 8 bits."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from orchestrator.config.training import TrainingConfig
from orchestrator.models.device import upload

STEP = "step"
MOMENTS = ("exp_avg", "exp_avg_sq")
SCALES = ("exp_avg_scales", "exp_avg_sq_scales")
"""An 8-bit moment has a float32 scale for each block of its values."""
BLOCK_SIZE = 256  # which bitsandbytes' kernel fixes
EPSILON = 1e-8


class Operands(NamedTuple):
    """One parameter's float32 weights and gradient, and its state by the names above."""

    weights: Tensor
    gradient: Tensor
    state: dict[str, Tensor]


def adamw_step(
    operands: Sequence[Operands], config: TrainingConfig, rate: float, skip: Tensor | None
) -> None:
    """Updates the weights and the state in place. `skip` is a number on the device; if it is 1,
    nothing changes. 8-bit moments do not support that."""
    matrices = [each for each in operands if each.weights.ndim > 1]
    others = [each for each in operands if each.weights.ndim <= 1]
    for group, decay in ((matrices, config.weight_decay), (others, 0.0)):
        plain = [each for each in group if SCALES[0] not in each.state]
        adamw(
            [each.weights for each in plain],
            [each.gradient for each in plain],
            [each.state[MOMENTS[0]] for each in plain],
            [each.state[MOMENTS[1]] for each in plain],
            [],
            [each.state[STEP] for each in plain],
            fused=True,
            found_inf=skip,
            amsgrad=False,
            beta1=config.adam_beta1,
            beta2=config.adam_beta2,
            lr=rate,
            weight_decay=decay,
            eps=EPSILON,
            maximize=False,
        )
        for each in group:
            if SCALES[0] in each.state:
                _step_in_8_bits(each, config, rate, decay)


def adamw_direction(state: Mapping[str, Tensor], config: TrainingConfig) -> Tensor:
    """What the latest update took off a parameter for each unit of the rate, without its decay."""
    first, second = (state[part] for part in MOMENTS)
    if is_8bit := SCALES[0] in state:
        signed, unsigned = _code_values(first.device)
        first = _decoded(first, signed, state[SCALES[0]])
        second = _decoded(second, unsigned, state[SCALES[1]])
    count = state[STEP].clamp(min=1)  # a parameter may have had no gradient yet
    size = (second / (1 - config.adam_beta2**count)).sqrt_().add_(EPSILON)
    direction = torch.div(first, size, out=size).div_(1 - config.adam_beta1**count)
    # In 8 bits, a small second moment may have been rounded to 0.
    return direction.clamp_(-1, 1) if is_8bit else direction


def _decoded(codes: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    scale = scales[:, None].expand(-1, BLOCK_SIZE).flatten()[: codes.numel()]
    return values[codes.int()] * scale.view(codes.shape)


def _step_in_8_bits(operands: Operands, config: TrainingConfig, rate: float, decay: float) -> None:
    """This calls the kernel itself, because `bitsandbytes.optim.AdamW8bit` waits for the GPU after
    each tensor."""
    from bitsandbytes.functional import optimizer_update_8bit_blockwise

    weights, gradient, state = operands
    signed, unsigned = _code_values(weights.device)
    optimizer_update_8bit_blockwise(
        "adam",
        g=gradient,
        p=weights,
        state1=state[MOMENTS[0]],
        state2=state[MOMENTS[1]],
        beta1=config.adam_beta1,
        beta2=config.adam_beta2,
        beta3=0.0,
        alpha=0.0,
        eps=EPSILON,
        step=int(state[STEP].add_(1)),
        lr=rate,
        qmap1=signed,
        qmap2=unsigned,
        absmax1=state[SCALES[0]],
        absmax2=state[SCALES[1]],
        weight_decay=decay,
    )


@cache
def _code_values(device: torch.device) -> tuple[Tensor, Tensor]:
    """The value of each 8-bit code, for the first moment and for the second."""
    from bitsandbytes.functional import create_dynamic_map

    signed, unsigned = create_dynamic_map(signed=True), create_dynamic_map(signed=False)
    return upload(signed, device), upload(unsigned, device)
