"""Counts a model's parameters from its `config.json`, without `transformers`.

Norms and biases, which are under a thousandth of a model, are left out. A block that is not known
here is counted as Llama's.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

UNGATED = frozenset(
    {"gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode", "phi", "opt", "bloom", "falcon",
     "starcoder2", "bert", "distilbert", "roberta", "xlm-roberta", "deberta-v2", "electra"}
)  # fmt: skip
GATED_TOWERS = ("pixtral", "gemma4_vision", "qwen2_5_vl")
MAX_LAYERS = 10_000

Config = Mapping[str, Any]


class Linear(NamedTuple):
    name: str
    inputs: int
    outputs: int


def size(config: Config, *names: str) -> int:
    """The first of these keys that holds a size, or 0."""
    values = map(config.get, names)
    return next((value for value in values if type(value) is int and 0 < value < 2**63), 0)


def table(config: Config, name: str) -> Config:
    found = config.get(name)
    return found if isinstance(found, Mapping) else {}


def mlp(hidden: int, width: int, is_gated: bool = True) -> list[Linear]:
    gate = [Linear("gate_proj", hidden, width)] if is_gated else []
    linears = [*gate, Linear("up_proj", hidden, width), Linear("down_proj", width, hidden)]
    return linears if width else []


class Decoder(NamedTuple):
    """A text decoder's config, with the sizes that its blocks usually have."""

    config: Config
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_width: int
    dense_width: int
    """The width of the MLP that every token passes through."""

    def linears(self) -> Counter[Linear]:
        """How many of each linear layer it has, apart from routed experts, routers and the head."""
        mixers = {"linear_attention": self._delta_net, "conv": self._convolution}
        found = Counter[Linear]()
        for index, kind in enumerate(self._kinds()):
            found.update(mixers[kind]() if kind in mixers else self._attention(index, kind))
            found.update(self._mlp(index))
        if width := size(self.config, "hidden_size_per_layer_input"):
            found[Linear("per_layer_input_gate", self.hidden, width)] = self.layers
            found[Linear("per_layer_projection", width, self.hidden)] = self.layers
            found[Linear("per_layer_model_projection", self.hidden, self.layers * width)] = 1
        return found

    def per_layer_embeddings(self) -> int:
        words = size(self.config, "vocab_size_per_layer_input", "vocab_size")
        return words * self.layers * size(self.config, "hidden_size_per_layer_input")

    def _kinds(self) -> list[str]:
        kinds, attending = self.config.get("layer_types"), self.config.get("full_attn_idxs")
        layers = range(self.layers)
        if isinstance(kinds, list) and len(kinds) == self.layers:
            return list(map(str, kinds))
        if isinstance(attending, list):
            return ["full_attention" if n in attending else "conv" for n in layers]
        every = size(self.config, "full_attention_interval") or 1
        return ["linear_attention" if (n + 1) % every else "full_attention" for n in layers]

    def _shares_keys(self, index: int) -> bool:
        return index >= self.layers - size(self.config, "num_kv_shared_layers")

    def _attention(self, index: int, kind: str) -> list[Linear]:
        config, hidden = self.config, self.hidden
        width, kv_heads, projected = self.head_width, self.kv_heads, ["k_proj", "v_proj"]
        if kind == "full_attention":
            width = size(config, "global_head_dim") or width
            if config.get("attention_k_eq_v"):
                kv_heads = size(config, "num_global_key_value_heads") or kv_heads
                projected = ["k_proj"]
        for key in table(config, "per_layer_config"):
            if str(key).lstrip("0") == str(index).lstrip("0"):
                own = table(config["per_layer_config"], key)
                width = size(own, "head_dim") or width
                kv_heads = size(own, "num_key_value_heads") or kv_heads
        family, queries = str(config.get("model_type")), self.heads * width
        has_gate = family.startswith(("qwen3_5", "qwen3_next"))  # it is computed with the queries
        return [
            Linear("q_proj", hidden, queries * (1 + has_gate)),
            *(
                Linear(n, hidden, kv_heads * width)
                for n in projected
                if not self._shares_keys(index)
            ),
            Linear("out_proj" if family.startswith("lfm2") else "o_proj", queries, hidden),
        ]

    def _delta_net(self) -> list[Linear]:
        config, hidden = self.config, self.hidden
        if not (heads := size(config, "linear_num_value_heads")):
            return self._attention(0, "")
        keys = size(config, "linear_num_key_heads") * size(config, "linear_key_head_dim")
        values = heads * size(config, "linear_value_head_dim")
        return [
            Linear("in_proj_qkv", hidden, 2 * keys + values),
            Linear("in_proj_z", hidden, values),
            Linear("in_proj_a", hidden, heads),
            Linear("in_proj_b", hidden, heads),
            Linear("out_proj", values, hidden),
        ]

    def _convolution(self) -> list[Linear]:
        hidden = self.hidden
        return [Linear("in_proj", hidden, 3 * hidden), Linear("out_proj", hidden, hidden)]

    def _mlp(self, index: int) -> list[Linear]:
        family = str(self.config.get("model_type"))
        is_double = bool(self.config.get("use_double_wide_mlp")) and self._shares_keys(index)
        linears = mlp(self.hidden, self.dense_width * (1 + is_double), family not in UNGATED)
        if family != "lfm2":
            return linears
        return [each._replace(name=f"w{n}") for each, n in zip(linears, (1, 3, 2), strict=False)]


