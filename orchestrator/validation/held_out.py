"""Keeps held-out tasks out of training, and pins the split and the model in the run folder.

A resume or a later evaluation then gets the same model, and cannot reach rows that were trained on.
"""

import logging
from collections.abc import Iterable, Sequence
from itertools import chain

from orchestrator.config.figures import validation_name
from orchestrator.config.run import to_toml
from orchestrator.data.fingerprints import (
    Fingerprint,
    Fingerprints,
    prompt_fingerprint,
    row_fingerprint,
)
from orchestrator.data.overlap import OverlapIndex, common_images, with_trained_images
from orchestrator.data.readers import rows_hash
from orchestrator.data.row_dataset import RowDataSettings
from orchestrator.data.splits import SplitRecord
from orchestrator.data.tasks import SeedList, TaskList
from orchestrator.environments.base import Environment
from orchestrator.environments.prompted import PromptedEnvironment
from orchestrator.errors import InputError
from orchestrator.planning.plan import Job
from orchestrator.records import Task
from orchestrator.stages.resources import Resources
from orchestrator.store.inputs import hub_sources
from orchestrator.store.run_folder import RunFolder
from orchestrator.validation.data import ABOUT_TRAINED_IMAGES, ALSO_TRAINED_ON
from orchestrator.wording import counted

log = logging.getLogger(__name__)

RECORDED_SEEDS = 10_000
"""How many of a service's training seeds are recorded. There may be a million, and evaluations
use the lowest ones."""

Jobs = Sequence[tuple[Job, Resources]]
TaskIds = dict[str, list[str]]
"""By evaluation set."""


def samples_tasks(job: Job, resources: Resources) -> bool:
    """Whether the job samples its environments' training tasks."""
    return bool(job.produces) and resources.stage.samples_tasks


def withhold_from_training(jobs: Jobs, resources: Resources) -> None:
    """Removes from each environment's training tasks the rows that another one holds out, unless
    that would leave it with none, or they have already been trained on."""
    splits = {id(tasks): tasks for _, tasks in resources.run.splits()}.values()
    indexed = [
        (tasks.store, OverlapIndex(tasks.store.fingerprints, tasks.indices)) for tasks in splits
    ]
    trained = (own.environments for job, own in jobs if samples_tasks(job, own))
    for environment in chain.from_iterable(trained):
        for store, held_out in indexed:
            tasks = environment.train_tasks
            if not isinstance(tasks, TaskList) or tasks.store is store:
                continue
            pairs = held_out.pairs(tasks.fingerprints(), common_images(tasks.store.fingerprints))
            shared = {tasks.indices[n] for _, n in pairs}
            if resources.run.history.can_withhold(tasks.store.fingerprints, shared, len(tasks)):
                environment.train_tasks = tasks.without(shared)
                rows = counted(len(shared), "row")
                log.info("%s: not training on %s held out elsewhere", environment.name, rows)


def pin_run(jobs: Jobs, resources: Resources, **fields: object) -> None:
    """Saves the split and the config, with these further `fields` of `run.json`."""
    run, folder = resources.run, resources.folder
    record = _split_record(jobs, resources)
    overlap, trained_images = _overlap(jobs, record, folder)
    if not any(ALSO_TRAINED_ON in warning for warning in run.plan.notices):
        _warn_of_overlap(overlap)
    hub_hashes = _hub_hashes(resources)  # the last check that may refuse the run
    provenance = _provenance(resources)
    stages = [run.for_stage(view.name) for view in run.config.views]
    # Stages may share their settings, so every environment is built before any is changed.
    sizes = [[len(each.eval_tasks) for each in stage.environments] for stage in stages]
    own = _hub_commit(resources)
    commits = [_hub_commit(each) if each.resolved.uses_other_model else own for each in stages]
    for config in (run.config, run.written_config):
        for view, held_out, commit in zip(config.views, sizes, commits, strict=True):
            if commit:
                view.settings.model.revision = commit
            for settings, count in zip(view.settings.environment, held_out, strict=True):
                settings.pin_held_out(count)
    record.save(folder)
    run.images.save(folder.path, run.written_config.needs)
    pinned: dict[str, object] = {"has_splits": True, "hub_hashes": hub_hashes, **provenance}
    pinned["computed_hashes"] = run.computed_rows.checksums()
    pinned |= {"overlap": overlap, "trained_images": trained_images}
    folder.save_config(to_toml(run.written_config), **fields, **pinned)


def pin_new_rows(jobs: Jobs, resources: Resources, **fields: object) -> None:
    """Adds to the saved split the rows that a stage has produced since `pin_run`."""
    folder, record = resources.folder, _split_record(jobs, resources)
    known = folder.run().get("overlap", {})
    overlap, trained_images = _overlap(jobs, record, folder)
    _warn_of_overlap({name: ids for name, ids in overlap.items() if ids != known.get(name)})
    record.save(folder)
    computed = resources.run.computed_rows.checksums()
    folder.update_run(
        overlap=overlap, trained_images=trained_images, computed_hashes=computed, **fields
    )


