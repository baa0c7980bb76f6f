"""How far the sampler's logprobs are from the trainer's."""

from typing import NamedTuple

from torch import Tensor

from orchestrator.records import Rollout
from orchestrator.training.logprobs import sampler_logprobs
from orchestrator.training.optimizer import finite_or_none


class Gap(NamedTuple):
    """Of one rollout."""

    largest: float
    total: float
    tokens: int


def gap_of(rollout: Rollout, logprobs: Tensor) -> Gap:
    gaps = (logprobs.cpu() - sampler_logprobs(rollout)).abs()
    return Gap(float(gaps.max()), float(gaps.sum()), len(gaps))


def gap_metrics(gaps: list[Gap]) -> dict[str, float | None]:
    tokens = sum(gap.tokens for gap in gaps)
    return {
        "logprob_gap_max": finite_or_none(max((gap.largest for gap in gaps), default=None)),
        "logprob_gap_mean": finite_or_none(sum(gap.total for gap in gaps) / tokens)
        if tokens
        else None,
    }
