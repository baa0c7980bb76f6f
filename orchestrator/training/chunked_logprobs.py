"""Computes the logprobs of chosen tokens in chunks, never holding all logits in float32.

With `with_entropies`, a result has two rows: the logprobs, and the entropy of the whole
distribution that each token was drawn from."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.special import entr

from orchestrator.models.device import device_kind
from orchestrator.models.fused.linear import (
    Projection,
    gradient_so_far,
    linear_no_grad,
    write_weight_gradient,
)
from orchestrator.models.pass_memory import HEAD_CHUNK_ELEMENTS, KEPT_LOGITS

MIN_VOCABULARY_CHUNK = 1024
SOFTMAX_CHUNK_ELEMENTS = {"cpu": 2**22, "gpu": 2**25}


class LogitTransform(NamedTuple):
    """What a model does to its head's output: it multiplies by `scale`, and then applies the soft
    cap `cap * tanh(logits / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def logprobs_from_hidden(
    hidden: Tensor,
    head: Projection,
    rows: Tensor,
    tokens: Tensor,
    temperature: float,
    transform: LogitTransform,
    with_entropies: bool = False,
) -> Tensor:
    """Computes `(transform(head(hidden)) / temperature).log_softmax(-1)[rows, tokens]` in
    float32."""
    assert isinstance(head.weight, Tensor)
    reduced = up = None
    if head.adapter:  # merged into the weight, its update would be lost in bfloat16's rounding
        down, up = (each.to(hidden.dtype) for each in head.adapter)
        reduced = hidden @ down.T * head.scale
    logprobs: Tensor = _ChunkedHead.apply(  # type: ignore[no-untyped-call]
        hidden,
        head.weight.to(hidden.dtype),
        None if head.bias is None else head.bias.to(hidden.dtype),
        reduced,
        up,
        rows,
        tokens,
        temperature,
        transform,
        torch.is_grad_enabled(),
        with_entropies,
    )
    return logprobs


class _ChunkedHead(torch.autograd.Function):
    """Goes through the vocabulary in chunks. The backward pass recomputes all but the first few.
    With LoRA, `reduced @ up.T` is added to the logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        reduced: Tensor | None,
        up: Tensor | None,
        rows: Tensor,
        tokens: Tensor,
        temperature: float,
        transform: LogitTransform,
        keeps_logits: bool,
        with_entropies: bool,
    ) -> Tensor:
        picked, normalizers = torch.zeros_like(rows, dtype=torch.float32), []
        ctx.kept, ctx.total, parts = {}, gradient_so_far(weight), []
        room = KEPT_LOGITS[device_kind(hidden.device)] if keeps_logits and not transform.cap else 0
        for chunk in _vocabulary_chunks(hidden, weight):
            logits = _logits(hidden, weight, bias, reduced, up, chunk, temperature, transform)
            indices, inside = _indices_in_chunk(rows, tokens, chunk)
            picked = logits.view(-1)[indices].where(inside, picked)
            highest = logits.amax(-1, keepdim=True)
            normalizers.append(logits.sub_(highest).exp_().sum(-1).log_().add_(highest[:, 0]))
            if with_entropies:
                parts.append(torch.stack([highest[:, 0], logits.sum(-1), entr(logits).sum(-1)]))
            if (room := room - logits.numel()) > 0:
                ctx.kept[chunk.start] = logits, highest[:, 0]
        normalizer = torch.stack(normalizers).logsumexp(0)
        entropies = _join_entropies(parts, normalizer) if with_entropies else None
        ctx.save_for_backward(
            hidden, weight, bias, reduced, up, rows, tokens, normalizer, entropies
        )
        ctx.temperature, ctx.transform = temperature, transform
        logprobs = picked - normalizer[rows]
        return logprobs if entropies is None else torch.stack([logprobs, entropies[rows]])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, reduced, up, rows, tokens, normalizer, entropies = ctx.saved_tensors
        temperature, (scale, cap) = ctx.temperature, ctx.transform
        grads, row_grads, entropy_grads = _by_row(
            incoming[0] / (temperature / scale), rows, len(hidden), entropies
        )
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        total = ctx.total if ctx.needs_input_grad[1] else None
        needs_weight = ctx.needs_input_grad[1] and total is None
        grad_weight = torch.empty_like(weight) if needs_weight else None
        grad_bias = torch.empty_like(bias) if bias is not None and ctx.needs_input_grad[2] else None
        grad_reduced = None if up is None else torch.zeros_like(reduced, dtype=torch.float32)
        grad_up = None if up is None else torch.empty_like(up)
        for chunk in _vocabulary_chunks(hidden, weight):
            slopes = None
            if chunk.start in ctx.kept:
                gradient, highest = ctx.kept.pop(chunk.start)  # exp(logits - highest)
                shares = (highest - normalizer).exp_()
                if entropy_grads is None:  # this takes one pass over the chunk less
                    gradient.mul_(shares.mul_(row_grads)[:, None])
                else:
                    _to_gradient_(gradient.mul_(shares[:, None]), row_grads, entropy_grads)
            else:
                logits = _logits(
                    hidden, weight, bias, reduced, up, chunk, temperature, ctx.transform
                )
                if cap:  # its derivative is 1 - tanh², which is read before the logits change
                    slopes = (logits * (temperature / cap)).square_().neg_().add_(1)
                gradient = logits.sub_(normalizer[:, None]).exp_()
                _to_gradient_(gradient, row_grads, entropy_grads)
            indices, inside = _indices_in_chunk(rows, tokens, chunk)
            gradient.view(-1).index_add_(0, indices, grads * inside)
            gradient = (gradient if slopes is None else gradient.mul_(slopes)).to(hidden.dtype)
            del slopes
            grad_hidden += linear_no_grad(gradient, weight[chunk].T)
            if grad_weight is not None:
                write_weight_gradient(grad_weight[chunk], gradient, hidden)
            elif total is not None:
                total[chunk].addmm_(gradient.T, hidden)
            if grad_bias is not None:
                grad_bias[chunk] = gradient.sum(0)
            if grad_reduced is not None and grad_up is not None:
                grad_reduced += gradient @ up[chunk]
                grad_up[chunk] = gradient.T @ reduced
        grad_hidden = grad_hidden.to(hidden.dtype)
        return grad_hidden, grad_weight, grad_bias, grad_reduced, grad_up, *[None] * 6


def _join_entropies(parts: list[Tensor], normalizer: Tensor) -> Tensor:
    """For each row, a chunk gives its highest logit, and the sums of e and of -e log e, where e is
    exp(logit - highest). A probability is e times exp(highest - normalizer)."""
    highest, totals, own_entropies = torch.stack(parts, 1)
    log_shares = highest - normalizer
    return torch.sum(log_shares.exp() * (own_entropies - totals * log_shares), dim=0)


def _by_row(
    incoming: Tensor, rows: Tensor, count: int, entropies: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the gradient of each logprob, and for each row the two factors of `_to_gradient_`.

    By a logit whose probability is p, a logprob has the derivative -p (plus 1 for its own token),
    and the entropy H has -p H - p log p."""
    grads = incoming if entropies is None else incoming[0]
    row_grads = grads.new_zeros(count).index_add_(0, rows, -grads)
    if entropies is None:
        return grads, row_grads, None
    entropy_grads = grads.new_zeros(count).index_add_(0, rows, incoming[1])
    return grads, row_grads - entropy_grads * entropies, entropy_grads


def _to_gradient_(probabilities: Tensor, row_grads: Tensor, entropy_grads: Tensor | None) -> None:
    """Turns each p into `row_grads` * p + `entropy_grads` * (-p log p)."""
    of_entropy = None if entropy_grads is None else entr(probabilities).mul_(entropy_grads[:, None])
    probabilities.mul_(row_grads[:, None])
    if of_entropy is not None:
        probabilities.add_(of_entropy)


def _vocabulary_chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    fitting = HEAD_CHUNK_ELEMENTS[device_kind(hidden.device)] // max(1, len(hidden))
    size = max(1, fitting // MIN_VOCABULARY_CHUNK) * MIN_VOCABULARY_CHUNK
    return [slice(start, min(start + size, len(weight))) for start in range(0, len(weight), size)]


def _logits(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    reduced: Tensor | None,
    up: Tensor | None,
    chunk: slice,
    temperature: float,
    transform: LogitTransform,
) -> Tensor:
    own_bias = None if bias is None else bias[chunk]
    logits = linear_no_grad(hidden, weight[chunk], own_bias)
    if reduced is not None and up is not None:
        logits.addmm_(reduced, up[chunk].T)
    logits = transform.apply_(logits.float())
    return logits if temperature == 1 else logits.div_(temperature)


def _indices_in_chunk(rows: Tensor, tokens: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
    """Returns each token's index in the flattened chunk, and whether it is in the chunk at all.
    Other tokens get index 0, because filtering them out would synchronize a GPU."""
    inside = (tokens >= chunk.start) & (tokens < chunk.stop)
    return (rows * (chunk.stop - chunk.start) + tokens - chunk.start) * inside, inside


def logprobs_from_logits(
    logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float, with_entropies: bool = False
) -> Tensor:
    """Computes `(logits / temperature).log_softmax(-1)[rows, tokens]` in float32."""
    logprobs: Tensor = _ChunkedLogSoftmax.apply(  # type: ignore[no-untyped-call]
        logits, rows, tokens, temperature, with_entropies
    )
    return logprobs


class _ChunkedLogSoftmax(torch.autograd.Function):
    """Goes through the rows in chunks. Autograd's version would keep several copies of the
    logits."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        rows: Tensor,
        tokens: Tensor,
        temperature: float,
        with_entropies: bool,
    ) -> Tensor:
        normalizers = torch.cat(
            [(logits[chunk].float() / temperature).logsumexp(-1) for chunk in _row_chunks(logits)]
        )
        entropies = None
        if with_entropies:
            parts = ((logits[c].float() / temperature).softmax(-1) for c in _row_chunks(logits))
            entropies = torch.cat([entr(part).sum(-1) for part in parts])
        ctx.save_for_backward(logits, rows, tokens, entropies)
        ctx.temperature = temperature
        logprobs = logits[rows, tokens].float() / temperature - normalizers[rows]
        return logprobs if entropies is None else torch.stack([logprobs, entropies[rows]])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor, None, None, None, None]:
        logits, rows, tokens, entropies = ctx.saved_tensors
        grads, row_grads, entropy_grads = _by_row(
            incoming[0] / ctx.temperature, rows, len(logits), entropies
        )
        gradient = torch.empty_like(logits)
        for chunk in _row_chunks(logits):
            part = (logits[chunk].float() / ctx.temperature).softmax(-1)
            own = None if entropy_grads is None else entropy_grads[chunk]
            _to_gradient_(part, row_grads[chunk], own)
            # Tokens of other chunks add 0 at index 0. Filtering them out would synchronize a GPU.
            inside = (rows >= chunk.start) & (rows < chunk.stop)
            indices = ((rows - chunk.start) * part.shape[1] + tokens) * inside
            part.view(-1).index_add_(0, indices, grads * inside)
            gradient[chunk] = part
        return gradient, None, None, None, None


def _row_chunks(logits: Tensor) -> list[slice]:
    size = max(1, SOFTMAX_CHUNK_ELEMENTS[device_kind(logits.device)] // logits.shape[1])
    return [slice(start, start + size) for start in range(0, len(logits), size)]