def _overlap(jobs: Jobs, record: SplitRecord, folder: RunFolder) -> tuple[TaskIds, TaskIds]:
    """Like `_find_overlap`, with what earlier starts found. An older saved split does not have its
    rows' images, so a resume would not find those again."""
    run, (overlap, found) = folder.run(), _find_overlap(jobs, record)
    trained_images = run.get("trained_images", {})
    for name, ids in found.items():
        trained_images[name] = sorted({*trained_images.get(name, ()), *ids})
    overlap = run.get("overlap", {}) | overlap
    return {name: ids for name, ids in overlap.items() if ids}, trained_images


def _warn_of_overlap(overlap: TaskIds) -> None:
    for name, ids in overlap.items():
        tasks = counted(len(ids), "task")
        log.warning("%s of %s: %s, so not held out", tasks, name, ALSO_TRAINED_ON)


def _hub_commit(resources: Resources) -> str | None:
    is_on_hub = not (resources.settings.topology.is_remote or resources.base.is_folder)
    return resources.base.commit() if is_on_hub else None


def _provenance(resources: Resources) -> dict[str, str | None]:
    if resources.settings.topology.is_remote:
        return dict.fromkeys(("model_revision", "device", "dtype"))
    return {
        "model_revision": resources.base.commit(),
        "device": resources.device_type(),
        "dtype": str(resources.dtype).removeprefix("torch."),
    }


def _hub_hashes(resources: Resources) -> dict[str, str]:
    """Raises `InputError` if a data set has changed since the run was last started."""
    sources = hub_sources(resources.run.config)
    hashes = {str(source): rows_hash(source) for source in sources}
    earlier = resources.folder.run().get("hub_hashes", {})
    if errors := [
        f"the rows of {each} {each.place} have changed since the run last ran; "
        f"{'put them back' if each.is_folder else 'pin its `revision`'}, or pass --force to "
        "continue with the new ones"
        for each in sources
        if earlier.get(str(each), hashes[str(each)]) != hashes[str(each)]
    ]:
        raise InputError("\n".join(errors))
    return hashes


def _split_record(jobs: Jobs, resources: Resources) -> SplitRecord:
    """Lists what the run holds out, what it has trained on, and what these jobs will train on."""
    history = resources.run.history
    trained = {stage: Fingerprints(rows) for stage, rows in history.own.trained.items()}
    record, held_out = (
        SplitRecord({}, trained, history.followed.positions),
        [*resources.run.splits()],
    )
    for job, own in jobs:
        if job.trains and samples_tasks(job, own):
            for config, environment in zip(own.settings.environment, own.environments, strict=True):
                tasks = environment.train_tasks
                if isinstance(tasks, SeedList):  # only a service's seeds can be on both sides
                    tasks = tasks[: RECORDED_SEEDS * config.seeds_may_overlap]
                record.add_trained(job.name, _fingerprints(environment, tasks))
        elif job.trains and not own.is_waiting and isinstance(own.stage, RowDataSettings):
            data = own.row_dataset(own.stage)
            if not isinstance(rows := data.train, TaskList):
                continue
            record.add_trained(job.name, rows.fingerprints())
            if isinstance(rest := data.validation, TaskList) and rest.store is rows.store:
                held_out.append((validation_name(job.name), rest))
    for name, tasks in {(name, id(tasks)): (name, tasks) for name, tasks in held_out}.values():
        for row in tasks.fingerprints():
            record.held_out.setdefault(name, Fingerprints()).append(row)
    record.held_out = history.own.held_out | record.held_out  # keeps the finished stages'
    return record


def _find_overlap(jobs: Jobs, record: SplitRecord) -> tuple[TaskIds, TaskIds]:
    """Returns, for each set that these jobs evaluate, the ids of the tasks that are trained on by
    this run or by the run that made its base model, and of the others whose images all are."""
    found: TaskIds = {}
    trained_images: TaskIds = {}
    for job, own in jobs:
        for name, held_out in own.measured_sets(job).items():
            if name in found:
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
            others = (index for index in indices if index not in shared)
            if seen := set(with_trained_images(file, others, chain(*record.trained.values()))):
                trained_images[name] = [tasks[n].id for n, i in enumerate(indices) if i in seen]
            if seen and not any(ABOUT_TRAINED_IMAGES in each for each in own.run.plan.notices):
                log.warning("%s has %s %s", name, counted(len(seen), "task"), ABOUT_TRAINED_IMAGES)
    return found, trained_images


def _fingerprints(environment: Environment, tasks: Sequence[Task]) -> Iterable[Fingerprint]:
    if isinstance(tasks, TaskList):
        return tasks.fingerprints()
    if isinstance(environment, PromptedEnvironment):
        return (prompt_fingerprint(task, environment.prompt_builder) for task in tasks)
    if isinstance(tasks, SeedList):  # a seed means something only to its own environment
        return (row_fingerprint(Task("", {environment.name: task.id})) for task in tasks)
    return map(row_fingerprint, tasks)
