"""The checks that a launch makes before any weights load."""

import heapq
import logging
import shutil
from collections.abc import Iterable, Iterator

import torch

from orchestrator.algorithms.advantages import advantage_estimator
from orchestrator.algorithms.losses import check_surrogate
from orchestrator.config.checks import CheckContext, Purpose
from orchestrator.config.environment import EnvironmentConfig, PromptedConfig
from orchestrator.config.environments.python import PythonEnvironmentConfig
from orchestrator.config.rollout import EndpointConfig
from orchestrator.environments.evaluation_sets import as_dataset
from orchestrator.environments.prompted import PromptedEnvironment
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.jobs.vllm_checks import check_vllm
from orchestrator.models.loading import add_lora, load_meta_model
from orchestrator.offline_grading import RegradeSettings, regrade_rollouts
from orchestrator.planning.plan import Job
from orchestrator.plugins import load_function
from orchestrator.reporting.rollouts import Regraded
from orchestrator.stages.resources import Resources, RunResources
from orchestrator.store.inputs import import_paths, input_files
from orchestrator.store.results import Line
from orchestrator.store.run_folder import RunFolder
from orchestrator.tracking.trackers import missing_tracker_requirements
from orchestrator.training.activation_checkpointing import enable_activation_checkpointing
from orchestrator.validation.held_out import (
    Jobs,
    find_overlap,
    split_record,
    withhold_from_training,
)
from orchestrator.validation.model import context_length_issues
from orchestrator.validation.nodes import start_and_check
from orchestrator.validation.pinning import pin_run
from orchestrator.validation.preflight_rows import LeftOut, RowChecks
from orchestrator.validation.prompt_fit import prompt_check
from orchestrator.wording import counted, size

REPLIES = 32


async def try_graders(jobs: list[tuple[Job, Resources]], folder: RunFolder) -> None:
    """Raises `InputError` if an environment's graders can score none of the replies."""
    saved = [each for each in _latest_rollouts(folder) if each["grade"]["status"] == "ok"]
    tried: list[EnvironmentConfig] = []
    for job, resources in jobs:
        for environment in _played(job, resources):
            if isinstance(environment, PromptedConfig) and environment not in tried:
                tried.append(environment)
                own = (each for each in saved if each["environment"] == environment.label)
                # A sound grader may raise on a poor reply, so the best are taken.
                best = heapq.nlargest(REPLIES, own, key=lambda each: each["grade"]["reward"])
                await _try(environment.model_copy(update={"tools": []}), best, resources)


async def _try(environment: EnvironmentConfig, replies: list[Line], resources: Resources) -> None:
    config, results = resources.config, list[Regraded]()

    def terms(reply: Line) -> RegradeSettings:
        return RegradeSettings(environment, not reply["set"], config, config, penalty=None)

    hidden = [resources.folder.path, *input_files(resources.run.config)]
    in_batches = sorted(replies, key=lambda each: each["set"] or "")
    await regrade_rollouts(iter(in_batches), terms, hidden, results.append)
    grades = [each.new for each in results if each.new]
    if grades and all(grade.status != "ok" for grade in grades):
        raise InputError(
            f"the graders of `{environment.label}` were tried on "
            f"{counted(len(grades), 'saved rollout')} that had been scored, and could score none. "
            f"The cause: {grades[0].detail}"
        )


def _played(job: Job, resources: Resources) -> Iterator[EnvironmentConfig]:
    config = resources.config
    yield from (each for each in config.environment if job.kind == "rl" or each.label in job.sets)
    first = next(iter(config.environment), None)
    yield from (as_dataset(each, first) for each in config.evaluation.sets if each.name in job.sets)


def _latest_rollouts(folder: RunFolder) -> Iterator[Line]:
    """Of each stage's last step and each set's last evaluation, which this resume may have set
    aside."""
    results = folder.results
    steps = {line["stage"]: line["step"] for line in results.metrics() if line.get("rollouts")}
    for stage, step in steps.items():
        yield from ({"set": None} | each for each in results.training_rollouts(stage, step))
    if not results.evaluations():
        results = results.set_aside_in(folder.superseded / str(len(folder.run()["resumes"])))
    for name, step in {line["set"]: line["step"] for line in results.evaluations()}.items():
        yield from ({"set": name} | each for each in results.evaluation_rollouts(name, step))


log = logging.getLogger(__name__)


