"""The logprobs that a model gives to the tokens that were sampled."""

from collections.abc import Iterator, Sequence
from itertools import compress

import torch
from torch import Tensor

from orchestrator.heartbeat import beat
from orchestrator.models.loading import Model
from orchestrator.models.sharded_weights import with_full_weights
from orchestrator.records import Rollout, Segment, Transcript
from orchestrator.rollout.demonstrations import Demonstration
from orchestrator.training import distributed
from orchestrator.training.packing import Layout, micro_batches

FILLER = [Demonstration([Segment([0], [0], [1], [0.0])])]


def passes(
    rollouts: Sequence[Transcript], model: Model, budget: int | None
) -> Iterator[tuple[Layout, slice]]:
    """This rank's micro-batches. A pass needs every rank's shards, so one that has run out keeps
    the others company, with passes that add nothing to the gradient."""
    own = micro_batches(rollouts, model, budget)
    while any(distributed.all_gather((batch := next(own, None)) is not None)):
        if batch:
            yield batch
            continue
        ((layout, _),) = micro_batches(FILLER, model, budget)
        (logprob,) = layout_logprobs(model, layout, FILLER, temperature=1.0)
        if logprob.requires_grad:
            logprob.backward(torch.zeros_like(logprob))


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
    logprobs = with_full_weights(model, lambda: layout.logprobs(model, tokens, temperature))
    return list(logprobs.split([len(own) for own in targets]))


@torch.no_grad()
def score(
    model: Model, rollouts: Sequence[Transcript], temperature: float, budget: int | None
) -> list[Tensor]:
    return [
        logprobs
        for layout, part in passes(rollouts, model, budget)
        for logprobs in layout_logprobs(model, layout, rollouts[part], temperature)
    ]


def sampler_logprobs(rollout: Rollout) -> Tensor:
    return torch.tensor([v for s in rollout.segments for v in compress(s.logprobs, s.loss_mask)])
