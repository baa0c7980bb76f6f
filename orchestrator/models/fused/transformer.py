"""Runs a model's layers over a flat sequence of tokens. The caller supplies the attention."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from orchestrator.models.fused.attention import AttentionBlock, attention_blocks
from orchestrator.models.fused.linear import (
    Projection,
    Projections,
    SeparateProjections,
    projection_of,
)
from orchestrator.models.fused.pointwise import recompute_in_backward, rms_norm, swiglu
from orchestrator.models.fused.varlen_attention import has_varlen_attention, varlen_blocks
from orchestrator.models.sharded_weights import is_sharded, with_full_weights
from orchestrator.models.text_model import Model, output_head, text_config, text_decoder
from orchestrator.models.token_tree import Branch
from orchestrator.models.vision.inputs import PlacedImages

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Computes attention from a layer's index and its queries, keys and values, each of shape (tokens,
heads, head_dim)."""
Combine = Callable[[Sequence[Projection]], Projections]
Rotation = tuple[Tensor, Tensor]
"""RoPE's cosines, and its sines with the first half negated."""


@dataclass(frozen=True)
class FusedLayer:
    """One decoder layer, split around its attention."""

    attention_norm: Tensor
    query_key_value: Projections
    head_norms: tuple[Tensor, Tensor] | None
    output: Projections
    mlp_norm: Tensor
    gate_up: Projections
    down: Projections
    epsilon: float

    def before_attention(self, hidden: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        projected = self.query_key_value(rms_norm(hidden, self.attention_norm, self.epsilon))
        head_dim = rotation[0].shape[-1]
        queries, keys, values = (each.unflatten(-1, (-1, head_dim)) for each in projected)
        if self.head_norms:
            queries = rms_norm(queries, self.head_norms[0], self.epsilon)
            keys = rms_norm(keys, self.head_norms[1], self.epsilon)
        return _apply_rope(queries, rotation), _apply_rope(keys, rotation), values

    def after_attention(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + self.output(attended.flatten(1))[0]
        gate, up = self.gate_up(rms_norm(hidden, self.mlp_norm, self.epsilon))
        return hidden + self.down(swiglu(gate, up))[0]


class FusedTransformer:
    """A view of a Llama or Qwen model's weights, with a leaner forward pass than its own."""

    def __init__(self, model: Model, combine: Combine = SeparateProjections) -> None:
        self._body, self.head, config = text_decoder(model), output_head(model), text_config(model)
        self.layers = [_layer(each, combine) for each in self._body.layers]
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = config.num_key_value_heads
        self.head_dim: int = self._body.layers[0].self_attn.head_dim
        # A caller may replace these two with compiled versions.
        self.before_attention = FusedLayer.before_attention
        self.after_attention = FusedLayer.after_attention

    def __call__(
        self,
        ids: Tensor,
        positions: Tensor,
        attend: Attend,
        checkpoint_layers: bool = False,
        images: PlacedImages | None = None,
    ) -> Tensor:
        """Returns each token's final hidden state, which the LM head reads."""
        hidden, norm = self._embed(ids), self._body.norm
        if images:
            hidden = images.into(hidden)
        cosines, sines = (
            each[0, :, None] for each in self._body.rotary_emb(hidden, positions[None])
        )
        sines = torch.cat([-sines[..., : self.head_dim // 2], sines[..., self.head_dim // 2 :]], -1)

        def forward_layer(index: int, layer: FusedLayer, hidden: Tensor) -> Tensor:
            attended = attend(index, *self.before_attention(layer, hidden, (cosines, sines)))
            return self.after_attention(layer, hidden, attended)

        def run(index: int, module: Any, hidden: Tensor) -> Tensor:
            # FSDP swaps in different parameter objects while a layer is gathered.
            layer = (
                _layer(module, SeparateProjections) if is_sharded(module) else self.layers[index]
            )
            if not (checkpoint_layers and torch.is_grad_enabled()):
                return forward_layer(index, layer, hidden)
            result: Tensor = checkpoint(forward_layer, index, layer, hidden, use_reentrant=False)
            return result

        with recompute_in_backward():
            for index, module in enumerate(self._body.layers):
                hidden = with_full_weights(module, partial(run, index, module), hidden)
        return rms_norm(hidden, norm.weight, norm.variance_epsilon)

    def attention_blocks(
        self, branches: Iterable[Branch], longest: float = math.inf
    ) -> Iterator[AttentionBlock]:
        """Lays out a tree's attention for the fastest kernel that works here, in blocks of up to
        `longest` queries."""
        like = self._body.embed_tokens.weight
        if has_varlen_attention(like.device, like.dtype, self.heads, self.kv_heads, self.head_dim):
            return varlen_blocks(branches, like.device, longest)
        return attention_blocks(branches, like, longest)

    def _embed(self, ids: Tensor) -> Tensor:
        embedding, table = self._body.embed_tokens, self._body.embed_tokens.weight
        is_tied_on_cpu = table is self.head.weight and table.is_cpu
        if is_tied_on_cpu and table.dtype == torch.float32 and torch.is_grad_enabled():
            # A sparse gradient suffices, because it is added to the head's dense one.
            return functional.embedding(ids, table, embedding.padding_idx, sparse=True)
        hidden: Tensor = embedding(ids)
        return hidden


def _layer(module: Any, combine: Combine) -> FusedLayer:
    def combined(*linears: Any) -> Projections:
        return combine([part for each in linears if (part := projection_of(each))])

    attention, mlp = module.self_attn, module.mlp
    has_norms = hasattr(attention, "q_norm")
    return FusedLayer(
        attention_norm=module.input_layernorm.weight,
        query_key_value=combined(attention.q_proj, attention.k_proj, attention.v_proj),
        head_norms=(attention.q_norm.weight, attention.k_norm.weight) if has_norms else None,
        output=combined(attention.o_proj),
        mlp_norm=module.post_attention_layernorm.weight,
        gate_up=combined(mlp.gate_proj, mlp.up_proj),
        down=combined(mlp.down_proj),
        epsilon=module.input_layernorm.variance_epsilon,
    )


def _apply_rope(heads: Tensor, rotation: Rotation) -> Tensor:
    cosines, signed_sines = rotation
    return torch.addcmul(heads * cosines, heads.roll(heads.shape[-1] // 2, -1), signed_sines)
