"""The logprobs that a model gives to the tokens that were sampled."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from orchestrator.heartbeat import beat
from orchestrator.models.loading import Model
from orchestrator.records import Rollout, Transcript
from orchestrator.training.packing import Layout, micro_batches


def layout_logprobs(
    model: Model, layout: Layout, rollouts: Sequence[Transcript], temperature: float
) -> list[Tensor]:
    """One tensor per rollout, with a value for each token under its loss mask."""
    targets = [
        [token for s in rollout.segments for token in compress(s.response_token_ids, s.loss_mask)]
        for rollout in rollouts
    ]
    beat()
    tokens = torch.tensor([token for own in targets for token in own], device=model.device)
    logprobs = layout.logprobs(model, tokens, temperature)
    return list(logprobs.split([len(own) for own in targets]))


@torch.no_grad()
def score(
    model: Model, rollouts: Sequence[Transcript], temperature: float, budget: int | None
) -> list[Tensor]:
    return [
        logprobs
        for layout, part in micro_batches(rollouts, model, budget)
        for logprobs in layout_logprobs(model, layout, rollouts[part], temperature)
    ]


def sampler_logprobs(rollout: Rollout) -> Tensor:
    return torch.tensor([v for s in rollout.segments for v in compress(s.logprobs, s.loss_mask)])
