"""Reads a model's sizes from its `config.json`, without `transformers`."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from orchestrator.models.families import (
    BITSANDBYTES_4BIT,
    STACKED_EXPERTS,
    TOKEN_TABLE,
    ComputePath,
    checkpoint_quantization,
    compute_path,
    usable_context,
)
from orchestrator.models.parameter_counts import (
    MAX_LAYERS,
    UNGATED,
    Decoder,
    Linear,
    VisionTower,
    lfm2_width,
    size,
    table,
    tower_parameters,
)

TIED_BY_DEFAULT = (
    "gpt2", "gpt_bigcode", "gemma", "opt", "bloom", "starcoder", "cohere", "smollm", "lfm2"
)  # fmt: skip
TABLES = frozenset({"embed_tokens", "lm_head"})
# The published files of these families leave out the sizes that transformers has by default.
OMITTED_SIZES = {
    "gemma3_text": {
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
    }
}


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
    recurrent_width: int = 0
    """The width of the values in a layer of linear attention."""
    recurrent_state: int = 0
    """The numbers that all layers of linear attention or Mamba 2 hold for one sequence."""
    window: int | None = None
    widening: float = 1
    """How many times wider than stated the heads or the MLP of some layers are, as in Gemma 4."""
    is_4bit: bool = False
    """Whether the checkpoint's linear layers are stored in 4 bits."""

    linears: tuple[tuple[Linear, int], ...] = ()
    """The decoder's linear layers, each with how many there are, apart from the routed experts."""
    per_layer_embeddings: int = 0
    """The parameters of the embeddings that are added in each layer."""
    tower_parameters: int = 0
    """Those for images and sound, which are frozen by default."""
    vision: VisionTower = VisionTower()

    @property
    def layer_parameters(self) -> int:
        """Those of an average layer."""
        expert = sum(each.inputs * each.outputs for each in self._expert())
        router = self.hidden * bool(expert)
        return self.linear_parameters // self.layers + self.experts * (expert + router)

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def text_parameters(self) -> int:
        """Those that full training changes."""
        embeddings = self.embedding_parameters * (1 if self.is_tied else 2)
        return self.layers * self.layer_parameters + embeddings + self.per_layer_embeddings

    @property
    def parameters(self) -> int:
        return self.text_parameters + self.tower_parameters

    @property
    def linear_parameters(self) -> int:
        """Those of the decoder that can be quantized, which leaves out embeddings and routed
        experts."""
        return sum(count * each.inputs * each.outputs for each, count in self.linears)

    @property
    def largest_linear(self) -> int:
        return max((each.inputs * each.outputs for each, _ in self.linears), default=0)

    @property
    def largest_tensor(self) -> int:
        stacked = (self.experts * each.inputs * each.outputs for each in self._expert())
        tables = self.embedding_parameters, self.per_layer_embeddings
        return max(*tables, self.largest_linear, *stacked)

    def lora_parameters(self, rank: int, targets: tuple[str, ...] | None) -> int:
        """Routed experts get an adapter only if they are named. A name that is not known here is
        counted as the default targets."""
        own = {each.name for each, _ in self.linears}
        names = {target.rpartition(".")[2] for target in targets or ()}
        tables = len(names & TABLES) * (self.vocabulary + self.hidden)
        # In a text model, peft also gives a shared expert's names to the routed ones.
        stacked = {
            STACKED_EXPERTS.get(n) for n in (names - own if self.tower_parameters else names)
        }
        if not names or not names <= {*own, *STACKED_EXPERTS, *TABLES}:
            names, stacked = own, set()
        chosen = [(each, count) for each, count in self.linears if each.name in names]
        chosen += [(e, self.layers * self.experts) for e in self._expert() if e.name in stacked]
        return rank * (sum(count * (each.inputs + each.outputs) for each, count in chosen) + tables)

    def saved_parameters(self, modules: tuple[str, ...]) -> int:
        """Those of the modules that an adapter holds whole. A tied head gets its own copy."""
        names = {module.rpartition(".")[2] for module in modules}
        linears = (n * each.inputs * each.outputs for each, n in self.linears if each.name in names)
        per_layer = self.per_layer_embeddings * ("embed_tokens_per_layer" in names)
        tables = sum(bool(TOKEN_TABLE.search(name)) for name in names)
        return tables * self.embedding_parameters + per_layer + sum(linears)

    def _expert(self) -> list[Linear]:
        """A routed expert, whose gate and up projections are stored together."""
        up = Linear("gate_up_proj", self.hidden, (1 + self.is_gated) * self.mlp_width)
        return [up, Linear("down_proj", self.mlp_width, self.hidden)] if self.experts > 1 else []


