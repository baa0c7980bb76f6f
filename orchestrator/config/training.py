"""The `[training]` table."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from orchestrator.config.section import Fraction, Section
from orchestrator.config.traits import Trait

DEFAULT_MICRO_BATCH_TOKENS = {"cpu": 1152, "gpu": 2048}
OFFLOAD_BUCKET_PARAMETERS = 2**26
"""An offloaded optimizer has the state of this many on the GPU at once, or of one larger tensor."""
ALTERNATIVES = {"steps": "epochs", "warmup_steps": "warmup_ratio"}
"""Pairs of keys that say the same thing in two ways, so that setting one replaces the other."""

Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainingConfig(Section):
    """The optimizer, its schedule, and checkpoints."""

    steps: Annotated[PositiveInt, Trait.LENGTH] = 20
    """How many batches to train on. A batch is of rollouts, or of rows in an `sft` stage."""
    epochs: Annotated[float | None, Field(gt=0, le=1_000_000), Trait.LENGTH] = None
    """In place of `steps`: how many passes to make over the training tasks, or over the rows of an
    `sft` stage. It may be a fraction, and is rounded up to whole steps."""
    learning_rate: NonNegativeFloat = 1e-5
    """AdamW's peak learning rate. Large models need less, and LoRA needs several times more."""
    warmup_steps: NonNegativeInt = 0
    """The learning rate rises linearly over this many steps."""
    warmup_ratio: Fraction | None = None
    """In place of `warmup_steps`: the share of the steps that warm up, rounded up."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate decays after the warmup."""
    updates_per_step: Annotated[PositiveInt, Trait.RL_ONLY] = 1
    """How many minibatches a batch is split into, each with its own optimizer update. It must
    divide the batch. With `gspo` the default is 4."""
    micro_batch_tokens: PositiveInt | None = None
    """The most tokens in one forward pass; a longer rollout gets a pass to itself. It affects
    memory and speed, but not the gradient. Default: up to 1,152 on a CPU and 16,384 on a GPU, or
    1.5 times the longest rollout if that is more. On a GPU it is at most what the memory allows."""
    gradient_checkpointing: bool = False
    """Saves memory by recomputing each layer's activations in the backward pass."""
    optimizer: Annotated[Literal["adamw", "adamw_8bit"], Trait.FIXED_ONCE_BEGUN] = "adamw"
    """`adamw_8bit` keeps the moments in 8 bits, which saves 6 bytes a parameter. It needs the
    `quantization` extra, and a trainer of one rank."""
    offload_optimizer: Annotated[bool | None, Trait.OPERATIONAL] = None
    """Keeps the optimizer's state in host memory, and passes it through the GPU for each update. It
    affects memory and speed, but not the result. Default: only if the run would not fit without it,
    or if it gives a colocated sampler much more room."""
    max_grad_norm: NonNegativeFloat = 1.0
    """The gradient's norm is clipped to this. 0 turns clipping off."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay. It applies to matrices only, not to biases or norms."""
    adam_beta1: Beta = 0.9
    """The decay rate of AdamW's first moment."""
    adam_beta2: Beta = 0.99
    """The decay rate of AdamW's second moment."""
    checkpoint_every: Annotated[PositiveInt | None, Trait.OPERATIONAL] = None
    """Saves a checkpoint every this many steps. Default: every 10 minutes. One is also saved when a
    stage ends or is stopped."""
    keep_checkpoints: Annotated[PositiveInt, Trait.OPERATIONAL] = 2
    """How many of a stage's newest checkpoints are kept, in addition to its best by held-out reward
    and its best by validation loss."""
    profile_step: Annotated[PositiveInt | None, Trait.OPERATIONAL] = None
    """Profiles this step, and writes its trace and a table of the most expensive operators to the
    run's `logs/`. It slows that step down, but changes no result."""

    def scheduled(self, steps: int) -> Self:
        """The settings for a stage whose steps have been counted, with its warm-up in steps."""
        ratio = self.warmup_ratio
        warmup = self.warmup_steps if ratio is None else whole_steps(ratio * steps)
        in_steps = {"steps": steps, "warmup_steps": warmup}
        return self.model_copy(update=in_steps | dict.fromkeys(ALTERNATIVES.values()))

    @model_serializer(mode="wrap")
    def _without_unused_defaults(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A saved config must not have both keys of a pair."""
        unused = [key for key, other in ALTERNATIVES.items() if getattr(self, other) is not None]
        return {key: value for key, value in handler(self).items() if key not in unused}


def whole_steps(steps: float) -> int:
    """Rounds up, but not for the error of a product such as 0.07 x 100."""
    return max(math.ceil(round(steps, 6)), int(steps > 0))
