from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from orchestrator.config.section import Section

Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainingConfig(Section):
    steps: PositiveInt = 20
    learning_rate: NonNegativeFloat = 1e-5
    warmup_steps: NonNegativeInt = 0
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate falls after the warm-up."""
    updates_per_step: PositiveInt = 1
    """Minibatches per rollout batch. Left out: 1, and 4 for gspo."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in one forward pass. It changes memory and speed, never the gradient.
    Left out: chosen from the device and the length of the rollouts."""
    gradient_checkpointing: bool = False
    max_grad_norm: NonNegativeFloat = 1.0
    """0 turns clipping off."""
    weight_decay: NonNegativeFloat = 0.0
    adam_beta1: Beta = 0.9
    adam_beta2: Beta = 0.99
    checkpoint_every: PositiveInt | None = None
    keep_checkpoints: PositiveInt = 2

    @model_validator(mode="after")
    def _warmup_ends(self) -> Self:
        if self.warmup_steps > self.steps:
            raise ValueError(
                f"`warmup_steps` ({self.warmup_steps}) is more than `steps` ({self.steps})"
            )
        return self
