"""Computes the logprobs of chosen tokens in chunks, so that the float32 logits never exist in full."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from orchestrator.models.fused.linear import linear_no_grad

HEAD_CHUNK_ELEMENTS = {"cpu": 2**20, "cuda": 2**25}
MIN_VOCABULARY_CHUNK = 1024


def logprobs_from_hidden(
    hidden: Tensor, weight: Tensor, rows: Tensor, tokens: Tensor, temperature: float
) -> Tensor:
    """`(hidden @ weight.T / temperature).log_softmax(-1)[rows, tokens]`, in float32."""
    logprobs: Tensor = _ChunkedHead.apply(hidden, weight, rows, tokens, temperature)  # type: ignore[no-untyped-call]
    return logprobs


class _ChunkedHead(torch.autograd.Function):
    """It goes through the vocabulary in chunks, and the backward pass computes each again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, tokens: Tensor, temperature: float
    ) -> Tensor:
        picked, normalizers = torch.zeros_like(rows, dtype=torch.float32), []
        for words, logits in _logit_chunks(hidden, weight, temperature):
            places, inside = _indices_in_chunk(rows, tokens, words)
            picked = logits.view(-1)[places].where(inside, picked)
            highest = logits.amax(-1, keepdim=True)
            normalizers.append(logits.sub_(highest).exp_().sum(-1).log_().add_(highest[:, 0]))
        normalizer = torch.stack(normalizers).logsumexp(0)
        ctx.save_for_backward(hidden, weight, rows, tokens, normalizer)
        ctx.temperature = temperature
        return picked - normalizer[rows]

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, rows, tokens, normalizer = ctx.saved_tensors
        shares = incoming[0] / ctx.temperature
        row_shares = torch.zeros_like(normalizer).index_add_(0, rows, -shares)
        for_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        for_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for words, logits in _logit_chunks(hidden, weight, ctx.temperature):
            gradient = logits.sub_(normalizer[:, None]).exp_().mul_(row_shares[:, None])
            places, inside = _indices_in_chunk(rows, tokens, words)
            gradient.view(-1).index_add_(0, places, shares * inside)
            gradient = gradient.to(hidden.dtype)
            for_hidden += linear_no_grad(gradient, weight[words].T)
            if for_weight is not None:
                for_weight[words] = linear_no_grad(hidden.T, gradient.T).T
        return for_hidden.to(hidden.dtype), for_weight, None, None, None


def _logit_chunks(
    hidden: Tensor, weight: Tensor, temperature: float
) -> Iterator[tuple[slice, Tensor]]:
    size = (
        max(1, HEAD_CHUNK_ELEMENTS[hidden.device.type] // len(hidden) // MIN_VOCABULARY_CHUNK)
        * MIN_VOCABULARY_CHUNK
    )
    for start in range(0, len(weight), size):
        words = slice(start, min(start + size, len(weight)))
        logits = linear_no_grad(hidden, weight[words]).float()
        yield words, logits if temperature == 1 else logits.div_(temperature)


def _indices_in_chunk(rows: Tensor, tokens: Tensor, words: slice) -> tuple[Tensor, Tensor]:
    """Tokens of other chunks get some place too, which spares a GPU from counting them."""
    inside = (tokens >= words.start) & (tokens < words.stop)
    return (rows * (words.stop - words.start) + tokens - words.start) * inside, inside


SOFTMAX_CHUNK_ELEMENTS = 2**22


def logprobs_from_logits(
    logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float
) -> Tensor:
    logprobs: Tensor = _ChunkedLogSoftmax.apply(logits, rows, tokens, temperature)  # type: ignore[no-untyped-call]
    return logprobs


class _ChunkedLogSoftmax(torch.autograd.Function):
    """`(logits / temperature).log_softmax(-1)[rows, tokens]` in float32, a chunk at a time.
    Autograd's own version would keep several more copies of the logits."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float
    ) -> Tensor:
        normalizers = torch.cat(
            [(logits[chunk].float() / temperature).logsumexp(-1) for chunk in _row_chunks(logits)]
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
        for chunk in _row_chunks(logits):
            part = (logits[chunk].float() / ctx.temperature).softmax(-1)
            part *= -row_weights[chunk, None]
            # Tokens of other chunks add 0 somewhere, which spares a GPU from counting them.
            inside = (rows >= chunk.start) & (rows < chunk.stop)
            places = ((rows - chunk.start) * part.shape[1] + tokens) * inside
            part.view(-1).index_add_(0, places, weights * inside)
            gradient[chunk] = part
        return gradient, None, None, None


def _row_chunks(logits: Tensor) -> list[slice]:
    size = max(1, SOFTMAX_CHUNK_ELEMENTS // logits.shape[1])
    return [slice(start, start + size) for start in range(0, len(logits), size)]
