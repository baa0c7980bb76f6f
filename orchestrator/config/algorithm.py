"""The `[algorithm]` table: a preset, any of whose settings a config can override."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from orchestrator.config.section import (
    Deferred,
    Fraction,
    NameOrImportPath,
    Section,
    Text,
    TrainedModelSource,
)
from orchestrator.errors import did_you_mean
from orchestrator.wording import counted

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantage": "centered", "aggregation": "fixed"},
    "dapo": {"aggregation": "token_mean", "clip_high": 0.28},
    "gspo": {"ratio": "sequence_mean", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"loss": "cispo", "aggregation": "token_mean"},
    "rloo": {"advantage": "leave_one_out", "ratio": "sequence", "kl_in": "reward"},
    "ppo": {
        "advantage": "gae",
        "aggregation": "token_mean",
        "kl_in": "reward",
        "credit": "turn",
        "critic": {},
    },
}
PREFERENCE_LOSSES = {"dpo": "sigmoid", "ipo": "ipo", "simpo": "simpo"}
LIMIT_KEYS = ("clip_low", "clip_high", "dual_clip", "ratio_cap")
PRESET_KEYS = ("advantage", "loss", "ratio", "aggregation", "kl_in", "critic", *LIMIT_KEYS)
BUILT_IN_FUNCTIONS = {
    "advantage": ("standardized", "centered", "leave_one_out", "gae"),
    "loss": ("ppo", "cispo"),
}


class OverlongPenalty(Section):
    """A penalty for replies that come close to the token limit. It is never applied in
    evaluation."""

    buffer_tokens: PositiveInt
    """The penalty rises linearly from 0 over this many tokens before `rollout.max_new_tokens`."""
    factor: PositiveFloat = 1.0
    """The penalty for a reply that reaches the limit."""


class CriticConfig(Section):
    """The critic of `ppo`, a second model that predicts the reward still to come at each token. It
    takes its other settings from `[model]` and `[training]`."""

    model: TrainedModelSource | None = None
    """What it starts from: a hub id, a folder or `stage:NAME`. That is a language model, or a
    reward model, with the policy's vocabulary. Default: the policy's weights, with a new head."""
    revision: Text | None = None
    """A branch, tag or commit of `model` on the hub. The config saved with a run pins the
    commit."""
    learning_rate: NonNegativeFloat | None = None
    """Its peak learning rate. Default: `training.learning_rate`."""
    warmup_steps: NonNegativeInt = 0
    """For this many of the stage's steps, only the critic is trained."""
    gamma: Fraction = 1.0
    """A later reward is multiplied by this for each sampled token in between."""
    gae_lambda: Fraction = 1.0
    """At 1, a token's advantage is the reward that followed minus its value. A lower number relies
    more on later values, which has less noise and more bias. 0.95 suits short replies."""
    value_clip: PositiveFloat = 0.2
    """Within a step, a value gains nothing by moving further than this, in units of reward. It
    matters only if `training.updates_per_step` is above 1."""

    def why_too_short(self, steps: int) -> str | None:
        """What is wrong with `warmup_steps` in a stage of this many steps."""
        if self.warmup_steps < steps:
            return None
        return f"leaves none of the stage's {counted(steps, 'step')} to the policy; lower it"


