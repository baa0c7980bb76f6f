"""Logprobs straight from the last hidden states. The full logits never exist."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from orchestrator.models.tuned.products import product

CHUNK_ELEMENTS = {"cpu": 2**20, "cuda": 2**25}
FEWEST_WORDS = 1024


def head_logprobs(
    hidden: Tensor, weight: Tensor, rows: Tensor, tokens: Tensor, temperature: float
) -> Tensor:
    """`(hidden @ weight.T / temperature).log_softmax(-1)[rows, tokens]`, in float32."""
    logprobs: Tensor = _Head.apply(hidden, weight, rows, tokens, temperature)  # type: ignore[no-untyped-call]
    return logprobs


class _Head(torch.autograd.Function):
    """It goes through the vocabulary in chunks, and the backward pass computes each again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, tokens: Tensor, temperature: float
    ) -> Tensor:
        picked, normalizers = torch.zeros_like(rows, dtype=torch.float32), []
        for words, logits in _chunks(hidden, weight, temperature):
            places, inside = _places(rows, tokens, words)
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
        for words, logits in _chunks(hidden, weight, ctx.temperature):
            gradient = logits.sub_(normalizer[:, None]).exp_().mul_(row_shares[:, None])
            places, inside = _places(rows, tokens, words)
            gradient.view(-1).index_add_(0, places, shares * inside)
            gradient = gradient.to(hidden.dtype)
            for_hidden += product(gradient, weight[words].T)
            if for_weight is not None:
                for_weight[words] = product(hidden.T, gradient.T).T
        return for_hidden.to(hidden.dtype), for_weight, None, None, None


def _chunks(hidden: Tensor, weight: Tensor, temperature: float) -> Iterator[tuple[slice, Tensor]]:
    size = max(1, CHUNK_ELEMENTS[hidden.device.type] // len(hidden) // FEWEST_WORDS) * FEWEST_WORDS
    for start in range(0, len(weight), size):
        words = slice(start, min(start + size, len(weight)))
        logits = product(hidden, weight[words]).float()
        yield words, logits if temperature == 1 else logits.div_(temperature)


def _places(rows: Tensor, tokens: Tensor, words: slice) -> tuple[Tensor, Tensor]:
    """Tokens of other chunks get some place too, which spares a GPU from counting them."""
    inside = (tokens >= words.start) & (tokens < words.stop)
    return (rows * (words.stop - words.start) + tokens - words.start) * inside, inside
