"""Reads a model's sizes from its `config.json`, without `transformers`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from orchestrator.models.families import (
    BITSANDBYTES_4BIT,
    PROJECTIONS,
    ComputePath,
    checkpoint_quantization,
    compute_path,
)

UNGATED = frozenset(
    {"gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode", "phi", "opt", "bloom", "falcon",
     "starcoder2"}
)  # fmt: skip
TIED_BY_DEFAULT = ("gpt2", "gpt_bigcode", "gemma", "opt", "bloom", "starcoder", "cohere", "smollm")
TABLES = frozenset({"embed_tokens", "lm_head"})

Linears = dict[str, tuple[int, int]]
"""The inputs and outputs of each linear layer, by its name."""


class ModelShape(NamedTuple):
    layers: int
    hidden: int
    query_width: int
    kv_width: int
    mlp_width: int
    """In a mixture of experts, the width of one expert."""
    experts: int
    active_experts: int
    is_gated: bool
    vocabulary: int
    is_tied: bool
    path: ComputePath
    shared_width: int = 0
    """In a mixture of experts, the width of the MLP that every token passes through."""
    is_4bit: bool = False
    """Whether the checkpoint's linear layers are stored in 4 bits."""

    @property
    def layer_parameters(self) -> int:
        return _parameters(self._linears()) + self.experts * _parameters(self._expert())

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def parameters(self) -> int:
        embeddings = self.embedding_parameters * (1 if self.is_tied else 2)
        return self.layers * self.layer_parameters + embeddings

    @property
    def linear_parameters(self) -> int:
        """Those that can be quantized, which leaves out embeddings and routed experts."""
        return self.layers * _parameters(self._linears())

    @property
    def largest_linear(self) -> int:
        return max(inputs * outputs for inputs, outputs in self._linears().values())

    @property
    def largest_tensor(self) -> int:
        """A layer's routed experts are stacked, with their gate and up projections together."""
        stacked = self.experts * 2 * self.hidden * self.mlp_width * bool(self._expert())
        return max(self.embedding_parameters, self.largest_linear, stacked)

    def lora_parameters(self, rank: int, targets: tuple[str, ...] | None) -> int:
        """Routed experts get an adapter only if they are named. A name that Llama does not have is
        counted as the default targets."""
        linears, expert = self._linears(), self._expert()
        names = {target.rpartition(".")[2] for target in targets or ()}
        tables = len(names & TABLES) * (self.vocabulary + self.hidden)
        if not names or not names <= {*PROJECTIONS, *TABLES}:
            names, expert = set(linears), {}
        per_layer = sum(sum(linears.get(name, ())) for name in names)
        per_layer += self.experts * sum(sum(expert.get(name, ())) for name in names)
        return rank * (self.layers * per_layer + tables)

    def _linears(self) -> Linears:
        """The linear layers of a block, apart from routed experts."""
        return self._mlp(self.shared_width if self.experts > 1 else self.mlp_width) | {
            "q_proj": (self.hidden, self.query_width),
            "k_proj": (self.hidden, self.kv_width),
            "v_proj": (self.hidden, self.kv_width),
            "o_proj": (self.query_width, self.hidden),
        }

    def _expert(self) -> Linears:
        return self._mlp(self.mlp_width if self.experts > 1 else 0)

    def _mlp(self, width: int) -> Linears:
        if not width:
            return {}
        gate = {"gate_proj": (self.hidden, width)} if self.is_gated else {}
        return gate | {"up_proj": (self.hidden, width), "down_proj": (width, self.hidden)}


def _parameters(linears: Linears) -> int:
    return sum(inputs * outputs for inputs, outputs in linears.values())


class Architecture:
    """A model's `config.json`. A size that the file leaves to a default in `transformers` is
    unknown here."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        text = config.get("text_config")
        self._config = {**config, **text} if isinstance(text, dict) else config

    @property
    def context(self) -> int | None:
        return self._size("max_position_embeddings", "n_positions")

    @property
    def heads(self) -> int | None:
        return self._size("num_attention_heads", "n_head", "num_heads")

    @property
    def kv_heads(self) -> int | None:
        return self._size("num_key_value_heads", "num_kv_heads") or self.heads

    @property
    def shape(self) -> ModelShape | None:
        layers = self._size("num_hidden_layers", "n_layer", "num_layers")
        hidden, vocabulary = self._size("hidden_size", "n_embd"), self._size("vocab_size")
        if not (layers and hidden and vocabulary and self.heads and self.kv_heads):
            return None
        family = str(self._config.get("model_type"))
        head_width = self._size("head_dim") or hidden // self.heads
        mlp = self._size("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim")
        shared = self._size("shared_expert_intermediate_size", "shared_intermediate_size")
        return ModelShape(
            layers=layers,
            hidden=hidden,
            query_width=self.heads * head_width,
            kv_width=self.kv_heads * head_width,
            mlp_width=mlp or 4 * hidden,
            experts=self._size("num_experts", "num_local_experts", "n_routed_experts") or 1,
            active_experts=self._size("num_experts_per_tok") or 1,
            is_gated=family not in UNGATED,
            vocabulary=vocabulary,
            is_tied=bool(
                self._config.get("tie_word_embeddings", family.startswith(TIED_BY_DEFAULT))
            ),
            path=compute_path(self._config),
            shared_width=shared or (self._size("n_shared_experts") or 0) * (mlp or 0),
            is_4bit=checkpoint_quantization(self._config) == BITSANDBYTES_4BIT,
        )

    def _size(self, *names: str) -> int | None:
        values = map(self._config.get, names)
        return next((value for value in values if type(value) is int and 0 < value < 2**63), None)
