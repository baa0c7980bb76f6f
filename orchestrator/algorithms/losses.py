"""The loss functions: cross-entropy for SFT, and the policy loss of GRPO and its relatives."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.errors import InputError, describe_error
from orchestrator.plugins import load_function
from orchestrator.training.datum import MicroBatch, Totals

Surrogate = Callable[[Tensor, Tensor, Tensor, AlgorithmConfig], tuple[Tensor, Tensor]]
"""What `algorithm.loss` names. It takes the logprobs, the probability ratios and the advantages,
and returns the loss of each token and which tokens it clipped."""

MAX_LOG_RATIO = 80.0
"""exp(80) is near the top of float32. Beyond it, a clipped ratio's zero gradient becomes NaN."""


def cross_entropy(batch: MicroBatch, totals: Totals) -> tuple[Tensor, dict[str, float]]:
    """The mean negative logprob over all trained tokens of the update."""
    return -batch.logprobs.where(batch.mask, 0).sum() / totals.tokens, {}


@dataclass(frozen=True)
class PolicyLoss:
    """The loss that `[algorithm]` describes. It reads these fields of each datum:

    - `advantages`.
    - `old_logprobs`, under the weights that the step began with. Without it, the update is taken
      to be the step's first, so the ratio is 1.
    - `reference_logprobs`, if the loss has a KL term.
    - `sampler_logprobs`, if the loss has importance weights.
    """

    config: AlgorithmConfig
    max_rollout_tokens: int
    """The divisor of the `fixed` aggregation (Dr. GRPO)."""
    importance_cap: float | None = None

    @property
    def has_kl_term(self) -> bool:
        return self.config.kl_coef > 0 and self.config.kl_in == "loss"

    @property
    def needs_entropies(self) -> bool:
        return self.config.entropy_coef > 0

    @property
    def has_importance_weights(self) -> bool:
        bounds = self.config.importance_mask_below, self.config.importance_mask_above
        return any((self.importance_cap, *bounds))

    def importance_weights(
        self, old_logprobs: Tensor, sampler_logprobs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns each token's weight, after masking and truncation, and which ones are masked."""
        ratio = (old_logprobs - sampler_logprobs).clamp(max=MAX_LOG_RATIO).exp()
        low, high = self.config.importance_mask_below, self.config.importance_mask_above
        masked = (ratio < (low or 0)) | (ratio > (high or math.inf))
        return ratio.clamp(max=self.importance_cap or math.inf).masked_fill(masked, 0), masked

    def __call__(self, batch: MicroBatch, totals: Totals) -> tuple[Tensor, dict[str, Tensor]]:
        logprobs, mask, fields = batch.logprobs, batch.mask, batch.fields
        old_logprobs = fields.get("old_logprobs", logprobs.detach())
        log_ratio = (logprobs - old_logprobs) * mask
        is_by_token = fields["advantages"].shape[-1] > 1
        ratio = self._pool(log_ratio, mask, is_by_token).clamp(max=MAX_LOG_RATIO).exp()
        # It is looked up by name on each call, so that a user's function need not be picklable.
        surrogate = load_surrogate(self.config)
        losses, clipped = surrogate(logprobs, ratio, fields["advantages"], self.config)
        if self.has_importance_weights:
            losses = losses * self.importance_weights(old_logprobs, fields["sampler_logprobs"])[0]
        if self.has_kl_term:
            kl = kl_estimate(logprobs, fields["reference_logprobs"])
            if self.config.kl_bias_correction:  # without it, the gradient is not the KL's
                kl = kl * log_ratio.exp()
            losses = losses + self.config.kl_coef * kl
        stats = {"clipped_tokens": (clipped & mask).sum()}
        loss = self._aggregate(losses * mask, mask, totals)
        if not self.needs_entropies:
            return loss, stats
        # As in TRL, it is a mean over tokens, so that its weight means the same in every preset.
        assert batch.entropies is not None
        entropy = (batch.entropies * mask).sum()
        return loss - self.config.entropy_coef * entropy / totals.tokens, stats | {
            "entropy": entropy
        }

    def _pool(self, log_ratio: Tensor, mask: Tensor, is_by_token: bool) -> Tensor:
        if self.config.ratio == "token":
            return log_ratio
        total, count = log_ratio.sum(-1, keepdim=True), mask.sum(-1, keepdim=True)
        if is_by_token:
            # The gradient of a pooled ratio would give each token the mean of the advantages. As
            # in GSPO-token, the ratio keeps its value, and each token gets its own gradient.
            total = total.detach() + (log_ratio - log_ratio.detach()) * count
        return total if self.config.ratio == "sequence" else total / count

    def _aggregate(self, losses: Tensor, mask: Tensor, totals: Totals) -> Tensor:
        match self.config.aggregation:
            case "sequence_mean":
                return (losses.sum(-1) / mask.sum(-1)).sum() / totals.sequences
            case "token_mean":
                return losses.sum() / totals.tokens
            case "fixed":
                return losses.sum() / (totals.sequences * self.max_rollout_tokens)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimator. It is never negative, and it is unbiased for KL(policy || reference) on
    the policy's samples."""
    difference = reference_logprobs - logprobs
    return torch.expm1(difference) - difference


def ppo(
    logprobs: Tensor, ratio: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate."""
    low, high = 1 - (config.clip_low or 0), 1 + (config.clip_high or 0)
    plain, clipped = ratio * advantages, ratio.clamp(low, high) * advantages
    objective, is_clipped = torch.minimum(plain, clipped), clipped < plain
    if config.dual_clip:
        is_beyond = (advantages < 0) & (ratio > config.dual_clip)
        objective = torch.where(is_beyond, config.dual_clip * advantages, objective)
        is_clipped = is_clipped | is_beyond
    return -objective, is_clipped


def cispo(
    logprobs: Tensor, ratio: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """REINFORCE weighted by a capped ratio, so that a clipped token keeps its gradient."""
    weight = ratio.detach().clamp(max=config.ratio_cap)
    return -weight * advantages * logprobs, weight < ratio


SURROGATES: dict[str, Surrogate] = {"ppo": ppo, "cispo": cispo}


def load_surrogate(config: AlgorithmConfig) -> Surrogate:
    return SURROGATES.get(config.loss) or load_function(config.loss)


def check_surrogate(config: AlgorithmConfig) -> None:
    """Tries a user's `algorithm.loss` on small tensors. Raises `InputError` if it does not work."""
    if config.loss in SURROGATES:
        return
    surrogate = load_surrogate(config)
    logprobs = torch.full((2, 3), -1.0, requires_grad=True)
    try:
        losses, clipped = surrogate(logprobs, (logprobs + 1).exp(), torch.ones(2, 1), config)
        losses.expand_as(logprobs).sum().backward()
        torch.ones(2, 3, dtype=torch.bool).bitwise_and_(clipped)
    except Exception as error:
        raise InputError(
            f"{config.loss} must take (logprobs, ratio, advantages, config) and return the loss "
            f"per token and which tokens it clipped; a test call raised {describe_error(error)}"
        ) from error
