"""The algorithm is a preset, any of whose settings a config can override."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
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
LIMIT_KEYS = ("clip_low", "clip_high", "ratio_cap")
PRESET_KEYS = ("advantage", "loss", "ratio", "aggregation", "kl_in", *LIMIT_KEYS)
BUILT_IN_FUNCTIONS = {
    "advantage": ("standardized", "centered", "leave_one_out"),
    "loss": ("ppo", "cispo"),
}


class OverlongPenalty(Section):
    """A penalty for replies that near the token limit. Evaluation never has it."""

    buffer_tokens: PositiveInt
    """The penalty grows from nothing over this many tokens before `rollout.max_new_tokens`."""
    factor: PositiveFloat = 1.0
    """The penalty at the limit."""


class AlgorithmConfig(Section):
    """A preset, any of whose settings can be overridden. The defaults shown are `grpo`'s."""

    name: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo"] = "grpo"
    """The preset."""
    advantage: NameOrImportPath = "standardized"
    """`standardized`, `centered`, `leave_one_out`, or the import path of your own."""
    loss: NameOrImportPath = "ppo"
    """`ppo`, `cispo`, or the import path of your own."""
    ratio: Literal["token", "sequence_mean", "sequence"] = "token"
    """One probability ratio per token, or per rollout with or without length normalisation."""
    aggregation: Literal["sequence_mean", "token_mean", "fixed"] = "sequence_mean"
    """How the tokens' losses are averaged."""
    clip_low: Fraction | None = None
    """How far below 1 the ratio of `ppo` is clipped. Left out: the preset's."""
    clip_high: NonNegativeFloat | None = None
    """How far above 1. Left out: the preset's."""
    ratio_cap: PositiveFloat | None = None
    """The largest ratio of `cispo`. Left out: 5."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of the KL to the stage's first weights. Without LoRA it takes a second copy."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Whether the KL is added to the loss or taken from the reward."""
    importance_cap: Annotated[float, Field(ge=1, allow_inf_nan=False)] | None = None
    """Weights each token by how much likelier the trainer finds it than the sampler did, up to
    this. Left out: 2 with `rollout.max_staleness` or vLLM, and otherwise no such weights."""
    dynamic_sampling: bool = False
    """Replace the groups whose rewards are all equal."""
    max_sampling_rounds: PositiveInt = 4
    """How many batches dynamic sampling may draw for one step."""
    overlong_penalty: OverlongPenalty | None = None
    mask_truncated: bool = False
    """Keep rollouts that hit a token limit out of the loss (they stay in the baseline)."""

    @property
    def preset(self) -> dict[str, Any]:
        return PRESETS[self.name]

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        settings = {**PRESETS.get(str(given.get("name")), {}), **given}
        clip, cap = {"clip_low": 0.2, "clip_high": 0.2}, {"ratio_cap": 5.0}
        used, unused = (cap, clip) if settings.get("loss") == "cispo" else (clip, cap)
        return used | {k: v for k, v in settings.items() if k in given or k not in unused}

    @field_validator("advantage", "loss")
    @classmethod
    def _known(cls, value: str, info: ValidationInfo) -> str:
        choices = BUILT_IN_FUNCTIONS[str(info.field_name)]
        if ":" not in value and value not in choices:
            raise ValueError(f"`{value}` is not built in{did_you_mean(value, choices)}")
        return value
