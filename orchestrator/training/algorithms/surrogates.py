"""Policy losses. Each returns the loss per token, and which tokens it clipped."""

from collections.abc import Callable

import torch
from torch import Tensor

from orchestrator.config.algorithm import AlgorithmConfig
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


def surrogate(name: str) -> Surrogate:
    return BUILT_IN.get(name) or load_function(name)
