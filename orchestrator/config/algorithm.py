"""The algorithm is a preset, any of whose settings a config can override."""

from typing import Any, Literal

from pydantic import (
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from orchestrator.config.section import Fraction, NameOrImportPath, Section
from orchestrator.errors import did_you_mean

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantage": "centered", "aggregation": "fixed"},
    "dapo": {"aggregation": "token_mean", "clip_high": 0.28},
    "gspo": {"ratio": "sequence_mean", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"loss": "cispo", "aggregation": "token_mean"},
    "rloo": {"advantage": "leave_one_out", "ratio": "sequence", "kl_in": "reward"},
}
BUILT_IN = {
    "advantage": ("standardized", "centered", "leave_one_out"),
    "loss": ("ppo", "cispo"),
}


class OverlongPenalty(Section):
    buffer_tokens: PositiveInt
    """The penalty grows from nothing over this many tokens before `rollout.max_new_tokens`."""
    factor: PositiveFloat = 1.0
    """The penalty at the limit."""


class AlgorithmConfig(Section):
    name: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo"] = "grpo"
    advantage: NameOrImportPath = "standardized"
    loss: NameOrImportPath = "ppo"
    ratio: Literal["token", "sequence_mean", "sequence"] = "token"
    """One probability ratio per token, or per rollout with or without length normalisation."""
    aggregation: Literal["sequence_mean", "token_mean", "fixed"] = "sequence_mean"
    clip_low: Fraction | None = None
    clip_high: NonNegativeFloat | None = None
    ratio_cap: PositiveFloat | None = None
    kl_coef: NonNegativeFloat = 0.0
    kl_in: Literal["loss", "reward"] = "loss"
    dynamic_sampling: bool = False
    """Replace the groups whose rewards are all equal."""
    max_sampling_rounds: PositiveInt = 4
    """How many batches dynamic sampling may draw for one step."""
    overlong_penalty: OverlongPenalty | None = None
    mask_truncated: bool = False
    """Keep rollouts that hit a token limit out of the loss (they stay in the baseline)."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        settings = {**PRESETS.get(str(given.get("name")), {}), **given}
        clip, cap = {"clip_low": 0.2, "clip_high": 0.2}, {"ratio_cap": 5.0}
        used, unused = (cap, clip) if settings.get("loss") == "cispo" else (clip, cap)
        if idle := sorted(unused.keys() & given.keys()):
            raise ValueError(f"`{idle[0]}` has no effect on this loss; set `{'` or `'.join(used)}`")
        return used | {key: value for key, value in settings.items() if key not in unused}

    @field_validator("advantage", "loss")
    @classmethod
    def _known(cls, value: str, info: ValidationInfo) -> str:
        choices = BUILT_IN[str(info.field_name)]
        if ":" not in value and value not in choices:
            raise ValueError(f"`{value}` is not built in{did_you_mean(value, choices)}")
        return value
