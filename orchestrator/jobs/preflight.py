"""Finds what is wrong before any weights load."""

import logging
import shutil
from collections.abc import Iterable

import torch

from orchestrator.checks.model import context_faults
from orchestrator.config.rollout import EndpointConfig
from orchestrator.errors import InputError
from orchestrator.jobs.grader_checks import try_graders
from orchestrator.jobs.held_out import Jobs, find_overlap, split_record, withhold_from_training
from orchestrator.jobs.node_checks import start_and_check
from orchestrator.jobs.pinning import pin
from orchestrator.jobs.players import recording_endpoint
from orchestrator.jobs.row_checks import LeftOut, RowChecks
from orchestrator.jobs.subjects import subject_of
from orchestrator.jobs.workspace import Workspace
from orchestrator.models.loading import add_lora, skeleton
from orchestrator.planning.plan import Job
from orchestrator.tracking.requirements import tracking_faults
from orchestrator.training.algorithms.advantages import advantage_estimator
from orchestrator.training.algorithms.surrogates import surrogate
from orchestrator.training.recompute import recompute_activations
from orchestrator.wording import counted, size

log = logging.getLogger(__name__)


async def run(job: Job, workspace: Workspace) -> None:
    """What `validate` could not check: it has no tokenizer, network or user's code."""
    if workspace.stages_here:
        workspace = workspace.of_stage(workspace.stages_here[0])
    plan, finished = workspace.plan, workspace.folder.finished_jobs()
    pending = [each for each in plan.after(job) if each.name not in finished]
    jobs = [(each, workspace.of_stage(each.stage)) for each in pending]
    stages = [own for _, own in jobs]
    await start_and_check(workspace.cluster, workspace.placed_config, workspace.folder.path)
    if device := subject_of(workspace).device_type():
        log.info("running on %s", device)
    _refuse(tracking_faults(workspace.run_config.tracking))
    for each, own in jobs:
        await _check_settings(each, own)
    for each, own in jobs:  # some know their tasks only once they have started
        for environment in own.environments if each.kind == "rl" or each.sets else ():
            await environment.start()
    if job.name not in finished:  # a run that has begun may need only a little more room
        _check_disk(workspace)
    withhold_from_training(jobs, workspace)
    left_out = await _check_rows(jobs, workspace)
    if workspace.folder.before_resume.exists() and _has_changed_grading(workspace):
        await try_graders(jobs, workspace.folder)
    for doubt in dict.fromkeys(each for own in stages for each in subject_of(own).doubts()):
        log.warning("%s", doubt)
    splits = split_record(jobs, workspace)
    overlap = workspace.folder.run().get("overlap", {}) | find_overlap(jobs, splits)
    overlap = {name: ids for name, ids in overlap.items() if ids}
    if not any("also trained on" in notice for notice in plan.notices):
        for name, ids in overlap.items():
            log.warning(
                "%s of %s: also trained on, so not held out", counted(len(ids), "task"), name
            )
    pin(workspace, splits, overlap=overlap, left_out=left_out)


async def _check_rows(jobs: Jobs, workspace: Workspace) -> list[LeftOut]:
    """Returns all that the run leaves out, with the rows of the jobs that are done."""
    earlier = [] if _has_changed_grading(workspace) else workspace.folder.run().get("left_out", [])
    rows = RowChecks(earlier)
    for job, own in jobs:
        await rows.check(job, own)
    _refuse(rows.faults)
    every = [*earlier, *rows.report_left_out(workspace.plan.notices)]
    return list({(each["environment"], each["row"]): each for each in every}.values())


def _has_changed_grading(workspace: Workspace) -> bool:
    resumes = workspace.folder.run()["resumes"]
    return bool(resumes) and any(map(_may_change_grades, resumes[-1]["changes"]))


def _may_change_grades(change: str) -> bool:
    """Whether a change that a resume lists is to a file, an environment or an evaluation set."""
    key = change.partition(": ")[0]
    return key.startswith("/") or not {"environment", "sets", "sandbox"}.isdisjoint(key.split("."))


def _refuse(faults: Iterable[str]) -> None:
    if every_fault := "\n".join(dict.fromkeys(faults)):
        raise InputError(every_fault)


async def _check_settings(job: Job, workspace: Workspace) -> None:
    config = workspace.config
    await subject_of(workspace).check(job)
    if config.rollout.endpoint != EndpointConfig():
        await recording_endpoint(workspace).start()
    too_long = context_faults(config, workspace.context_length, job.trains)
    _refuse(f"{each.key}: {each.message}" for each in too_long)
    if job.kind == "rl":
        advantage_estimator(config.algorithm.advantage)
        surrogate(config.algorithm)
    if job.trains:
        model = skeleton(workspace.base)
        if config.model.lora:
            with torch.device("meta"):
                add_lora(model, config.model.lora, config.model.revision, seed=0)
        if config.training.gradient_checkpointing:
            recompute_activations(model)


def _check_disk(workspace: Workspace) -> None:
    disk, free = workspace.plan.disk, shutil.disk_usage(workspace.folder.path).free
    if disk and (needed := disk.model_bytes + disk.checkpoint_bytes) > free:
        raise InputError(
            f"the model and its checkpoints take about {size(needed)}, and {size(free)} is free "
            f"in {workspace.folder.path.parent}; choose another --run-dir, or lower "
            "training.keep_checkpoints"
        )
