"""Turns a step's groups into updates of the weights."""

import logging
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from orchestrator.config.run import Config
from orchestrator.models.loading import Model
from orchestrator.records import Group, Rollout
from orchestrator.training.algorithms.advantages import advantage_estimator
from orchestrator.training.algorithms.objective import LossInputs, Objective, Totals, kl_estimate
from orchestrator.training.logprobs import layout_logprobs, sampler_logprobs, score
from orchestrator.training.optimizer import Optimizer, learning_rate
from orchestrator.training.packing import micro_batches
from orchestrator.training.recompute import recompute_activations
from orchestrator.training.reference import Reference

log = logging.getLogger(__name__)


@dataclass
class Example:
    rollout: Rollout
    old: Tensor | None = None
    """Logprobs under the weights that the step began with."""
    reference: Tensor | None = None


@dataclass
class Tally:
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    skipped_updates: int = 0
    clipped_tokens: int = 0
    tokens: int = 0


class Trainer:
    def __init__(self, model: Model, config: Config) -> None:
        self._model = model
        self._algorithm = config.algorithm
        self._training = config.training
        self._temperature = config.rollout.temperature
        self._advantages = advantage_estimator(config.algorithm.advantage)
        self._objective = Objective(
            config.algorithm, config.rollout.max_new_tokens * config.rollout.max_turns
        )
        self._reference = Reference(model) if config.algorithm.kl_coef else None
        self._optimizer = Optimizer(self.weights().values(), config.training)
        if config.training.gradient_checkpointing:
            recompute_activations(model)

    def weights(self) -> dict[str, Tensor]:
        return {name: p for name, p in self._model.named_parameters() if p.requires_grad}

    def step(self, groups: Sequence[Group], step: int) -> dict[str, float | None]:
        """Sets each rollout's advantage, updates the weights and returns the step's metrics."""
        comparable = [[Example(r) for r in g.scored] for g in groups if len(g.scored) > 1]
        examples = [example for group in comparable for example in group]
        self._score_reference(examples)
        if self._reference and self._algorithm.kl_in == "reward":
            self._score_old(examples)
        for group in comparable:
            advantages = self._advantages([self._reward(example) for example in group])
            for example, advantage in zip(group, advantages, strict=True):
                example.rollout.advantage = advantage

        trained = [
            e for e in examples if not (self._algorithm.mask_truncated and e.rollout.truncated)
        ]
        minibatches = _split(trained, self._training.updates_per_step)
        # The first update's own forward pass gives its old logprobs.
        self._score_old([e for later in minibatches[1:] for e in later if self._has_gradient(e)])
        tally = Tally()
        for minibatch in minibatches:
            self._update(minibatch, step, tally)
        if all(example.old is None for example in examples):
            self._score_old(examples[: len(groups[0].rollouts)] if examples else [])
        return _metrics(examples, tally) | {"learning_rate": learning_rate(self._training, step)}

    def _reward(self, example: Example) -> float:
        reward = example.rollout.grade.reward
        assert reward is not None
        if example.old is None or example.reference is None:
            return reward
        return reward - self._algorithm.kl_coef * float((example.old - example.reference).sum())

    def _has_gradient(self, example: Example) -> bool:
        return bool(example.rollout.advantage) or self._objective.has_kl_term

    def _score(self, model: Model, examples: list[Example]) -> list[Tensor]:
        rollouts = [example.rollout for example in examples]
        return score(model, rollouts, self._temperature, self._training.micro_batch_tokens)

    def _score_reference(self, examples: list[Example]) -> None:
        if self._reference:
            with self._reference.model() as model:
                for example, logprobs in zip(examples, self._score(model, examples), strict=True):
                    example.reference = logprobs

    def _score_old(self, examples: list[Example]) -> None:
        unscored = [example for example in examples if example.old is None]
        for example, logprobs in zip(unscored, self._score(self._model, unscored), strict=True):
            example.old = logprobs

    def _update(self, minibatch: list[Example], step: int, tally: Tally) -> None:
        # Rollouts without a gradient are not computed, but they still count in the mean.
        totals = Totals(len(minibatch), sum(example.rollout.token_count for example in minibatch))
        tally.tokens += totals.tokens
        examples = [example for example in minibatch if self._has_gradient(example)]
        if not examples:
            tally.skipped_updates += 1
            return
        rollouts = [example.rollout for example in examples]
        loss = 0.0
        for layout, part in micro_batches(rollouts, self._model, self._training.micro_batch_tokens):
            logprobs = layout_logprobs(self._model, layout, rollouts[part], self._temperature)
            share, clipped = self._objective(_loss_inputs(examples[part], logprobs), totals)
            share.backward()
            loss += share.item()
            tally.clipped_tokens += clipped
        norm = self._optimizer.update(step)
        if math.isfinite(norm):
            tally.losses.append(loss)
            tally.norms.append(norm)
        else:
            tally.skipped_updates += 1
            log.warning("step %d: the gradient is not finite, so an update was skipped", step)


def _split(examples: list[Example], parts: int) -> list[list[Example]]:
    """Even parts, in order, so that a group's prompt is computed in as few as possible."""
    edges = [len(examples) * part // parts for part in range(parts + 1)]
    return [examples[start:end] for start, end in pairwise(edges)]


def _loss_inputs(examples: list[Example], logprobs: list[Tensor]) -> LossInputs:
    for example, own in zip(examples, logprobs, strict=True):
        if example.old is None:
            example.old = own.detach()
    pad = partial(pad_sequence, batch_first=True)
    references = [example.reference for example in examples if example.reference is not None]
    return LossInputs(
        logprobs=pad(logprobs),
        old_logprobs=pad([example.old for example in examples if example.old is not None]),
        reference_logprobs=pad(references) if references else None,
        mask=pad([torch.ones_like(own, dtype=torch.bool) for own in logprobs]),
        advantages=logprobs[0].new_tensor([example.rollout.advantage for example in examples]),
    )


def _metrics(examples: list[Example], tally: Tally) -> dict[str, float | None]:
    gaps, kls = [], []
    for example in examples:
        if example.old is not None:
            gaps.append(float((example.old.cpu() - sampler_logprobs(example.rollout)).abs().max()))
            if example.reference is not None:
                kls.append(kl_estimate(example.old, example.reference))
    metrics = {
        "loss": statistics.fmean(tally.losses or [0.0]),
        "grad_norm": statistics.fmean(tally.norms or [0.0]),
        "clip_fraction": tally.clipped_tokens / max(1, tally.tokens),
        "logprob_gap_max": max(gaps, default=None),
        "kl": float(torch.cat(kls).mean()) if kls else None,
        "skipped_updates": tally.skipped_updates,
    }
    return {key: v if v is not None and math.isfinite(v) else None for key, v in metrics.items()}
