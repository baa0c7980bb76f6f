"""Samples a few groups from each environment, and more only while the result is in doubt."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from orchestrator.environments.base import environment_order, task_order
from orchestrator.probe.signal import groups_with_signal
from orchestrator.probe.stage import Sample, StageProbe
from orchestrator.records import Task, TrainerState
from orchestrator.reporting.findings import NO_SIGNAL_RATE
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.runner import GroupRequest
from orchestrator.seeding import derive_seed, seed_global_generators
from orchestrator.stages.evaluate import RETRY_DELAYS_S
from orchestrator.stages.generate import GenerateStage

SHARE = 0.02
"""Of the groups that the stage will sample."""
FEWEST_GROUPS, FEWEST_ROLLOUTS, MOST_GROUPS = 8, 32, 256
SHARE_IN_DOUBT, GROUPS_IN_DOUBT = 0.1, (32, 64)
"""Where signal is rare, the probe goes on to this share, but at least to as many of the run's
groups as lie within this range. If none of 64 has signal, under 5% of all groups have."""
ENOUGH_WITH_SIGNAL = 4
SAMPLES_AGAIN = 16
"""How many rollouts are sampled from an evaluation set, or with other limits."""


def training_samples(stage: StageProbe) -> list[Sample]:
    """Returns an empty sample for each environment that is ready to be sampled as in training."""
    resources, settings, spec = stage.resources, stage.settings, stage.resources.stage
    limits = resources.episode_limits(settings.rollout)
    size = settings.rollout.group_size
    if isinstance(spec, GenerateStage):
        size = spec.group_size(settings)
    samples = []
    for config, environment in zip(settings.environment, resources.environments, strict=True):
        if any(resources.run.awaits(each.needs) for each in (config, *config.graders)):
            stage.not_probed.append(
                f"`{config.label}` was not sampled for `{stage.job.name}`, since its tasks or "
                "graders are made by an earlier stage."
            )
        elif environment.train_tasks:
            samples.append(Sample(environment, config, replace(limits, save_state=None), size))
    return samples


def evaluation_samples(stage: StageProbe) -> list[Sample]:
    """Returns an empty sample for each set that the job evaluates."""
    resources, evaluation = stage.resources, stage.settings.evaluation
    configs = {each.label: each for each in stage.settings.environment}
    tables = {each.name: f"evaluation.sets.{n}" for n, each in enumerate(evaluation.sets)}
    samples = []
    for each in resources.measured_sets(stage.job).values():
        limits = replace(resources.episode_limits(each.measurement), save_state=None)
        size = min(each.measurement.samples, 2)
        table = tables.get(each.name, "evaluation")
        tasks = list(each.tasks[: math.ceil(stage.scale * SAMPLES_AGAIN / size)])
        samples.append(Sample(each.environment, configs.get(each.name), limits, size, table, tasks))
    return samples


async def collect(stage: StageProbe, sample: Sample) -> None:
    """Fills the sample. Without a runner, it only chooses the tasks."""
    seed = derive_seed(stage.settings.seed, stage.job.name)
    seed_global_generators(seed, "probe", sample.name)
    if not sample.is_training:
        tasks, sample.tasks = sample.tasks, []
        await _add(stage, sample, tasks)
        return
    order = (sample.environment.train_tasks[n] for n in task_order(sample.environment, seed))
    first, most = _group_counts(stage, sample)
    batch = max(stage.settings.rollout.prompts_per_step, _fewest_groups(sample))
    while (done := len(sample.tasks)) < first or (done < most and _is_in_doubt(stage, sample)):
        count = min(batch, (first if done < first else most) - done)
        await _add(stage, sample, list(islice(order, count)))


async def sample_again(
    stage: StageProbe, sample: Sample, tasks: Sequence[Task], limits: EpisodeLimits
) -> Sample:
    """Samples some of these tasks under other limits, in small groups so that more are seen."""
    again = Sample(
        sample.environment, sample.config, limits, min(sample.group_size, 2), sample.table
    )
    count = math.ceil(stage.scale * SAMPLES_AGAIN / again.group_size)
    await _add(stage, again, list(islice(cycle(tasks) if sample.is_training else tasks, count)))
    return again


async def sample_groups_again(stage: StageProbe, sample: Sample, limits: EpisodeLimits) -> Sample:
    """Samples the first tasks under other limits, in whole groups."""
    again = Sample(sample.environment, sample.config, limits, sample.group_size)
    await _add(stage, again, sample.tasks[: _fewest_groups(sample)])
    return again


async def _add(stage: StageProbe, sample: Sample, tasks: list[Task]) -> None:
    name, is_evaluation = sample.name, not sample.is_training
    state = TrainerState(stage.steps if is_evaluation else 0, stage.steps)
    requests = [
        GroupRequest(
            sample.environment,
            task,
            derive_seed(stage.settings.seed, stage.job.name, "probe", name, number),
            state,
            is_evaluation,
        )
        for number, task in enumerate(tasks, len(sample.tasks))
    ]
    sample.tasks += tasks
    if stage.runner:
        seats = sample.config.policy_seat_count if sample.config else 1
        stage.resources.progress.begin_activity(
            f"sampling {name}", len(tasks) * sample.group_size * seats
        )
        delays, started = RETRY_DELAYS_S if is_evaluation else (), time.perf_counter()
        sample.groups += await stage.runner.run(requests, sample.group_size, sample.limits, delays)
        sample.seconds += time.perf_counter() - started


def _fewest_groups(sample: Sample) -> int:
    return max(FEWEST_GROUPS, math.ceil(FEWEST_ROLLOUTS / sample.group_size))


def _group_counts(stage: StageProbe, sample: Sample) -> tuple[int, int]:
    """How many groups to sample in any case, and how many at most."""
    fewest, planned = _fewest_groups(sample), _planned_groups(stage, sample)
    if not (stage.has_own_weights and stage.runner):
        first = most = fewest / 2
    elif not stage.job.produces:
        first = most = fewest
    elif not stage.has_own_hardware and not stage.resources.samples_on_gpu:
        first, most = fewest, GROUPS_IN_DOUBT[1]  # a share of a cluster's work would take too long
    else:
        low, high = GROUPS_IN_DOUBT
        first = max(fewest, min(SHARE * planned, MOST_GROUPS))
        most = max(min(max(planned, low), high), min(SHARE_IN_DOUBT * planned, 4 * MOST_GROUPS))
    return math.ceil(stage.scale * first), math.ceil(stage.scale * most)


def _planned_groups(stage: StageProbe, sample: Sample) -> int:
    """How many groups the stage will take from this environment."""
    spec, settings, tasks = stage.resources.stage, stage.settings, sample.environment.train_tasks
    if isinstance(spec, GenerateStage) and sample.config:
        return min(len(tasks), spec.task_limit(sample.config) or len(tasks))
    environments, total = stage.resources.environments, settings.rollout.prompts_per_step
    if not all(each.train_tasks for each in environments):
        return 0
    order = environment_order(environments, [each.weight for each in settings.environment])
    own = sum(environments[n] is sample.environment for n in islice(order, 1000))
    return stage.steps * total * own // 1000


def _is_in_doubt(stage: StageProbe, sample: Sample) -> bool:
    """Whether so few groups have signal that the run may have none. More would not help while no
    rollout gets a reward."""
    signals = groups_with_signal(stage, sample)
    if signals is None or not any(group.scored for group in sample.groups):
        return False
    return sum(signals) < ENOUGH_WITH_SIGNAL and 1 - sum(signals) / len(signals) >= NO_SIGNAL_RATE
