"""Reward-weighted regression: SFT on replies of mixed quality, where better ones count for more."""

import math

from pydantic import PositiveFloat

from orchestrator.errors import InputError
from orchestrator.stages.sft import SftStage


def weighted_cross_entropy(batch, totals):
    """Gets a micro-batch, with a row for each reply and a column for each of its tokens."""
    weighted = batch.fields["weight"] * batch.logprobs
    # `totals` counts the whole step, so the split into micro-batches cannot change the gradient.
    return -weighted[batch.mask].sum() / totals.tokens, {}


class RewardWeighted(SftStage):
    temperature: PositiveFloat = 1.0
    """The lower it is, the more the best replies dominate."""

    def encode(self, row, renderer):
        reward = row.row.get("reward")
        if not isinstance(reward, int | float) or not 0 <= reward <= 1:
            raise InputError(f"{row.origin}: `reward` must be a number from 0 to 1")
        weight = math.exp((reward - 1) / self.temperature)
        return super().encode(row, renderer).with_fields(weight=weight)

    def loss(self):
        return weighted_cross_entropy
