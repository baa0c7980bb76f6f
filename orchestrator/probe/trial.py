"""Takes one trial step with the stage's own trainers, for its memory, its time and its KL.

The step runs at a rate of 0. It computes all that a real one does, and leaves its direction in the
optimizer for `learning_rate.py`. The trainers are then discarded, and nothing is saved.
"""

import math
import time
from collections.abc import Sequence
from datetime import timedelta
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from orchestrator.algorithms.policy_gradient import policy_gradient_step
from orchestrator.launch.run import is_out_of_memory
from orchestrator.probe.learning_rate import RateSearch, check_learning_rate
from orchestrator.probe.memory import check_memory, measure_peak, report_out_of_memory
from orchestrator.probe.stage import StageProbe
from orchestrator.records import Group, split_by_seat
from orchestrator.seeding import seed_global_generators
from orchestrator.stages.base import TrainingContext, TrainingStage
from orchestrator.stages.distill import DistillStage
from orchestrator.stages.loop import trainer_specs
from orchestrator.stages.models import start_trainers
from orchestrator.stages.rl import RlStage
from orchestrator.store.run_folder import TrainProgress
from orchestrator.training.datum import Datum

HELD_OUT_EVERY = 3
"""One in this many of the groups with signal is not trained on, so that the KL is measured on
prompts that are new to the policy."""
MEASURED_GROUPS, MEASURED_GROUP_SIZE = 4, 8
LOWEST_TEMPERATURE = 0.5
"""A temperature near 0 would make any step look as if it wrecked the policy."""
MEASURED_TOKENS = {"cpu": 512, "gpu": 8192}


class _Step(NamedTuple):
    seconds: float
    """What the updates of a whole step would take."""
    grad_norm: float | None
    """None if it is not finite."""
    held_out: list[Datum]
    temperature: float = 1.0
    sampling_seconds: float = 0.0
    """What sampling and grading a whole step would take."""


async def check_trial(stage: StageProbe) -> None:
    kind = stage.resources.stage
    if not stage.job.trains or not isinstance(kind, TrainingStage):
        return
    if reason := _why_not(stage, kind):
        stage.not_probed.append(f"There was no trial update, since {reason}.")
        return
    try:
        await _try_stage(stage, kind)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        report_out_of_memory(stage, stage.resources.progress.activity)


def _why_not(stage: StageProbe, kind: TrainingStage) -> str | None:
    if stage.resources.is_waiting:
        return "the stage needs the output of an earlier one"
    if not kind.samples_rollouts:
        return None
    if type(kind).build not in (RlStage.build, DistillStage.build):
        return "this kind of stage collects rollouts in its own way"
    return None if _sampled_groups(stage) else "no training task was sampled"


async def _try_stage(stage: StageProbe, kind: TrainingStage) -> None:
    resources, training = stage.resources, kind.schedule(stage.resources)
    specs = trainer_specs(
        kind, stage.job, resources, training.model_copy(update={"learning_rate": 0.0})
    )
    async with start_trainers(specs, resources) as trainers:
        context = TrainingContext(stage.job, resources, trainers, None, TrainProgress())
        policy = context.policy
        resources.progress.begin_activity("training")
        seed_global_generators(stage.settings.seed, stage.job.name, 1)
        await policy.reset_peak_memory()
        if isinstance(kind, RlStage):
            step = await _step_on_groups(stage, kind, context)
        else:
            step = await _step_on_rows(kind, context)
        if step is None:
            stage.not_probed.append("There was no trial update, since no group gave signal.")
            return
        figures: dict[str, Any] = stage.figures.setdefault("trial", {})
        figures |= check_memory(stage, await measure_peak(stage, policy))
        figures |= _report_time(stage, step, training.steps)
        updates = await policy.update_count()
        if reason := _why_no_rate(stage, context, step, updates):
            stage.not_probed.append(f"The learning rate was not checked, since {reason}.")
            return
        resources.progress.begin_activity("measuring the step")
        tokens = stage.scale * MEASURED_TOKENS["gpu" if policy.is_on_gpu else "cpu"]
        search = RateSearch(policy, _thinned(step.held_out, tokens), step.temperature, updates)
        figures |= await check_learning_rate(stage, search, training)


def _why_no_rate(
    stage: StageProbe, context: TrainingContext, step: _Step, updates: int
) -> str | None:
    if not stage.has_own_weights:
        return "the stage starts from weights that an earlier one will train"
    if context.policy.spec.has_value_head:
        return "the model gives scores, and no probabilities"
    if step.grad_norm is None:
        return "the gradient was not finite"
    if not (updates and step.grad_norm):
        return "the gradient was 0"
    return None if step.held_out else "there were no replies to measure it on"


