"""Keeps held-out tasks out of training, and records the overlap that can't be avoided."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from orchestrator.config.environment import RowsConfig
from orchestrator.config.environments.synth import SynthConfig
from orchestrator.data.fingerprints import (
    Fingerprint,
    Fingerprints,
    prompt_fingerprint,
    row_fingerprint,
)
from orchestrator.data.overlap import OverlapIndex
from orchestrator.data.splits import SplitRecord, validation_name
from orchestrator.data.tasks import SeedList, TaskList
from orchestrator.environments.base import Environment
from orchestrator.environments.prompted import PromptedEnvironment
from orchestrator.planning.plan import Job
from orchestrator.records import Task
from orchestrator.stages.resources import Resources
from orchestrator.stages.sft import SftStage
from orchestrator.wording import counted

log = logging.getLogger(__name__)

RECORDED_SEEDS = 10_000
"""Of a service's training seeds, of which there may be a million. Evaluations start from 0."""

Jobs = Sequence[tuple[Job, Resources]]


def withhold_from_training(jobs: Jobs, resources: Resources) -> None:
    """A row that one environment holds out is trained on in no other, unless that would leave
    the other with none, or it has been trained on already."""
    splits = {id(tasks): tasks for _, tasks in _splits(resources)}.values()
    indexed = [
        (tasks.store, OverlapIndex(tasks.store.fingerprints, tasks.indices)) for tasks in splits
    ]
    for environment in (each for job, own in jobs if job.kind == "rl" for each in own.environments):
        for store, held_out in indexed:
            tasks = environment.train_tasks
            if not isinstance(tasks, TaskList) or tasks.store is store:
                continue
            shared = {tasks.indices[n] for _, n in held_out.pairs(tasks.fingerprints())}
            if resources.run.history.can_withhold(tasks.store.fingerprints, shared, len(tasks)):
                environment.train_tasks = tasks.without(shared)
                rows = counted(len(shared), "row")
                log.info("%s: not training on %s held out elsewhere", environment.name, rows)


def split_record(jobs: Jobs, resources: Resources) -> SplitRecord:
    """What the run has trained on so far and will in these jobs, and what it holds out."""
    history = resources.run.history
    trained = {stage: Fingerprints(rows) for stage, rows in history.own.trained.items()}
    record, held_out = SplitRecord({}, trained, history.followed.positions), [*_splits(resources)]
    for job, own in jobs:
        if job.kind == "rl":
            for config, environment in zip(own.config.environment, own.environments, strict=True):
                tasks = environment.train_tasks
                if isinstance(tasks, SeedList):  # only a service's can be on both sides
                    tasks = tasks[: RECORDED_SEEDS * isinstance(config, SynthConfig)]
                record.add_trained(job.name, _fingerprints(environment, tasks))
        elif job.trains and isinstance(own.stage, SftStage):
            data = own.sft_dataset(own.stage)
            if not isinstance(rows := data.train, TaskList):
                continue
            record.add_trained(job.name, rows.fingerprints())
            if isinstance(rest := data.validation, TaskList):
                held_out += [(validation_name(job.name), rest)] * (rest.store is rows.store)
    for name, tasks in {(name, id(tasks)): (name, tasks) for name, tasks in held_out}.values():
        for row in tasks.fingerprints():
            record.held_out.setdefault(name, Fingerprints()).append(row)
    record.held_out = history.own.held_out | record.held_out  # of the stages that are done
    return record


def find_overlap(jobs: Jobs, record: SplitRecord) -> dict[str, list[str]]:
    """For each set that these jobs measure, by its name in the results: the ids of its tasks that
    the run, or the run that made its base model, trains on."""
    found: dict[str, list[str]] = {}
    for job, own in jobs:
        for held_out in own.eval_sets if job.sets else ():
            if (name := job.sets.get(held_out.name)) is None or name in found:
                continue
            tasks = held_out.tasks
            if isinstance(tasks, TaskList):
                file, indices = tasks.store.fingerprints, tasks.indices
            else:
                file = Fingerprints(_fingerprints(held_out.environment, tasks))
                indices = range(len(tasks))
            pairs = OverlapIndex(file, indices).pairs(chain(*record.trained.values()))
            shared = {index for index, _ in pairs}
            found[name] = [tasks[n].id for n, index in enumerate(indices) if index in shared]
    return found


def _splits(resources: Resources) -> Iterator[tuple[str, TaskList]]:
    """The rows that rlrun chose to hold out, in any stage, by environment."""
    for stage in (resources.run.for_stage(view.name) for view in resources.run.config.views):
        for config, environment in zip(stage.config.environment, stage.environments, strict=True):
            tasks = environment.eval_tasks
            if isinstance(config, RowsConfig) and not config.eval and isinstance(tasks, TaskList):
                yield environment.name, tasks


def _fingerprints(environment: Environment, tasks: Sequence[Task]) -> Iterable[Fingerprint]:
    if isinstance(tasks, TaskList):
        return tasks.fingerprints()
    if isinstance(environment, PromptedEnvironment):
        return (prompt_fingerprint(task, environment.prompter) for task in tasks)
    if isinstance(tasks, SeedList):  # a seed means something only to its own environment
        return (row_fingerprint(Task("", {environment.name: task.id})) for task in tasks)
    return map(row_fingerprint, tasks)