class Architecture:
    """A model's `config.json`. A size that the file leaves to a default in `transformers` is
    unknown here."""

    _shapes: ClassVar[dict[str, ModelShape | None]] = {}
    """Counting every layer again for each trial of a sweep would take a sixth of its validation."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        values = {**config, **table(config, "text_config")}
        if "tie_word_embeddings" in config:  # transformers ties by the outer config
            values["tie_word_embeddings"] = config["tie_word_embeddings"]
        self._config = OMITTED_SIZES.get(str(values.get("model_type")), {}) | values
        self._path = compute_path(config)

    @property
    def context(self) -> int | None:
        return usable_context(self._config, self._size("max_position_embeddings", "n_positions"))

    @property
    def heads(self) -> int | None:
        return self._size("num_attention_heads", "n_head", "num_heads", "n_heads")

    @property
    def kv_heads(self) -> int | None:
        return self._size("num_key_value_heads", "num_kv_heads") or self.heads

    @property
    def shape(self) -> ModelShape | None:
        if (key := repr((self._path, self._config))) not in self._shapes:
            self._shapes[key] = self._read_shape()
        return self._shapes[key]

    def _read_shape(self) -> ModelShape | None:
        layers = self._size("num_hidden_layers", "n_layer", "num_layers", "n_layers")
        hidden, vocabulary = self._size("hidden_size", "n_embd", "dim"), self._size("vocab_size")
        if not (layers and hidden and vocabulary and self.heads and self.kv_heads):
            return None
        if layers > MAX_LAYERS:
            return None
        family = str(self._config.get("model_type"))
        head_width = self._size("head_dim") or hidden // self.heads
        mlp = self._size("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim")
        mlp = lfm2_width(self._config) if family == "lfm2" else mlp
        shared = self._size("shared_expert_intermediate_size", "shared_intermediate_size")
        shared = shared or (self._size("n_shared_experts") or 0) * (mlp or 0)
        if self._config.get("enable_moe_block"):  # Gemma 4 keeps its dense MLP beside the experts
            shared = self._size("intermediate_size") or 0
        experts = self._size("num_experts", "num_local_experts", "n_routed_experts") or 1
        dense = shared if experts > 1 else mlp or 4 * hidden
        decoder = Decoder(
            self._config, layers, hidden, self.heads, self.kv_heads, head_width, dense
        )
        is_tied = self._config.get("tie_embedding", family.startswith(TIED_BY_DEFAULT))
        return ModelShape(
            layers=layers,
            hidden=hidden,
            query_width=self.heads * head_width,
            kv_width=self.kv_heads * head_width,
            mlp_width=mlp or 4 * hidden,
            experts=experts,
            active_experts=self._size("num_experts_per_tok", "top_k_experts") or 1,
            is_gated=family not in UNGATED,
            vocabulary=vocabulary,
            recurrent_width=(self._size("linear_num_value_heads") or 0)
            * (self._size("linear_value_head_dim") or 0),
            recurrent_state=self._recurrent_state(layers),
            window=self._size("sliding_window"),
            widening=self._widening(head_width),
            is_tied=bool(self._config.get("tie_word_embeddings", is_tied)),
            path=self._path,
            shared_width=shared,
            is_4bit=checkpoint_quantization(self._config) == BITSANDBYTES_4BIT,
            linears=tuple(decoder.linears().items()),
            per_layer_embeddings=decoder.per_layer_embeddings(),
            tower_parameters=tower_parameters(self._config, hidden),
            vision=VisionTower.of(self._config, hidden),
        )

    def _recurrent_state(self, layers: int) -> int:
        heads = size(self._config, "linear_num_value_heads", "mamba_n_heads", "mamba_num_heads")
        values = size(self._config, "linear_value_head_dim", "mamba_d_head", "mamba_head_dim")
        keys = size(self._config, "linear_key_head_dim", "mamba_d_state", "ssm_state_size")
        kinds = self._config.get("layer_types")
        attending = kinds.count("full_attention") if isinstance(kinds, list) else 0
        return max(layers - attending, 0) * heads * values * keys

    def _widening(self, head_width: int) -> float:
        layers = self._config.get("per_layer_config")
        own = layers.values() if isinstance(layers, Mapping) else ()
        heads = [Architecture(each)._size("head_dim") for each in own if isinstance(each, Mapping)]
        widest = max(each or 0 for each in (*heads, self._size("global_head_dim")))
        return max(widest / head_width, 2 if self._config.get("use_double_wide_mlp") else 1)

    def _size(self, *names: str) -> int | None:
        return size(self._config, *names) or None