async def run_preflight(job: Job, run: RunResources) -> None:
    """What `validate` could not check: it has no tokenizer, network or user's code."""
    resources = run.for_stage(run.stages_here[0] if run.stages_here else job.stage)
    plan, finished = resources.plan, resources.folder.finished_jobs()
    pending = [each for each in plan.after(job) if each.name not in finished]
    jobs = [(each, resources.run.for_stage(each.stage)) for each in pending]
    stages = [own for _, own in jobs]
    await start_and_check(resources.run.cluster, resources.run.placed_stages, resources.folder.path)
    if device := resources.device_type():
        log.info("running on %s", device)
    _refuse(missing_tracker_requirements(resources.run.config.tracking))
    for each, own in jobs:
        await _check_settings(each, own)
    for each, own in jobs:  # some know their tasks only once they have started
        for environment in own.environments if each.kind == "rl" or each.sets else ():
            await environment.start()
    if job.name not in finished:  # a run that has begun may need only a little more room
        _check_disk(resources)
    withhold_from_training(jobs, resources)
    left_out = await _check_rows(jobs, resources)
    if resources.folder.before_resume.exists() and _has_changed_grading(resources):
        await try_graders(jobs, resources.folder)
    for doubt in dict.fromkeys(each for own in stages for each in _template_warnings(own)):
        log.warning("%s", doubt)
    splits = split_record(jobs, resources)
    overlap = resources.folder.run().get("overlap", {}) | find_overlap(jobs, splits)
    overlap = {name: ids for name, ids in overlap.items() if ids}
    if not any("also trained on" in notice for notice in plan.notices):
        for name, ids in overlap.items():
            log.warning(
                "%s of %s: also trained on, so not held out", counted(len(ids), "task"), name
            )
    pin_run(resources, splits, overlap=overlap, left_out=left_out)


async def _check_rows(jobs: Jobs, resources: Resources) -> list[LeftOut]:
    """Returns all that the run leaves out, with the rows of the jobs that are done."""
    earlier = [] if _has_changed_grading(resources) else resources.folder.run().get("left_out", [])
    rows = RowChecks(earlier)
    for job, own in jobs:
        await rows.check(job, own)
    _refuse(rows.faults)
    every = [*earlier, *rows.report_left_out(resources.plan.notices)]
    return list({(each["environment"], each["row"]): each for each in every}.values())


def _has_changed_grading(resources: Resources) -> bool:
    resumes = resources.folder.run()["resumes"]
    return bool(resumes) and any(map(_may_change_grades, resumes[-1]["changes"]))


def _may_change_grades(change: str) -> bool:
    """Whether a change that a resume lists is to a file, an environment or an evaluation set."""
    key = change.partition(": ")[0]
    return key.startswith("/") or not {"environment", "sets", "sandbox"}.isdisjoint(key.split("."))


def _refuse(faults: Iterable[str]) -> None:
    if every_fault := "\n".join(dict.fromkeys(faults)):
        raise InputError(every_fault)


async def _check_settings(job: Job, resources: Resources) -> None:
    config = resources.config
    if config.topology.is_remote:
        await resources.remote_model.client.start()
    elif resources.is_here:
        resources.device_type()  # raises if the stage's GPUs are missing
        check_vllm(job, resources)
    if config.rollout.endpoint != EndpointConfig():
        await resources.recording_proxy.start()
    stage = resources.run.config.stage_named(job.stage)
    context = CheckContext(
        resources.run.config, stage, Purpose.TRAIN if job.trains else Purpose.EVALUATE
    )
    too_long = context_length_issues(context, resources.context_length)
    _refuse(f"{each.key}: {each.message}" for each in too_long)
    if job.kind == "rl":
        advantage_estimator(config.algorithm.advantage)
        check_surrogate(config.algorithm)
    if job.trains:
        model = load_meta_model(resources.base)
        if config.model.lora:
            with torch.device("meta"):
                add_lora(model, config.model.lora, config.model.revision, seed=0)
        if config.training.gradient_checkpointing:
            enable_activation_checkpointing(model)


def _template_warnings(resources: Resources) -> Iterator[str]:
    if resources.config.topology.is_remote:
        return
    template = resources.renderer.tokenizer.chat_template
    if not template:
        yield "the model has no chat template, so it continues the prompts as plain text"
    for name in resources.config.model.chat_template_kwargs:
        if name not in str(template):
            yield f"model.chat_template_kwargs: the chat template never uses `{name}`"


def _check_disk(resources: Resources) -> None:
    disk, free = resources.plan.disk, shutil.disk_usage(resources.folder.path).free
    if disk and (needed := disk.model_bytes + disk.checkpoint_bytes) > free:
        raise InputError(
            f"the model and its checkpoints take about {size(needed)}, and {size(free)} is free "
            f"in {resources.folder.path.parent}; choose another --run-dir, or lower "
            "training.keep_checkpoints"
        )


async def check_on_login_node(run: RunResources) -> None:
    """Raises `InputError` for the first fault in the user's code or rows."""
    for path in import_paths(run.config):
        load_function(path)
    finished = run.folder.finished_jobs()
    async with run:
        for job in (each for each in run.plan.jobs if each.name not in finished):
            _check(job, run.for_stage(job.stage))


def _check(job: Job, resources: Resources) -> None:
    config, played = resources.config, []
    if job.kind == "rl":
        check_surrogate(config.algorithm)
    if not all(isinstance(e, PromptedConfig | PythonEnvironmentConfig) for e in config.environment):
        return  # the other kinds may need what only a compute node has
    for environment in resources.environments if job.kind == "rl" else ():
        played.append(
            (environment, environment.train_tasks, resources.episode_limits(config.rollout))
        )
    for each in resources.eval_sets if job.sets else ():
        played.append((each.environment, each.tasks, resources.episode_limits(each.measurement)))
    for environment, tasks, rules in played:
        if isinstance(environment, PromptedEnvironment):
            require_fit = prompt_check(resources, rules)
            for task in tasks:
                beat()
                require_fit(environment.check(task), task)
