"""Which path suits which model, by its `config.json`. What is not known to suit is plain."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

Path = Literal["tuned", "padded", "plain"]

TUNED = frozenset({"llama", "qwen2", "qwen3"})
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
# In these, tokens meet only in attention, which obeys the mask and the positions it is given.
# Each is tested against the plain path.
MASKABLE = TUNED | {
    "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "mistral", "mixtral",
    "olmo2", "phi", "phi3", "qwen3_moe", "smollm3",
}  # fmt: skip
# These stretch their rotary positions to the longest sequence in the batch.
BATCH_DEPENDENT_ROPE = ("dynamic", "longrope")
ROPE_KEYS = ("rope_parameters", "rope_scaling")


def path_of(config: Mapping[str, Any]) -> Path:
    family, rope = str(config.get("model_type")), str([config.get(key) for key in ROPE_KEYS])
    if family not in MASKABLE or any(kind in rope for kind in BATCH_DEPENDENT_ROPE):
        return "plain"
    has_window = config.get("use_sliding_window") or "sliding" in str(config.get("layer_types"))
    is_usual = config.get("hidden_act", "silu") == "silu" and not has_window
    return "tuned" if family in TUNED and is_usual else "padded"


def with_adapters(path: Path, targets: Sequence[str]) -> Path:
    are_projections = all(each.rpartition(".")[2] in PROJECTIONS for each in targets)
    return "padded" if path == "tuned" and not are_projections else path
