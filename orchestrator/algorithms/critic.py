"""PPO's critic: its values give each token an advantage by GAE, and it learns from the returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from statistics import fmean

import torch
from torch import Tensor

from orchestrator.algorithms.advantage_source import (
    Advantages,
    AdvantageSource,
    KlPenalty,
    StepBatch,
)
from orchestrator.config.settings import Settings
from orchestrator.errors import InputError
from orchestrator.records import Group, Rollout
from orchestrator.training.datum import Datum, Metrics, MicroBatch, Totals, finite_or_none
from orchestrator.training.trainer import Trainer

VARIANCE_EPSILON = 1e-8


def gae(
    rewards: Sequence[float], values: Sequence[float], gamma: float, gae_lambda: float
) -> list[float]:
    """Generalized advantage estimation over a rollout's sampled tokens. Observations are no steps,
    so a turn's last token is followed by the next turn's first."""
    advantages, advantage, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + gamma * (next_value + gae_lambda * advantage) - value
        advantages.append(advantage)
        next_value = value
    return advantages[::-1]


def whitened(rows: Sequence[Sequence[float]]) -> list[list[float]]:
    """Gives the tokens of all rows together a mean of 0 and a variance of 1."""
    tokens = _joined(rows)
    variance = tokens.var() if len(tokens) > 1 else 0.0
    scaled = (tokens - tokens.mean()) / (variance + VARIANCE_EPSILON) ** 0.5
    return [part.tolist() for part in scaled.split([len(row) for row in rows])]


@dataclass(frozen=True)
class ValueLoss:
    """Half the squared error against each token's `returns`. A value gains nothing by moving more
    than `clip` from its `old_values`."""

    clip: float

    def __call__(self, batch: MicroBatch, totals: Totals) -> tuple[Tensor, dict[str, Tensor]]:
        old, returns = batch.fields["old_values"], batch.fields["returns"]
        plain = (batch.values - returns).square()
        clipped = (batch.values.clamp(old - self.clip, old + self.clip) - returns).square()
        loss = (torch.maximum(plain, clipped) * batch.mask).sum() / (2 * totals.tokens)
        return loss, {"clipped_tokens": ((clipped > plain) & batch.mask).sum()}


class Critic(AdvantageSource):
    def __init__(self, config: Settings, trainer: Trainer) -> None:
        assert config.algorithm.critic
        self._config, self._trainer = config.algorithm.critic, trainer
        self._updates, self._credit = config.training.updates_per_step, config.algorithm.credit
        if reason := self._config.why_too_short(trainer.spec.training.steps):  # counted from epochs
            raise InputError(f"algorithm.critic.warmup_steps: {reason}")

    async def estimate(self, batch: StepBatch) -> Advantages:
        rollouts = [each for group in batch.groups for each in group.trainable if each.token_count]
        if not rollouts:
            return Advantages([], {"value_loss": None})
        rewards = [rollout.token_rewards for rollout in rollouts]
        if self._credit == "episode":
            rewards = [[0.0] * (len(own) - 1) + [math.fsum(own)] for own in rewards]
        if penalties := await batch.kl_penalties([rollouts]):
            rewards = _penalized(rollouts, rewards, penalties)
        values = [output.values for output in await batch.score(self._trainer, rollouts)]
        advantages, returns, data = [], [], []
        for rollout, own_rewards, own in zip(rollouts, rewards, values, strict=True):
            advantages.append(gae(own_rewards, own, self._config.gamma, self._config.gae_lambda))
            returns.append([sum(pair) for pair in zip(advantages[-1], own, strict=True)])
            fields = {"old_values": own, "returns": returns[-1]}
            data.append(Datum.from_segments(rollout.segments, fields))

        metrics = await self._train(data, batch.step) | _fit(_joined(values), _joined(returns))
        if batch.step <= self._config.warmup_steps:
            return Advantages([], metrics)
        return Advantages(list(zip(rollouts, whitened(advantages), strict=True)), metrics)

    def step_has_signal(self, groups: Sequence[Group]) -> bool:
        """If no reward depends on the reply, the advantages are only the critic's errors. Rollouts
        that are alone in their groups are compared with each other."""
        step = Group([each for group in groups for each in group.rollouts])
        if any(len(own.trainable) == 1 for own in step.by_seat()):  # it has nothing to differ from
            return True
        alone = Group([group.trainable[0] for group in groups if len(group.trainable) == 1])
        return any(group.has_signal for group in (*groups, alone))

    async def _train(self, data: list[Datum], step: int) -> Metrics:
        """Takes as many updates as the policy does."""
        edges = sorted({len(data) * part // self._updates for part in range(self._updates + 1)})
        loss = ValueLoss(self._config.value_clip)
        results = [await self._trainer.update(data[a:b], loss, step) for a, b in pairwise(edges)]
        clipped = sum(each.stats["clipped_tokens"] for each in results)
        return {
            "value_loss": finite_or_none(fmean(each.loss for each in results)),
            "value_clip_fraction": clipped / sum(datum.token_count for datum in data),
            "critic_grad_norm": finite_or_none(fmean(each.grad_norm for each in results)),
            "critic_seconds": math.fsum(chain(*(each.seconds.values() for each in results))),
        }


def _penalized(
    rollouts: Sequence[Rollout], rewards: list[list[float]], penalties: Sequence[KlPenalty]
) -> list[list[float]]:
    rewards = [
        [reward - kl for reward, kl in zip(own, penalty.by_token, strict=True)]
        for own, penalty in zip(rewards, penalties, strict=True)
    ]
    # A small KL penalty must not lift a reply that failed above the others.
    lowest: dict[str, float] = {}
    for rollout, own in zip(rollouts, rewards, strict=True):
        lowest[rollout.environment] = min(sum(own), lowest.get(rollout.environment, math.inf))
    for rollout, own in zip(rollouts, rewards, strict=True):
        if rollout.grade.status == "failed":
            own[-1] += lowest[rollout.environment] - sum(own)
    return rewards


def _fit(values: Tensor, returns: Tensor) -> Metrics:
    """How well the critic foresaw returns that it had not been trained on."""
    variance, unexplained = returns.var(correction=0), (returns - values).var(correction=0)
    explained = float(1 - unexplained / variance) if variance > VARIANCE_EPSILON**2 else None
    return {
        "value_mean": finite_or_none(float(values.mean())),
        "explained_variance": finite_or_none(explained),
    }


def _joined(rows: Sequence[Sequence[float]]) -> Tensor:
    return torch.tensor(list(chain.from_iterable(rows)), dtype=torch.float64)
