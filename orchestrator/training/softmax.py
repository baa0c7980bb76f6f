"""Logprobs from logits that a model has computed itself."""

from typing import Any

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**22


def picked_logprobs(logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    logprobs: Tensor = _PickedLogSoftmax.apply(logits, rows, tokens, temperature)  # type: ignore[no-untyped-call]
    return logprobs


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