class AlgorithmConfig(Section):
    """The RL algorithm: a preset, any of whose settings can be overridden. The defaults shown are
    those of `grpo`."""

    name: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "ppo"] = "grpo"
    """The preset."""
    advantage: NameOrImportPath = "standardized"
    """How a group's rewards become advantages: `standardized`, `centered`, `leave_one_out`, or the
    import path of your own function. With `ppo` it is `gae`, from the critic."""
    credit: Literal["episode", "turn"] = "episode"
    """What a token answers for: its episode's whole reward, or (`turn`) only the rewards from its
    turn on. With `ppo` the default is `turn`."""
    discount: Fraction = 1.0
    """With `credit = "turn"`, a later reward is multiplied by this for each turn in between. 0
    leaves a turn only its own reward."""
    normalize_graders: bool = False
    """Standardizes each grader's scores within the group before they are weighted and added up,
    as in GDPO."""
    loss: NameOrImportPath = "ppo"
    """The policy loss: `ppo`, `cispo`, or the import path of your own function."""
    ratio: Literal["token", "sequence_mean", "sequence"] = "token"
    """The probability ratio: one per token, or one per rollout with (`sequence_mean`) or without
    (`sequence`) length normalization."""
    aggregation: Literal["sequence_mean", "token_mean", "fixed"] = "sequence_mean"
    """How the per-token losses are averaged: within each rollout first, over all tokens, or with a
    fixed divisor."""
    clip_low: Fraction | None = None
    """`ppo` clips the ratio at 1 minus this. Default: the preset's."""
    clip_high: NonNegativeFloat | None = None
    """`ppo` clips the ratio at 1 plus this. Default: the preset's."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """`ppo` also clips the ratio at this where the advantage is negative. 3 is usual."""
    ratio_cap: PositiveFloat | None = None
    """`cispo` caps the ratio at this. Default: 5."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of the KL penalty against the weights that the stage started from. Without LoRA,
    it needs a second copy of the model."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Whether the KL penalty is added to the loss or subtracted from the reward."""
    kl_bias_correction: bool = True
    """Multiplies the loss's KL term by each token's ratio, so that its gradient is the KL's.
    `false` gives the plain k3 estimator of the GRPO paper."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of a bonus for the mean entropy of the policy's whole distribution over each
    token. 0.001 is usual."""
    importance_cap: Annotated[float, Field(ge=1, allow_inf_nan=False)] | Literal[False] | None = (
        None
    )
    """Truncated importance sampling: each token is weighted by the trainer's probability over the
    sampler's, up to this. `false` turns it off. Default: 2 on a GPU, with vLLM or with
    `rollout.max_staleness`, unless `importance_mask_above` is set; otherwise off."""
    importance_mask_below: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Masked importance sampling: a token whose weight is below this gets the weight 0. 0.5 is
    usual."""
    importance_mask_above: Annotated[float, Field(gt=1, allow_inf_nan=False)] | None = None
    """A token whose weight is above this, before any cap, gets the weight 0. 5 is usual."""
    dynamic_sampling: bool = False
    """Replaces groups without signal, such as those whose rewards are all equal, with newly sampled
    ones."""
    max_sampling_rounds: PositiveInt = 4
    """The most batches that dynamic sampling may draw for one step."""
    critic: Deferred[CriticConfig] | None = None
    overlong_penalty: OverlongPenalty | None = None
    mask_truncated: bool = False
    """Leaves rollouts that hit a token limit out of the loss. They still count in their group's
    baseline."""
    shuffle_rewards: bool = False
    """Makes the run a control: training sees the rewards shuffled within each group, so it has no
    reward to follow. Saved rollouts, curves and evaluations keep the true rewards."""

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

    @field_validator("name", mode="before")
    @classmethod
    def _is_preset(cls, name: Any) -> Any:
        """The names of methods differ by a letter, as `dpo` and `dapo` do, so only one with the
        same letters is taken to be misspelt."""
        if not isinstance(name, str) or name in PRESETS:
            return name
        if name.casefold() in PREFERENCE_LOSSES:
            loss = PREFERENCE_LOSSES[name.casefold()]
            raise ValueError(
                f"`{name}` trains on preference pairs, and is no RL preset; add a [[stages]] table "
                f'with kind = "dpo", loss = "{loss}" and your `data`'
            )
        meant = next((each for each in PRESETS if _letters(each) == _letters(name)), None)
        fix = f"did you mean `{meant}`?" if meant else f"choose from {', '.join(PRESETS)}"
        raise ValueError(f"`{name:.80}` is not known as an RL preset; {fix}")

    @field_validator("advantage", "loss")
    @classmethod
    def _known(cls, value: str, info: ValidationInfo) -> str:
        choices = BUILT_IN_FUNCTIONS[str(info.field_name)]
        if ":" not in value and value not in choices:
            raise ValueError(f"`{value}` is not built in{did_you_mean(value, choices)}")
        return value


def _letters(name: str) -> list[str]:
    return sorted(filter(str.isalnum, name.casefold()))
