"""Policy losses. Each returns the loss per token, and which tokens it clipped."""

from collections.abc import Callable

import torch
from torch import Tensor

from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.errors import InputError, describe
from orchestrator.plugins import load_function

Surrogate = Callable[[Tensor, Tensor, Tensor, AlgorithmConfig], tuple[Tensor, Tensor]]


def ppo(
    logprobs: Tensor, ratio: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    low, high = 1 - (config.clip_low or 0), 1 + (config.clip_high or 0)
    plain, clipped = ratio * advantages, ratio.clamp(low, high) * advantages
    return -torch.minimum(plain, clipped), clipped < plain


def cispo(
    logprobs: Tensor, ratio: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    weight = ratio.detach().clamp(max=config.ratio_cap)
    return -weight * advantages * logprobs, weight < ratio


BUILT_IN = {"ppo": ppo, "cispo": cispo}


def surrogate(config: AlgorithmConfig) -> Surrogate:
    if config.loss in BUILT_IN:
        return BUILT_IN[config.loss]
    function = load_function(config.loss)
    logprobs = torch.full((2, 3), -1.0, requires_grad=True)
    try:
        losses, clipped = function(logprobs, (logprobs + 1).exp(), torch.ones(2, 1), config)
        losses.expand_as(logprobs).sum().backward()
        torch.ones(2, 3, dtype=torch.bool).bitwise_and_(clipped)
    except Exception as error:
        raise InputError(
            f"{config.loss} must take (logprobs, ratio, advantages, config) and return the loss "
            f"per token and which tokens it clipped; on a trial it gave {describe(error)}"
        ) from error
    return function
