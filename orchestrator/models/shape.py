"""Reads a model's sizes from its `config.json`, without `transformers`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from orchestrator.models.families import ComputePath, compute_path

UNGATED = frozenset(
    {"gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode", "phi", "opt", "bloom", "falcon",
     "starcoder2"}
)  # fmt: skip
TIED_BY_DEFAULT = ("gpt2", "gpt_bigcode", "gemma", "opt", "bloom", "starcoder", "cohere", "smollm")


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

    @property
    def layer_parameters(self) -> int:
        return sum(inputs * outputs * count for inputs, outputs, count in self._linears().values())

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def parameters(self) -> int:
        embeddings = self.embedding_parameters * (1 if self.is_tied else 2)
        return self.layers * self.layer_parameters + embeddings

    def lora_parameters(self, rank: int, targets: tuple[str, ...] | None) -> int:
        """If a target is not one of Llama's layer names, every linear layer is counted."""
        linears = self._linears()
        names = {target.rpartition(".")[2] for target in targets or ()}
        chosen = names if names and names <= linears.keys() else linears
        sizes = (linears[name] for name in chosen)
        return self.layers * rank * sum((i + o) * count for i, o, count in sizes)

    def _linears(self) -> dict[str, tuple[int, int, int]]:
        """For each linear layer in a block: its inputs, its outputs, and how many there are."""
        return {
            "q_proj": (self.hidden, self.query_width, 1),
            "k_proj": (self.hidden, self.kv_width, 1),
            "v_proj": (self.hidden, self.kv_width, 1),
            "o_proj": (self.query_width, self.hidden, 1),
            "gate_proj": (self.hidden, self.mlp_width, self.experts * self.is_gated),
            "up_proj": (self.hidden, self.mlp_width, self.experts),
            "down_proj": (self.mlp_width, self.hidden, self.experts),
        }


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
        )

    def _size(self, *names: str) -> int | None:
        values = map(self._config.get, names)
        return next((value for value in values if type(value) is int and 0 < value < 2**63), None)
