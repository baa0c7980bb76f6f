"""Reads a model's compute path and quantization from its `config.json`, without importing torch."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

ComputePath = Literal["tuned", "general"]
"""`tuned` is the fused forward pass, under the name that `plan.json` gives it. `general` runs the
model's own layers, in batches and trees wherever a comparison at start-up shows that they can."""

FUSED_FAMILIES = frozenset({"llama", "qwen2", "qwen3"})
FUSED_DECODERS = frozenset({"idefics3", "smolvlm"})
"""The multimodal models that take the fused path if their decoder's family does."""
VISION_FAMILIES = FUSED_DECODERS | {
    "gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe",
}  # fmt: skip
"""Those that rlrun can give images to. Any other multimodal model works on text alone."""
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
STACKED_EXPERTS = {
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
    "gate_up_proj": "gate_up_proj",
    "down_proj": "down_proj",
}
"""The tensor that holds each projection of all the experts of a layer."""
TOKEN_TABLE = re.compile(
    r"(^|\.)(embed_tokens|lm_head|wte|embed_in|embed_out|word_embeddings)(\.|$)"
)
"""Matches the names of the embeddings and the output head, and of their tensors."""
LM_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)(\.|$)")
# Beyond `usable_context`, these RoPE types scale with the longest sequence in the batch.
BATCH_DEPENDENT_ROPE = ("dynamic", "longrope")
ROPE_KEYS = ("rope_parameters", "rope_scaling")

BITSANDBYTES_4BIT, MXFP4 = "4-bit bitsandbytes", "mxfp4"
DEQUANTIZED_FROM = "dequantized_from"
"""The key that marks a model whose weights are dequantized values, with an adapter merged in."""


def compute_path(config: Mapping[str, Any]) -> ComputePath:
    if isinstance(decoder := config.get("text_config"), Mapping):
        is_fused = config.get("model_type") in FUSED_DECODERS
        return compute_path({"model_type": "llama", **decoder}) if is_fused else "general"
    family, rope = str(config.get("model_type")), str([config.get(key) for key in ROPE_KEYS])
    if family not in FUSED_FAMILIES or any(kind in rope for kind in BATCH_DEPENDENT_ROPE):
        return "general"
    has_window = config.get("use_sliding_window") or "sliding" in str(config.get("layer_types"))
    is_standard = config.get("hidden_act", "silu") == "silu" and not has_window
    return "tuned" if is_standard else "general"


def usable_context(config: Mapping[str, Any], stated: int | None) -> int | None:
    """The `stated` context, or the original one of a model with long RoPE. Once a sequence exceeds
    that, `transformers` rotates all tokens of the batch differently. A token's logprob would then
    depend on later tokens and on other rollouts, and differ between sampling and training."""
    key, limits = "original_max_position_embeddings", [stated]
    for rope in (config.get(name) for name in ROPE_KEYS):
        for each in (rope, *rope.values()) if isinstance(rope, Mapping) else ():  # by layer type
            if isinstance(each, Mapping) and each.get("rope_type", each.get("type")) == "longrope":
                limits.append(config.get(key) or each.get(key))
    return min((each for each in limits if isinstance(each, int) and each > 0), default=None)


def path_with_adapters(
    path: ComputePath, targets: Sequence[str], saved: Sequence[str] = ()
) -> ComputePath:
    """The fused path supports LoRA only on the attention and MLP projections, and no layers that
    are `saved` with the adapter."""
    are_projections = not saved and all(each.rpartition(".")[2] in PROJECTIONS for each in targets)
    return "general" if path == "tuned" and not are_projections else path


def checkpoint_quantization(config: Mapping[str, Any]) -> str | None:
    """The name of the method that the checkpoint's weights are stored in, if they are quantized."""
    text = config.get("text_config")
    tables = (config, text if isinstance(text, Mapping) else {})
    settings = next(filter(None, (each.get("quantization_config") for each in tables)), None)
    if not isinstance(settings, Mapping):
        return None
    if settings.get("load_in_4bit"):
        return BITSANDBYTES_4BIT
    if settings.get("load_in_8bit"):
        return "8-bit bitsandbytes"
    method = settings.get("quant_method") or "an unnamed method"
    return str(getattr(method, "value", method))