def lfm2_width(config: Config) -> int:
    """LFM2 states the width that its MLP would have without a gate."""
    width, step = (
        size(config, "block_ff_dim", "intermediate_size"),
        size(config, "block_multiple_of"),
    )
    if not config.get("block_auto_adjust_ff_dim", True):
        return width
    factor = config.get("block_ffn_dim_multiplier", 1.0)
    if not (isinstance(factor, int | float) and 0 < factor < 100):
        return 2 * width // 3
    return -(-int(factor * (2 * width // 3)) // (step or 256)) * (step or 256)


class VisionTower(NamedTuple):
    """The sizes of a vision tower. They are 0 for a model without one."""

    layers: int = 0
    width: int = 0
    mlp_width: int = 0
    is_gated: bool = False
    patch_side: int = 0
    other_parameters: int = 0
    """Those of its positions, and of the layers that connect it to the decoder."""

    @classmethod
    def of(cls, config: Config, text_width: int) -> Self:
        vision = table(config, "vision_config")
        width = size(vision, "embed_dim", "hidden_size")
        positions = 2 * size(vision, "position_embedding_size") * width  # of rows, and of columns
        merged = width * (size(vision, "spatial_merge_size") or 1) ** 2  # patches make one token
        return cls(
            layers=size(vision, "num_hidden_layers", "depth"),
            width=width,
            mlp_width=size(vision, "intermediate_size") or 4 * width,
            is_gated=str(vision.get("model_type")).startswith(GATED_TOWERS),
            patch_side=size(vision, "patch_size"),
            other_parameters=positions + merged * (merged + text_width),
        )

    @property
    def parameters(self) -> int:
        block = self.width * (4 * self.width + (2 + self.is_gated) * self.mlp_width)
        return self.layers * block + self.other_parameters

    def lora_parameters(self, rank: int) -> int:
        block = 8 * self.width + (2 + self.is_gated) * (self.width + self.mlp_width)
        return rank * self.layers * block


def tower_parameters(config: Config, text_width: int) -> int:
    """An estimate for a multimodal model's towers, with the layers that connect them."""
    count, audio = VisionTower.of(config, text_width).parameters, table(config, "audio_config")
    width = size(audio, "hidden_size", "d_model")
    # A conformer's block has two MLPs and a convolution beside its attention.
    block = (24 if "conv_kernel_size" in audio else 12) * width * width
    return count + size(audio, "num_hidden_layers", "encoder_layers") * block + width * text_width
