"""The policy as the stage found it, which the KL is measured against."""

import copy
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from peft import PeftModel
from torch import Tensor

from orchestrator.config.run import Config
from orchestrator.models.loading import Model, trained_weights
from orchestrator.records import Group, Rollout
from orchestrator.training.logprobs import score

Scores = Mapping[int, list[float]]
"""Logprobs, by a rollout's place among all of a step's."""


class Reference(Protocol):
    def score(self, rollouts: list[Rollout]) -> list[Tensor]: ...


class HeldReference:
    """A frozen model or, with LoRA, a copy of the policy's adapter alone, which an earlier stage
    may have trained."""

    def __init__(self, model: Model, config: Config) -> None:
        self._model = model
        self._settings = config.rollout.temperature, config.training.micro_batch_tokens
        self._adapter = {p: p.detach().clone() for p in trained_weights(model).values()}

    def score(self, rollouts: list[Rollout]) -> list[Tensor]:
        self._swap_adapter()
        try:
            return score(self._model, rollouts, *self._settings)
        finally:
            self._swap_adapter()

    @torch.no_grad()
    def _swap_adapter(self) -> None:
        """By value, since FSDP keeps to a parameter's first memory."""
        for live, other in self._adapter.items():
            before = live.clone()
            live.copy_(other)
            other.copy_(before)


class GivenReference:
    """What a reference model in other processes has made of a step's rollouts."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._by_identity: dict[int, list[float]] = {}

    def take(self, groups: Sequence[Group], scores: Scores) -> None:
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        self._by_identity = {id(rollouts[place]): values for place, values in scores.items()}

    def score(self, rollouts: list[Rollout]) -> list[Tensor]:
        return [torch.tensor(self._by_identity[id(each)], device=self._device) for each in rollouts]


def reference_of(policy: Model, config: Config) -> HeldReference:
    is_adapted = isinstance(policy, PeftModel)
    return HeldReference(
        policy if is_adapted else copy.deepcopy(policy).requires_grad_(False), config
    )
