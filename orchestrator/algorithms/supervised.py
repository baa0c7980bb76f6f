"""The validation loss of supervised fine-tuning, whose training loss is `cross_entropy`."""

from collections.abc import Sequence

import torch

from orchestrator.training.datum import Datum, finite_or_none
from orchestrator.training.trainer import Trainer

VALIDATION_BATCH_SIZE = 256


async def validation_loss(policy: Trainer, data: Sequence[Datum]) -> float | None:
    """Returns the mean cross-entropy over all trained tokens, or None if there are none."""
    total, tokens = 0.0, 0
    for start in range(0, len(data), VALIDATION_BATCH_SIZE):
        outputs = await policy.forward(data[start : start + VALIDATION_BATCH_SIZE])
        logprobs = torch.tensor([value for output in outputs for value in output.logprobs])
        total -= float(logprobs.sum())
        tokens += len(logprobs)
    return finite_or_none(total / tokens) if tokens else None