def _sampled_groups(stage: StageProbe) -> list[Group]:
    """The environments take turns, so that a part of the list has some of each."""
    return _interleaved([each.groups for each in stage.samples if each.is_training])


def _interleaved(lists: Sequence[Sequence[Group]]) -> list[Group]:
    return [each for each in chain.from_iterable(zip_longest(*lists)) if each is not None]


async def _step_on_groups(
    stage: StageProbe, kind: RlStage, context: TrainingContext
) -> _Step | None:
    """Trains on at most a step's groups, with the share of signal that the whole sample has."""
    settings, groups, sources = stage.settings, _sampled_groups(stage), kind.step_sources(context)
    algorithm, wanted = settings.algorithm, settings.rollout.prompts_per_step
    if not any(each.step_has_signal(split_by_seat(groups)) for each in sources):
        return None
    useful, idle = list[Group](), list[Group]()
    for group in groups:
        has_signal = any(each.has_signal(own) for each in sources for own in group.by_seat())
        (useful if has_signal else idle).append(group)
    if not useful:
        return None
    share = len(useful) / len(groups)
    rounds = min(math.ceil(1 / share), algorithm.max_sampling_rounds)
    sampled_in_step = wanted * (rounds if algorithm.dynamic_sampling else 1)
    useful_in_step = min(wanted, share * sampled_in_step)
    count = min(len(useful) - len(useful) // HELD_OUT_EVERY, math.ceil(useful_in_step))
    trained = useful[:count]
    if not algorithm.dynamic_sampling:
        trained += idle[: len(idle) * count // len(useful)]

    # The policy is not updated while a critic warms up.
    number = 1 + (algorithm.critic.warmup_steps if algorithm.critic else 0)
    started = time.perf_counter()
    metrics = await policy_gradient_step(
        settings, context.trainers, trained, trained[0], number, sources
    )
    fixed = metrics["optimizer_seconds"] or 0.0
    seconds = fixed + (time.perf_counter() - started - fixed) * useful_in_step / count
    sampling = sum(each.seconds for each in stage.samples if each.is_training)
    # A group without signal has no gradient, so it is as good as held out.
    held_out = _interleaved([useful[count:], idle]) or trained
    rollouts = (
        rollout
        for group in held_out[: math.ceil(MEASURED_GROUPS * stage.scale)]
        for rollout in group.rollouts[:MEASURED_GROUP_SIZE]
    )
    data = [Datum.from_segments(each.segments) for each in rollouts if each.token_count]
    return _Step(
        seconds,
        metrics["grad_norm"],
        data,
        max(settings.rollout.temperature, LOWEST_TEMPERATURE),
        sampling * sampled_in_step / len(groups),
    )


async def _step_on_rows(kind: TrainingStage, context: TrainingContext) -> _Step:
    """Trains on the run's first batch, and holds out its second."""
    method = kind.build(context)
    try:
        started = time.perf_counter()
        batch = await method.batch(1)
        output = await method.update(batch, 1)
        seconds = time.perf_counter() - started
        later = await method.batch(2) if context.policy.spec.training.steps > 1 else batch
    finally:
        await method.aclose()
    trained, others = _as_data(batch), _as_data(later)
    seen = [each.segments for each in trained]
    held_out = [Datum(each.segments) for each in others if each.segments not in seen] or trained
    return _Step(seconds, output.metrics["grad_norm"], held_out)


def _as_data(batch: object) -> list[Datum]:
    """A user's stage may have batches of any type."""
    items = batch if isinstance(batch, list | tuple) else ()
    return [each for each in items if isinstance(each, Datum) and each.token_count]


def _thinned(data: list[Datum], tokens: float) -> list[Datum]:
    """Keeps evenly spaced data with about this many trained tokens."""
    return data[:: math.ceil(sum(each.token_count for each in data) / tokens) or 1]


def _report_time(stage: StageProbe, step: _Step, steps: int) -> dict[str, float]:
    parts = step.sampling_seconds, step.seconds
    seconds = max(parts) if stage.settings.rollout.max_staleness else sum(parts)
    where = "" if stage.has_own_hardware else " on this machine"
    sampling = f" ({step.sampling_seconds:.1f} s to sample)" if step.sampling_seconds else ""
    stage.lines.append(
        f"A step takes about {seconds:.1f} s{where}{sampling}, and all {steps:,} about "
        f"{timedelta(seconds=round(seconds * steps))}, without evaluations."
    )
    return {
        "sampling_seconds": step.sampling_seconds,
        "update_seconds": step.seconds,
        "step_seconds": seconds,
        "stage_seconds": seconds * steps,
    }
