"""The logprobs that a model gives to the tokens that were sampled."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from orchestrator.heartbeat import beat
from orchestrator.models.loading import Model
from orchestrator.records import Rollout, Transcript
from orchestrator.training.packing import Layout, micro_batches

CHUNK_ELEMENTS = 2**22


def layout_logprobs(
    model: Model, layout: Layout, rollouts: Sequence[Transcript], temperature: float
) -> list[Tensor]:
    """One tensor per rollout, with a value for each token under its loss mask."""
    targets = [
        [token for s in rollout.segments for token in compress(s.response_token_ids, s.loss_mask)]
        for rollout in rollouts
    ]
    beat()
    logits, rows = layout.logits(model)
    tokens = rows.new_tensor([token for own in targets for token in own])
    logprobs = _PickedLogSoftmax.apply(logits, rows, tokens, temperature)  # type: ignore[no-untyped-call]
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


class _PickedLogSoftmax(torch.autograd.Function):
    """`(logits / temperature).log_softmax(-1)[rows, tokens]` in float32, a chunk at a time.
    Autograd's own version would keep several more copies of the logits."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float
    ) -> Tensor:
        normalizers = torch.cat(
            [(logits[chunk].float() / temperature).logsumexp(-1) for chunk in _chunks(logits)]
        )
        ctx.save_for_backward(logits, rows, tokens)
        ctx.temperature = temperature
        return logits[rows, tokens].float() / temperature - normalizers[rows]

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor, None, None, None]:
        logits, rows, tokens = ctx.saved_tensors
        weights = incoming[0] / ctx.temperature
        row_weights = weights.new_zeros(len(logits)).index_add_(0, rows, weights)
        gradient = torch.empty_like(logits)
        for chunk in _chunks(logits):
            part = (logits[chunk].float() / ctx.temperature).softmax(-1)
            part *= -row_weights[chunk, None]
            # Tokens of other chunks add 0 somewhere, which spares a GPU from counting them.
            inside = (rows >= chunk.start) & (rows < chunk.stop)
            places = ((rows - chunk.start) * part.shape[1] + tokens) * inside
            part.view(-1).index_add_(0, places, weights * inside)
            gradient[chunk] = part
        return gradient, None, None, None


def _chunks(logits: Tensor) -> list[slice]:
    size = max(1, CHUNK_ELEMENTS // logits.shape[1])
    return [slice(start, start + size) for start in range(0, len(logits), size)]
