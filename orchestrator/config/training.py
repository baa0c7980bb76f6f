from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from orchestrator.config.section import Section
from orchestrator.config.traits import Trait

DEFAULT_MICRO_BATCH_TOKENS = {"cpu": 768, "cuda": 2048}

Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainingConfig(Section):
    """The optimiser and its schedule."""

    steps: PositiveInt = 20
    """Batches of rollouts, or of rows in an `sft` stage."""
    learning_rate: NonNegativeFloat = 1e-5
    """For AdamW. Large models want less, and LoRA several times more."""
    warmup_steps: NonNegativeInt = 0
    """The rate rises linearly over these."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate falls after the warm-up."""
    updates_per_step: Annotated[PositiveInt, Trait.RL_ONLY] = 1
    """Minibatches in a batch, each with an update. It must divide the batch. Left out: 1, and 4
    for `gspo`."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in a forward pass; a longer rollout goes alone. It changes memory and speed, never
    the gradient. Left out: 768 on a CPU and 2,048 on a GPU, or 1.5 times the longest rollout."""
    gradient_checkpointing: bool = False
    """Saves memory by running each layer twice."""
    max_grad_norm: NonNegativeFloat = 1.0
    """A longer gradient is scaled down to this. 0 turns clipping off."""
    weight_decay: NonNegativeFloat = 0.0
    """On matrices only."""
    adam_beta1: Beta = 0.9
    """The decay of AdamW's mean gradient."""
    adam_beta2: Beta = 0.99
    """The decay of AdamW's mean squared gradient."""
    checkpoint_every: Annotated[PositiveInt | None, Trait.OPERATIONAL] = None
    """Steps between checkpoints. Left out: one every 10 minutes. There is also one at a stage's
    end, and when it is stopped."""
    keep_checkpoints: Annotated[PositiveInt, Trait.OPERATIONAL] = 2
    """How many of a stage's newest are kept, besides its best."""
    profile_step: Annotated[PositiveInt | None, Trait.OPERATIONAL] = None
    """Writes a trace of this step and a table of its costliest operators to the run's `logs/`.
    It slows that step down, and changes no result."""
