"""The interface through which a group's baseline, a critic or a teacher gives advantages."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.algorithms.losses import kl_estimate
from orchestrator.config.settings import Settings
from orchestrator.config.stages import POLICY, REFERENCE
from orchestrator.records import Group, Rollout
from orchestrator.training.datum import Datum, FieldValue, Output
from orchestrator.training.trainer import Trainer


class Advantages(NamedTuple):
    by_rollout: Sequence[tuple[Rollout, FieldValue]]
    """A rollout that no source lists is not trained on."""
    metrics: Mapping[str, float | None] = {}


class KlPenalty(NamedTuple):
    """What is subtracted from a rollout's reward."""

    total: float
    by_token: list[float]


class Scorer:
    """Runs the forward passes that need no gradient, and adds up the time that they take."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self.seconds = 0.0

    async def score(self, model: Trainer, rollouts: Sequence[Rollout]) -> list[Output]:
        started = time.perf_counter()
        data = [Datum.from_segments(rollout.segments) for rollout in rollouts]
        outputs = await model.forward(data, self._temperature)
        self.seconds += time.perf_counter() - started
        return outputs

    async def score_groups(self, model: Trainer, groups: list[list[Rollout]]) -> list[Tensor]:
        """Returns each rollout's logprobs. One process takes a group at a time. Several ranks take
        all groups at once, so that each rank gets whole groups."""
        batches = groups if model.world_size == 1 else [[r for group in groups for r in group]]
        outputs = [output for batch in batches for output in await self.score(model, batch)]
        return [torch.tensor(output.logprobs) for output in outputs]


class StepBatch(Scorer):
    """The groups of one step, before any update, with each seat's apart. They include groups of
    one, groups whose rewards are equal, and rollouts that have no reward or no reply."""

    def __init__(
        self, config: Settings, models: Mapping[str, Trainer], groups: Sequence[Group], step: int
    ) -> None:
        super().__init__(config.rollout.temperature)
        self._algorithm, self._models = config.algorithm, models
        self.groups, self.step = groups, step
        self.kls: list[float] = []
        """Each token's KL estimate, for the metrics."""

    async def kl_penalties(self, groups: list[list[Rollout]]) -> list[KlPenalty] | None:
        """Returns a penalty for each rollout, or None unless the KL belongs in the reward."""
        coef = self._algorithm.kl_coef
        if not coef or self._algorithm.kl_in != "reward":
            return None
        current = await self.score_groups(self._models[POLICY.name], groups)
        reference = await self.score_groups(self._models[REFERENCE.name], groups)
        penalties = []
        for ours, theirs in zip(current, reference, strict=True):
            self.kls += kl_estimate(ours, theirs).tolist()
            log_ratio = ours - theirs
            penalties.append(KlPenalty(coef * float(log_ratio.sum()), (coef * log_ratio).tolist()))
        return penalties


class AdvantageSource(ABC):
    """Says how much better than expected each sampled token was. The advantages of a stage's
    sources are added up."""

    @abstractmethod
    async def estimate(self, batch: StepBatch) -> Advantages:
        """Is called once a step, before the policy is updated. It may train a model of its own."""

    def has_signal(self, group: Group) -> bool:
        """Whether there is anything to learn from the group. Dynamic sampling asks this, and
        `no_signal_rate` counts it."""
        return any(rollout.turns for rollout in group.rollouts)

    def step_has_signal(self, groups: Sequence[Group]) -> bool:
        """Whether a step can teach anything. A run stops after too many that cannot."""
        return any(map(self.has_signal, groups))
