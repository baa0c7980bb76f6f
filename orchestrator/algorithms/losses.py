"""The loss functions."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.errors import InputError, describe_error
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


SURROGATES = {"ppo": ppo, "cispo": cispo}


def load_surrogate(config: AlgorithmConfig) -> Surrogate:
    if config.loss in SURROGATES:
        return SURROGATES[config.loss]
    function = load_function(config.loss)
    logprobs = torch.full((2, 3), -1.0, requires_grad=True)
    try:
        losses, clipped = function(logprobs, (logprobs + 1).exp(), torch.ones(2, 1), config)
        losses.expand_as(logprobs).sum().backward()
        torch.ones(2, 3, dtype=torch.bool).bitwise_and_(clipped)
    except Exception as error:
        raise InputError(
            f"{config.loss} must take (logprobs, ratio, advantages, config) and return the loss "
            f"per token and which tokens it clipped; on a trial it gave {describe_error(error)}"
        ) from error
    return function


# exp(80) is near the top of float32. Beyond it a clipped ratio's zero gradient turns NaN.
MAX_LOG_RATIO = 80.0


@dataclass(frozen=True)
class Totals:
    """Counted over a whole update, so that the micro-batch split can't change the gradient."""

    rollouts: int
    tokens: int


@dataclass(frozen=True)
class LossInputs:
    """A row per rollout and a column per sampled token; `mask` is false on the padding."""

    logprobs: Tensor
    old_logprobs: Tensor
    reference_logprobs: Tensor | None
    mask: Tensor
    advantages: Tensor
    """One per row."""
    sampler_logprobs: Tensor | None = None


class PolicyLoss:
    def __init__(
        self, config: AlgorithmConfig, max_rollout_tokens: int, importance_cap: float | None = None
    ) -> None:
        self._config = config
        self._importance_cap = importance_cap
        self._surrogate = load_surrogate(config)
        self._max_rollout_tokens = max_rollout_tokens
        self.has_kl_term = config.kl_coef > 0 and config.kl_in == "loss"

    def __call__(self, inputs: LossInputs, totals: Totals) -> tuple[Tensor, int]:
        """The loss, and how many tokens were clipped."""
        mask = inputs.mask
        log_ratio = (inputs.logprobs - inputs.old_logprobs) * mask
        ratio = self._pool(log_ratio, mask).clamp(max=MAX_LOG_RATIO).exp()
        advantages = inputs.advantages[:, None]
        losses, clipped = self._surrogate(inputs.logprobs, ratio, advantages, self._config)
        if self._importance_cap:
            assert inputs.sampler_logprobs is not None
            importance = (inputs.old_logprobs - inputs.sampler_logprobs).exp()
            losses = losses * importance.clamp(max=self._importance_cap)
        if self.has_kl_term:
            assert inputs.reference_logprobs is not None
            # Without the ratio, the estimate's gradient would not be the KL's.
            kl = kl_estimate(inputs.logprobs, inputs.reference_logprobs) * log_ratio.exp()
            losses = losses + self._config.kl_coef * kl
        return self._aggregate(losses * mask, mask, totals), int((clipped & mask).sum())

    def _pool(self, log_ratio: Tensor, mask: Tensor) -> Tensor:
        if self._config.ratio == "token":
            return log_ratio
        total = log_ratio.sum(-1, keepdim=True)
        return total if self._config.ratio == "sequence" else total / mask.sum(-1, keepdim=True)

    def _aggregate(self, losses: Tensor, mask: Tensor, totals: Totals) -> Tensor:
        match self._config.aggregation:
            case "sequence_mean":
                return (losses.sum(-1) / mask.sum(-1)).sum() / totals.rollouts
            case "token_mean":
                return losses.sum() / totals.tokens
            case "fixed":
                return losses.sum() / (totals.rollouts * self._max_rollout_tokens)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Never negative, and unbiased for KL(policy || reference) on the policy's samples."""
    difference = reference_logprobs - logprobs
    return torch.expm1(difference) - difference
