"""One step of GRPO and its relatives: from graded groups to advantages, data and updates."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.algorithms.advantage_source import Advantages, AdvantageSource, Scorer, StepBatch
from orchestrator.algorithms.advantages import GroupBaseline
from orchestrator.algorithms.gdpo import Gdpo
from orchestrator.algorithms.losses import PolicyLoss, kl_estimate
from orchestrator.algorithms.turn_credit import TurnCredit
from orchestrator.config.settings import Settings
from orchestrator.config.stages import POLICY, REFERENCE
from orchestrator.records import Group, Rollout, split_by_seat
from orchestrator.training.datum import Datum, FieldValue, Metrics, Totals, finite_or_none
from orchestrator.training.optimizer import learning_rate
from orchestrator.training.trainer import Trainer
from orchestrator.training.worker import UPDATE_PHASES, UpdateResult

log = logging.getLogger(__name__)


class _Scored(NamedTuple):
    rollout: Rollout
    advantages: FieldValue
    has_advantage: bool
    """Whether any of them differs from 0."""


class _Minibatch(NamedTuple):
    """The rollouts of one update that have a gradient, with a datum for each."""

    rollouts: list[Rollout]
    data: list[Datum]
    totals: Totals
    """These also count the rollouts that have no gradient, since those belong in the mean."""


def group_comparison(config: Settings) -> AdvantageSource:
    """The source that compares the rewards within each group, as `[algorithm]` says."""
    algorithm = config.algorithm
    if algorithm.normalize_graders:
        return Gdpo(config)
    return TurnCredit(algorithm) if algorithm.credit == "turn" else GroupBaseline(algorithm)


async def policy_gradient_step(
    config: Settings,
    models: Mapping[str, Trainer],
    groups: Sequence[Group],
    probe: Group,
    step: int,
    sources: Sequence[AdvantageSource] = (),
) -> Metrics:
    """Sets each rollout's advantage, updates the policy, and returns the step's metrics. If there
    is nothing to train on, the logprob gap is measured on `probe` instead. Without `sources`, the
    advantages come from the rewards within each group."""
    algorithm, rollout, policy = config.algorithm, config.rollout, models[POLICY.name]
    importance_cap = config.importance_cap(policy.is_on_gpu)
    loss = PolicyLoss(algorithm, rollout.max_new_tokens * rollout.max_turns, importance_cap)
    groups = split_by_seat(groups)
    batch = StepBatch(config, models, groups, step)

    estimates = [await each.estimate(batch) for each in sources or [group_comparison(config)]]
    scored = _add_up(groups, estimates)
    trained = [each for each in scored if not (algorithm.mask_truncated and each.rollout.truncated)]
    if scored and not trained:
        log.warning("step %d: every rollout is truncated, and so masked out of the loss", step)

    # Every minibatch is scored before the first update changes the weights. That update needs no
    # old logprobs, because its own forward pass computes them.
    minibatches = [
        await _prepare(part, loss, models, batch, needs_old_logprobs=index > 0)
        for index, part in enumerate(_split_evenly(trained, config.training.updates_per_step))
    ]

    results = [
        await policy.update(each.data, loss, step, each.totals, rollout.temperature)
        for each in minibatches
        if each.data
    ]

    data = [datum for minibatch in minibatches for datum in minibatch.data]
    outputs = [output for result in results for output in result.outputs]
    old_logprobs = [
        torch.tensor(datum.fields.get("old_logprobs", output.logprobs))
        for datum, output in zip(data, outputs, strict=True)
    ]
    if loss.has_kl_term:
        for datum, old in zip(data, old_logprobs, strict=True):
            batch.kls += kl_estimate(old, torch.tensor(datum.fields["reference_logprobs"])).tolist()
    gap = _gap_metrics([r for each in minibatches for r in each.rollouts], old_logprobs)
    if gap["logprob_gap_max"] is None:
        gap = await _measure_gap(batch, policy, probe.rollouts)
    updates, tokens = max(1, len(results)), sum(each.totals.tokens for each in minibatches)
    return {
        "loss": finite_or_none(sum(each.loss for each in results) / updates),
        "grad_norm": finite_or_none(sum(each.grad_norm for each in results) / updates),
        "clip_fraction": sum(each.stats["clipped_tokens"] for each in results) / max(1, tokens),
        **gap,
        **_entropy_metrics(results, tokens),
        **_importance_metrics(loss, data, old_logprobs),
        "kl": finite_or_none(float(torch.tensor(batch.kls).mean())) if batch.kls else None,
        "skipped_updates": len(minibatches) - sum(math.isfinite(r.grad_norm) for r in results),
        "learning_rate": learning_rate(policy.spec.training, step),
        "scoring_seconds": batch.seconds,
        **{
            key: math.fsum(each.seconds[key] for each in results)
            for key in (f"{phase}_seconds" for phase in UPDATE_PHASES)
        },
        **{name: value for each in estimates for name, value in each.metrics.items()},
    }


async def logprob_gap(policy: Trainer, rollouts: Sequence[Rollout], temperature: float) -> Metrics:
    """Measures how far the sampler's logprobs are from those of the policy's current weights."""
    return await _measure_gap(Scorer(temperature), policy, rollouts)


async def _measure_gap(scorer: Scorer, policy: Trainer, rollouts: Sequence[Rollout]) -> Metrics:
    sampled = [rollout for rollout in rollouts if rollout.turns]
    return _gap_metrics(sampled, await scorer.score_groups(policy, [sampled]))


def _add_up(groups: Sequence[Group], estimates: Sequence[Advantages]) -> list[_Scored]:
    """Also notes the means in the rollouts and their turns. If any rollout has advantages by
    token, all get them that way, so that the loss takes the same form in every micro-batch."""
    parts = defaultdict[int, list[FieldValue]](list)
    for rollout, value in chain.from_iterable(each.by_rollout for each in estimates):
        parts[id(rollout)].append(value)
    is_by_token = any(isinstance(value, Sequence) for own in parts.values() for value in own)
    scored = []
    for rollout in (r for group in groups for r in group.rollouts if id(r) in parts):
        width = rollout.token_count if is_by_token else 1
        rows = [
            each if isinstance(each, Sequence) else [each] * width for each in parts[id(rollout)]
        ]
        sums = [sum(column) for column in zip(*rows, strict=True)]
        rollout.advantage = fmean(sums or [0.0])
        for turn, span in zip(rollout.turns, rollout.turn_spans, strict=True):
            turn.advantage = fmean(sums[span.start : span.stop]) if is_by_token and span else None
        scored.append(_Scored(rollout, sums if is_by_token else sums[0], any(sums)))
    return scored


def _split_evenly(rollouts: list[_Scored], parts: int) -> list[list[_Scored]]:
    """Keeps the order, so that a group's prompt is computed in as few minibatches as possible."""
    edges = [len(rollouts) * part // parts for part in range(parts + 1)]
    return [rollouts[start:end] for start, end in pairwise(edges)]


async def _prepare(
    scored: list[_Scored],
    loss: PolicyLoss,
    models: Mapping[str, Trainer],
    scorer: Scorer,
    needs_old_logprobs: bool,
) -> _Minibatch:
    """Scores exactly the rollouts that the update will compute, so that both pack and round them
    alike. In bfloat16, any other packing differs by more than GSPO's clip range."""
    totals = Totals(len(scored), sum(each.rollout.token_count for each in scored))
    is_regularized = loss.has_kl_term or loss.needs_entropies
    scored = [each for each in scored if each.has_advantage or is_regularized]
    kept = [each.rollout for each in scored]
    columns: dict[str, Sequence[FieldValue]] = {"advantages": [each.advantages for each in scored]}
    if loss.has_importance_weights:
        columns["sampler_logprobs"] = [rollout.sampler_logprobs for rollout in kept]
    if needs_old_logprobs:
        outputs = await scorer.score(models[POLICY.name], kept)
        columns["old_logprobs"] = [output.logprobs for output in outputs]
    if loss.has_kl_term:
        outputs = await scorer.score(models[REFERENCE.name], kept)
        columns["reference_logprobs"] = [output.logprobs for output in outputs]
    data = [
        Datum.from_segments(rollout.segments, {name: own[row] for name, own in columns.items()})
        for row, rollout in enumerate(kept)
    ]
    return _Minibatch(kept, data, totals)


def _importance_metrics(
    loss: PolicyLoss, data: Sequence[Datum], old_logprobs: Sequence[Tensor]
) -> Metrics:
    """Averages over the tokens that have a gradient."""
    if not loss.has_importance_weights:
        return {}
    sampled = [torch.tensor(datum.fields["sampler_logprobs"]) for datum in data]
    mean = fraction = None
    if sampled:
        weights, masked = loss.importance_weights(torch.cat([*old_logprobs]), torch.cat(sampled))
        mean, fraction = finite_or_none(float(weights.mean())), int(masked.sum()) / len(masked)
    return {"importance_weight_mean": mean, "importance_masked_fraction": fraction}


def _entropy_metrics(results: Sequence[UpdateResult], tokens: int) -> Metrics:
    """The exact mean, where the loss has computed it, replaces the estimate from the samples."""
    totals = [each.stats["entropy"] for each in results if "entropy" in each.stats]
    return {"entropy": finite_or_none(sum(totals) / tokens)} if totals else {}


def _gap_metrics(rollouts: Sequence[Rollout], logprobs: Sequence[Tensor]) -> Metrics:
    gaps = [
        (own - torch.tensor(rollout.sampler_logprobs)).abs()
        for rollout, own in zip(rollouts, logprobs, strict=True)
    ]
    largest = max((float(gap.max()) for gap in gaps), default=None)
    total, tokens = sum(float(gap.sum()) for gap in gaps), sum(len(gap) for gap in gaps)
    return {
        "logprob_gap_max": finite_or_none(largest),
        "logprob_gap_mean": finite_or_none(total / tokens) if tokens else None,
    }
