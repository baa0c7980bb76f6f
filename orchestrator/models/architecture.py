"""Which fast paths suit which model. Whatever is not known to suit takes the plain path."""

import inspect
import math
from typing import Any

from peft import PeftModel

from orchestrator.models.loading import Model

# In these, tokens meet only in attention, which obeys the mask and the positions it is given.
# Each is tested against the plain path.
MASKABLE = frozenset(
    {
        "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral",
        "mixtral", "olmo2", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3",
    }
)  # fmt: skip
# These stretch their rotary positions to the longest sequence in the batch.
BATCH_DEPENDENT_ROPE = ("dynamic", "longrope")


def is_maskable(model: Model) -> bool:
    """Whether padding and packing leave each sequence's result as it would be alone."""
    config: Any = model.config
    rope = str(getattr(config, "rope_parameters", None))
    return config.model_type in MASKABLE and not any(kind in rope for kind in BATCH_DEPENDENT_ROPE)


def longest_packable(model: Model) -> float:
    """The longest sequence that may be packed: a custom mask replaces the sliding window."""
    if not is_maskable(model):
        return 0
    return getattr(model.config, "sliding_window", None) or math.inf


def can_select_logits(model: Model) -> bool:
    inner = model.get_base_model() if isinstance(model, PeftModel) else model
    return "logits_to_keep" in inspect.signature(inner.forward).parameters
