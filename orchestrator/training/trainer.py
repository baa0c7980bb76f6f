"""Turns a step's groups into updates of the weights. Each rank is given all of them, and
computes its share."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from orchestrator.algorithms.advantages import advantage_estimator
from orchestrator.algorithms.losses import LossInputs, PolicyLoss, Totals, kl_estimate
from orchestrator.config.run import Config
from orchestrator.models.loading import Model, trained_weights
from orchestrator.models.profiling import Stopwatch
from orchestrator.records import Group, Rollout
from orchestrator.training import distributed
from orchestrator.training.activation_checkpointing import enable_activation_checkpointing
from orchestrator.training.gaps import gap_metrics, gap_of
from orchestrator.training.logprobs import layout_logprobs, passes, sampler_logprobs, score
from orchestrator.training.minibatches import comparable, minibatches
from orchestrator.training.optimizer import Optimizer, finite_or_none, learning_rate
from orchestrator.training.reference import Reference, reference_of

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
    def __init__(self, model: Model, config: Config, reference: Reference | None = None) -> None:
        self._model = model
        self._config = config
        self._algorithm = config.algorithm
        self._training = config.training
        self._temperature = config.rollout.temperature
        self._advantages = advantage_estimator(config.algorithm.advantage)
        self._objective = PolicyLoss(
            config.algorithm,
            config.rollout.max_new_tokens * config.rollout.max_turns,
            config.importance_cap,
        )
        self._reference = (
            (reference or reference_of(model, config)) if self._algorithm.kl_coef else None
        )
        self.optimizer = Optimizer(self.weights(), config.training)
        self.stopwatch = Stopwatch(model.device)
        if config.training.gradient_checkpointing:
            enable_activation_checkpointing(model)

    def weights(self) -> dict[str, Tensor]:
        return trained_weights(self._model)

    def step(self, groups: Sequence[Group], step: int) -> dict[str, float | None]:
        """Sets each rollout's advantage, updates the weights and returns the step's metrics."""
        scored = comparable(groups)
        kls = self._assign_advantages(scored)
        batches = minibatches(scored, self._config)
        if scored and not any(batches):
            log.warning("step %d: every rollout is truncated, and so masked out of the loss", step)

        # The first update's own forward pass gives its old logprobs.
        examples = [self._examples(each, needs_old=n > 0) for n, each in enumerate(batches)]
        tally = Tally()
        for minibatch, own in zip(batches, examples, strict=True):
            # Rollouts without a gradient are not computed, but they still count in the mean.
            totals = Totals(len(minibatch), sum(rollout.token_count for rollout in minibatch))
            self._update(own, totals, step, tally)
        metrics = _metrics([example for own in examples for example in own], tally, kls)
        return metrics | {"learning_rate": learning_rate(self._training, step)}

    def logprob_gap(self, rollouts: Sequence[Rollout]) -> dict[str, float | None]:
        """For a step that trained on nothing, and so measured no gap on the way."""
        played = [rollout for rollout in rollouts if rollout.turns]
        scores = distributed.scored_together(self._score, [played])
        return gap_metrics(list(map(gap_of, played, scores)))

    def _assign_advantages(self, groups: list[list[Rollout]]) -> list[float]:
        """Returns each token's KL, if the rewards pay for it."""
        costs: Iterator[float] = repeat(0.0)
        kls = []
        if self._reference and self._algorithm.kl_in == "reward":
            olds = distributed.scored_together(self._score, groups)
            pairs = list(
                zip(olds, distributed.scored_together(self._score_reference, groups), strict=True)
            )
            kls = [kl for old, reference in pairs for kl in kl_estimate(old, reference).tolist()]
            costs = (self._algorithm.kl_coef * float((old - ref).sum()) for old, ref in pairs)
        for group in groups:
            rewards = [reward - next(costs) for reward in Group(group).rewards]
            # A small KL cost must not lift a reply that failed above the others.
            lowest = min(rewards)
            rewards = [
                lowest if rollout.grade.status == "failed" else reward
                for rollout, reward in zip(group, rewards, strict=True)
            ]
            for rollout, advantage in zip(group, self._advantages(rewards), strict=True):
                rollout.advantage = advantage
        return kls

    def _examples(self, minibatch: list[Rollout], needs_old: bool) -> list[Example]:
        """Scores exactly the rollouts of an update, so that they are packed and rounded as the
        update will pack and round them: in bfloat16, any other way differs by more than GSPO's
        clip."""
        has_kl_term = self._objective.has_kl_term
        rollouts = distributed.own_share(
            [each for each in minibatch if each.advantage or has_kl_term]
        )
        unknown = [None] * len(rollouts)
        olds = self._score(rollouts) if needs_old else unknown
        references = self._score_reference(rollouts) if has_kl_term else unknown
        return [Example(*parts) for parts in zip(rollouts, olds, references, strict=True)]

    def _score(self, rollouts: list[Rollout]) -> list[Tensor]:
        budget = self._training.micro_batch_tokens
        with self.stopwatch.phase("scoring"):
            return score(self._model, rollouts, self._temperature, budget)

    def _score_reference(self, rollouts: list[Rollout]) -> list[Tensor]:
        assert self._reference
        with self.stopwatch.phase("scoring"):
            return self._reference.score(rollouts)

    def _update(self, examples: list[Example], totals: Totals, step: int, tally: Tally) -> None:
        tally.tokens += totals.tokens
        if not any(distributed.all_gather(bool(examples))):
            tally.skipped_updates += 1
            return
        rollouts = [example.rollout for example in examples]
        loss = 0.0
        for layout, part in passes(rollouts, self._model, self._training.micro_batch_tokens):
            with self.stopwatch.phase("forward"):
                logprobs = layout_logprobs(self._model, layout, rollouts[part], self._temperature)
                share, clipped = self._objective(_loss_inputs(examples[part], logprobs), totals)
            with self.stopwatch.phase("backward"):
                share.backward()
            loss += share.item()
            tally.clipped_tokens += clipped
        with self.stopwatch.phase("optimizer"):
            norm = self.optimizer.update(step)
        tally.losses.append(sum(distributed.all_gather(loss)))
        tally.norms.append(norm)
        if not math.isfinite(norm):
            tally.skipped_updates += 1
            log.warning("step %d: the gradient is not finite, so an update was skipped", step)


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
        sampler_logprobs=pad([sampler_logprobs(e.rollout) for e in examples]).to(logprobs[0]),
    )


def _metrics(examples: list[Example], tally: Tally, kls: list[float]) -> dict[str, float | None]:
    gaps, own_kls = [], []
    for example in examples:
        assert example.old is not None
        gaps.append(gap_of(example.rollout, example.old))
        if example.reference is not None:
            own_kls += kl_estimate(example.old, example.reference).tolist()
    gaps, kls = distributed.all_gather_lists(gaps), kls + distributed.all_gather_lists(own_kls)
    updates = max(1, len(tally.norms))
    return {
        "loss": finite_or_none(sum(tally.losses) / updates),
        "grad_norm": finite_or_none(sum(tally.norms) / updates),
        "clip_fraction": sum(distributed.all_gather(tally.clipped_tokens)) / max(1, tally.tokens),
        **gap_metrics(gaps),
        "kl": finite_or_none(float(torch.tensor(kls).mean())) if kls else None,
        "skipped_updates": tally.skipped_updates,
    }
