"""Attention for sampling, which `transformers` calls in place of its own.

Unlike that, it never repeats a decoding step's keys for each query head, and it reads nothing back
from the device to build a step's mask. It also supports sinks and a soft cap, for which
`transformers` has only its eager attention.
"""

from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from orchestrator.inference.builtin.cascade_attention import SharedPrompts, attention_with_lse
from orchestrator.inference.builtin.gpu_memory import MAX_SCORES
from orchestrator.models.device import device_kind

HARMLESS_TENSORS = frozenset({"position_ids", "cache_position"})

shared_prompts: ContextVar[SharedPrompts | None] = ContextVar("shared_prompts", default=None)
"""Those of the decoding step under way."""


def replacement_for(implementation: str) -> str:
    """The name of this attention, for a config. Some releases of `transformers` ignore a soft cap
    in `sdpa`, and the sampler has to do as the trainer does."""
    return "rlrun_uncapped" if implementation == "sdpa" else "rlrun_capped"


def _mask(q_length: int, dtype: torch.dtype, **options: Any) -> Tensor | None:
    """Returns a mask to add to the scores, or None for a causal one without padding."""
    options["allow_is_causal_skip"] = q_length > 1 and options.get("allow_is_causal_skip", True)
    allowed = sdpa_mask(q_length=q_length, **options)
    return None if allowed is None else _additive(allowed, dtype)


def _additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    may_cap: bool,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (rows, heads, tokens, head_dim), and returns (rows, tokens, heads, head_dim)."""
    for name, each in others.items():
        if isinstance(each, Tensor) and name not in HARMLESS_TENSORS:
            raise NotImplementedError(f"the model's attention takes `{name}`")
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        attention_mask = _additive(attention_mask, query.dtype)
    rows, heads, tokens, head_dim = query.shape
    cap, scale = softcap if may_cap else None, head_dim**-0.5 if scaling is None else scaling
    if attention_mask is None and tokens == 1:  # Gemma 4 computes only a prompt's last query
        attention_mask = query.new_zeros(rows, 1, 1, key.shape[2])
    has_lse = query.is_cpu and head_dim == value.shape[-1]
    if cap or (s_aux is not None and not has_lse):
        result = _attention_by_scores(query * scale, key, value, attention_mask, cap, s_aux)
        return result.transpose(1, 2).contiguous(), None
    if tokens == 1:  # the query heads that share keys are taken as one head's tokens
        query = query.reshape(rows, key.shape[1], -1, head_dim)
    elif not has_lse:  # the other kernels do not take both a mask and grouped queries
        key, value = (each.repeat_interleave(heads // key.shape[1], 1) for each in (key, value))
    if not has_lse:
        result = functional.scaled_dot_product_attention(
            query, key, value, attention_mask, is_causal=attention_mask is None, scale=scale
        )
    else:
        shared = shared_prompts.get()
        attend: Any = partial(shared.attend, module) if shared else attention_with_lse
        result, lse = attend(query, key, value, attention_mask, scale)
        if s_aux is not None:  # a sink adds to the softmax's denominator
            result *= (lse - s_aux.view(result.shape[1], -1)).sigmoid_()[..., None]
    if tokens == 1:
        return result.reshape(rows, 1, heads, -1), None
    return result.transpose(1, 2).contiguous(), None


def _attention_by_scores(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    (rows, heads, tokens, head_dim), (_, kv_heads, width, _) = query.shape, key.shape
    if mask is None:
        mask = query.new_full((1, 1, tokens, width), -torch.inf).triu_(width - tokens + 1)
    size, parts = max(1, MAX_SCORES[device_kind(query.device)] // (rows * heads * width)), []
    for start in range(0, tokens, size):
        block = query[:, :, start : start + size]
        seen = width - tokens + start + block.shape[2]
        scores = block.reshape(rows, kv_heads, -1, head_dim) @ key[:, :, :seen].mT
        scores = scores.view(rows, heads, -1, seen).float()
        if cap:
            scores.div_(cap).tanh_().mul_(cap)
        scores += mask[:, :, start : start + size, :seen]
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        weights = scores.softmax(-1).to(value.dtype).view(rows, kv_heads, -1, scores.shape[-1])
        part = weights[..., :seen] @ value[:, :, :seen]
        parts.append(part.view(rows, heads, -1, value.shape[-1]))
    return parts[0] if len(parts) == 1 else torch.cat(parts, 2)


for _original in ("sdpa", "eager"):
    _name = replacement_for(_original)
    AttentionInterface.register(_name, partial(_attention, may_cap=_original != "sdpa"))
    AttentionMaskInterface.register(_name, _mask)
