"""Finds what is wrong before any weights load."""

import hashlib
import logging
import shutil
from collections.abc import Iterable

import torch

from orchestrator.checks.model import context_faults
from orchestrator.config.data import HubData
from orchestrator.config.environments.base import RowsConfig
from orchestrator.config.rollout import EndpointConfig
from orchestrator.config.writing import to_toml
from orchestrator.errors import InputError
from orchestrator.jobs.node_checks import start_and_check
from orchestrator.jobs.row_checks import RowChecks
from orchestrator.jobs.stations import stations
from orchestrator.jobs.vllm_checks import check_vllm
from orchestrator.jobs.workspace import Workspace
from orchestrator.models.loading import add_lora, skeleton
from orchestrator.planning.plan import Job
from orchestrator.planning.seating import samples_in_driver
from orchestrator.store.inputs import hub_sources
from orchestrator.tables.reader import Table
from orchestrator.tracking.requirements import tracking_faults
from orchestrator.training.algorithms.advantages import advantage_estimator
from orchestrator.training.algorithms.surrogates import surrogate
from orchestrator.training.recompute import recompute_activations
from orchestrator.wording import size

log = logging.getLogger(__name__)


async def run(job: Job, workspace: Workspace) -> None:
    """What `validate` could not check: it has no tokenizer, network or user's code."""
    if workspace.stages_here:
        workspace = workspace.of_stage(workspace.stages_here[0])
    plan, finished = workspace.plan, workspace.folder.finished_jobs()
    pending = [each for each in plan.after(job) if each.name not in finished]
    jobs = [(each, workspace.of_stage(each.stage)) for each in pending]
    is_remote = workspace.config.topology.is_remote
    if any(own.config.topology.is_remote != is_remote for _, own in jobs):
        raise InputError(
            "topology.engine: must be `openai` in every stage or in none, since an endpoint "
            "doesn't have the run's weights; measure it in a run of its own, with `rlrun eval`"
        )
    await start_and_check(workspace.cluster, workspace.placed_config, workspace.folder.path)
    if not is_remote:
        log.info("running on %s", _device_type(workspace))
    _refuse(tracking_faults(workspace.run_config.tracking))
    for each, own in jobs:
        await _check_settings(each, own)
    for each, own in jobs:  # some know their tasks only once they have started
        for environment in own.environments if each.kind == "rl" or each.sets else ():
            await environment.start()
    if job.name not in finished:  # a run that has begun may need only a little more room
        _check_disk(workspace)
    rows = RowChecks()
    for each, own in jobs:
        await rows.check(each, own)
    _refuse(rows.faults)
    if not any("also trained on" in notice for notice in plan.notices):
        rows.warn_of_leaks()
    for own in () if is_remote else {id(own.chat): own for _, own in jobs}.values():
        _check_template(own)
    _record(workspace)


def _refuse(faults: Iterable[str]) -> None:
    if every_fault := "\n".join(dict.fromkeys(faults)):
        raise InputError(every_fault)


async def _check_settings(job: Job, workspace: Workspace) -> None:
    config = workspace.config
    if config.topology.is_remote:
        await workspace.remote_policy.client.start()
    elif workspace.is_here:
        _device_type(workspace)
        check_vllm(job, workspace)
    if config.rollout.endpoint != EndpointConfig():
        await workspace.endpoint.start()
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


def _device_type(workspace: Workspace) -> str:
    """Raises `InputError` if the stage's devices are not there."""
    if samples_in_driver(workspace.config):
        return workspace.device.type
    seated = stations(workspace.config, workspace.cluster)
    return "cuda" if seated.trainers[0].gpus else workspace.device.type


def _check_disk(workspace: Workspace) -> None:
    disk, free = workspace.plan.disk, shutil.disk_usage(workspace.folder.path).free
    if disk and (needed := disk.model_bytes + disk.checkpoint_bytes) > free:
        raise InputError(
            f"the model and its checkpoints take about {size(needed)}, and {size(free)} is free "
            f"in {workspace.folder.path.parent}; choose another --run-dir, or lower "
            "training.keep_checkpoints"
        )


def _check_template(workspace: Workspace) -> None:
    template = workspace.chat.tokenizer.chat_template
    if not template:
        log.warning("the model has no chat template, so it continues the prompts as plain text")
    for name in workspace.config.model.chat_template_kwargs:
        if name not in str(template):
            log.warning("model.chat_template_kwargs: the chat template never uses `%s`", name)


def _record(workspace: Workspace) -> None:
    """Pins what the config left to the data and the hub. A later launch then gets the same
    model, and a later evaluation, however large, can't reach rows that were trained on."""
    config, is_remote = workspace.run_config, workspace.config.topology.is_remote
    commit = None if is_remote else workspace.base.commit()
    stages = [workspace.of_stage(view.name) for view in config.views]
    sizes = [[len(each.eval_tasks) for each in stage.environments] for stage in stages]
    for stage, held_out in zip(stages, sizes, strict=True):
        if commit and not workspace.base.is_folder:
            stage.config.model.revision = commit
        for settings, tasks in zip(stage.config.environment, held_out, strict=True):
            if isinstance(settings, RowsConfig) and settings.train and not settings.eval:
                settings.held_out = tasks
    workspace.folder.save_config(
        to_toml(config),
        model_revision=commit,
        hub_hashes=_hub_hashes(workspace),
        device=None if is_remote else _device_type(workspace),
        dtype=None if is_remote else str(workspace.dtype).removeprefix("torch."),
    )


def _hub_hashes(workspace: Workspace) -> dict[str, str]:
    hashes = {str(source): _rows_hash(source) for source in hub_sources(workspace.run_config)}
    earlier = workspace.folder.run().get("hub_hashes", {})
    _refuse(
        f"the rows of {name} on the hub have changed since the run last ran; pin its `revision`, "
        "or pass --force to go on with the new ones"
        for name, checksum in hashes.items()
        if earlier.get(name, checksum) != checksum
    )
    return hashes


def _rows_hash(source: HubData) -> str:
    digest = hashlib.sha256()
    for record in Table(source):
        digest.update(record.text.encode(errors="surrogatepass"))
    return digest.hexdigest()
