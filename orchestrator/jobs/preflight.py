"""Finds what is wrong before any weights load."""

import logging
import math
import shutil
from collections.abc import Iterable, Sequence
from itertools import takewhile

import torch

from orchestrator.checks.model import context_faults
from orchestrator.checks.services import service_faults
from orchestrator.config.environment import DatasetConfig
from orchestrator.config.writing import to_toml
from orchestrator.environments.protocol import Environment, Opening
from orchestrator.errors import InputError, describe
from orchestrator.jobs.workspace import Workspace
from orchestrator.models.loading import add_lora, skeleton
from orchestrator.planning.plan import Job
from orchestrator.processes.tasks import map_concurrently
from orchestrator.records import Task
from orchestrator.rollout.chat import Chat
from orchestrator.rollout.episode import Rules
from orchestrator.store.files import write_text
from orchestrator.training.algorithms.advantages import advantage_estimator
from orchestrator.training.algorithms.surrogates import surrogate
from orchestrator.training.recompute import recompute_activations
from orchestrator.wording import counted, size

log = logging.getLogger(__name__)

MAX_ROW_FAULTS = 10


async def run(job: Job, workspace: Workspace) -> None:
    """What `validate` could not check: it has no tokenizer, network or user's code."""
    config, trains = workspace.config, workspace.plan.trains
    log.info("running on %s", workspace.device)
    _refuse(await service_faults(config))
    too_long = context_faults(config, workspace.context_length, trains)
    _refuse(f"{each.key}: {each.message}" for each in too_long)
    _check_disk(workspace)
    if trains:
        _check_trainable(workspace)
    await _check_all_tasks(workspace)
    _check_template(workspace)
    _record(workspace)


def _refuse(faults: Iterable[str]) -> None:
    if every_fault := "\n".join(dict.fromkeys(faults)):
        raise InputError(every_fault)


def _check_disk(workspace: Workspace) -> None:
    disk, free = workspace.plan.disk, shutil.disk_usage(workspace.folder.path).free
    if disk and (needed := disk.model_bytes + disk.checkpoint_bytes) > free:
        raise InputError(
            f"the model and its checkpoints take about {size(needed)}, and {size(free)} is free "
            f"in {workspace.folder.path.parent}; choose another --run-dir, or lower "
            "training.keep_checkpoints"
        )


async def _check_all_tasks(workspace: Workspace) -> None:
    faults: list[str] = []
    trained_on: set[int] = set()
    was_warned = any("also trained on" in notice for notice in workspace.plan.notices)
    for environment in workspace.environments if workspace.plan.trains else ():
        rules, tasks = workspace.rules(workspace.config.rollout), environment.train_tasks
        trained_on.update(await _check_tasks(workspace, environment, tasks, rules, faults))
        log.info("%s: %s to train on", environment.name, counted(len(tasks), "task"))
    for held_out in workspace.held_out_sets:
        rules, name = workspace.rules(held_out.measurement), held_out.name
        prompts = await _check_tasks(workspace, held_out.environment, held_out.tasks, rules, faults)
        log.info("%s: %s to evaluate on", name, counted(len(held_out.tasks), "task"))
        if not was_warned and (leaked := sum(prompt in trained_on for prompt in prompts)):
            log.warning("%d prompts of %s are also trained on, so not held out", leaked, name)
    _refuse(faults)


def _record(workspace: Workspace) -> None:
    """Pins what the config left to the data and the hub. A later launch then gets the same
    model, and a later evaluation, however large, can't reach rows that were trained on."""
    config, commit = workspace.config, workspace.base.commit()
    if commit and not workspace.base.is_folder:
        config.model.revision = commit
    for settings, environment in zip(config.environment, workspace.environments, strict=True):
        if isinstance(settings, DatasetConfig) and settings.train and not settings.eval:
            settings.held_out = len(environment.eval_tasks)
    write_text(workspace.folder.config, to_toml(config))
    workspace.folder.update_run(
        model=workspace.base.location,
        model_revision=commit,
        device=workspace.device.type,
        dtype=str(workspace.dtype).removeprefix("torch."),
    )


def _check_template(workspace: Workspace) -> None:
    template = workspace.chat.tokenizer.chat_template
    if not template:
        log.warning("the model has no chat template, so it continues the prompts as plain text")
    for name in workspace.config.model.chat_template_kwargs:
        if name not in str(template):
            log.warning("model.chat_template_kwargs: the chat template never uses `%s`", name)


def _check_trainable(workspace: Workspace) -> None:
    config = workspace.config
    advantage_estimator(config.algorithm.advantage)
    surrogate(config.algorithm)
    model = skeleton(workspace.base)
    if config.model.lora:
        with torch.device("meta"):
            add_lora(model, config.model.lora, config.model.revision, seed=0)
    if config.training.gradient_checkpointing:
        recompute_activations(model)


async def _check_tasks(
    workspace: Workspace,
    environment: Environment,
    tasks: Sequence[Task],
    rules: Rules,
    faults: list[str],
) -> list[int]:
    """Adds to `faults`, and returns a hash of each prompt."""
    limit, why = _prompt_limit(workspace, rules)
    vocabulary = getattr(workspace.base.text_config(), "vocab_size", None) or math.inf

    async def check(task: Task) -> int | None:
        try:
            ids = _encode(workspace.chat, environment.check(task), task)
            if max(ids) >= vocabulary:
                raise InputError(
                    f"{task.origin}: the tokenizer gives id {max(ids)}, which the model lacks"
                )
            if len(ids) > limit:
                raise InputError(f"{task.origin}: the prompt has {len(ids)} tokens, but {why}")
            await environment.rehearse(task)
        except InputError as error:
            faults.append(str(error))
            return None
        return hash(tuple(ids))

    await environment.start()
    unchecked = takewhile(lambda _: len(faults) < MAX_ROW_FAULTS, tasks)
    prompts = await map_concurrently(check, unchecked, workspace.sandboxes.concurrency)
    if len(faults) >= MAX_ROW_FAULTS:
        _refuse([*faults, "(the rows after these were not checked)"])
    return [prompt for prompt in prompts if prompt is not None]


def _encode(chat: Chat, opening: Opening, task: Task) -> list[int]:
    try:
        ids = chat.encode_prompt(chat.render(opening.messages, opening.tools))
    except Exception as error:
        raise InputError(
            f"{task.origin}: the chat template or the tokenizer fails: {describe(error)}"
        ) from error
    if not ids:
        raise InputError(f"{task.origin}: the chat template gives an empty prompt")
    return ids


def _prompt_limit(workspace: Workspace, rules: Rules) -> tuple[int, str]:
    """The most tokens that a prompt may have, and why."""
    rollout, total = workspace.config.rollout, rules.max_total_tokens
    if limit := rollout.max_prompt_tokens:
        return limit, f"the limit is rollout.max_prompt_tokens ({limit})"
    reply = rules.sampling.max_new_tokens
    budget = "rollout.max_total_tokens" if rollout.max_total_tokens else "the model's context"
    return total - reply, f"max_new_tokens ({reply}) must fit beside it in {budget} ({total})"
