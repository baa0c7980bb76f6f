"""The reference model in processes of its own."""

from collections.abc import Sequence

import torch

from orchestrator.records import Group
from orchestrator.training import distributed
from orchestrator.training.fsdp import hold
from orchestrator.training.minibatches import comparable, minibatches
from orchestrator.training.reference import HeldReference, Scores
from orchestrator.training.spec import TrainerSpec


class Scorer:
    def __init__(self, recipe: TrainerSpec, device: torch.device) -> None:
        self._config = recipe.config
        self._reference = HeldReference(hold(recipe, device, is_frozen=True).model, recipe.config)

    def score(self, groups: Sequence[Group]) -> Scores:
        """What the trainer will ask for, in its batches, so that the two round alike."""
        batches = comparable(groups)
        if self._config.algorithm.kl_in == "loss":
            batches = minibatches(batches, self._config)
        scores = distributed.scored_together(self._reference.score, batches)
        places = {id(r): n for n, r in enumerate(r for group in groups for r in group.rollouts)}
        asked = (places[id(rollout)] for batch in batches for rollout in batch)
        return {place: values.tolist() for place, values in zip(asked, scores, strict=True)}
