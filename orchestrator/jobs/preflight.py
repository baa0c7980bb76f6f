"""Finds what is wrong before any weights load."""

import logging
import math
from collections.abc import Sequence

import torch

from orchestrator.config.environment import DatasetConfig
from orchestrator.config.writing import to_toml
from orchestrator.environments.protocol import Environment
from orchestrator.errors import InputError, describe
from orchestrator.jobs.workspace import Workspace
from orchestrator.models.loading import add_lora, skeleton
from orchestrator.planning.plan import Job
from orchestrator.records import Task
from orchestrator.rollout.episode import Rules
from orchestrator.store.files import write_text
from orchestrator.training.algorithms.advantages import advantage_estimator
from orchestrator.training.algorithms.surrogates import surrogate
from orchestrator.training.recompute import recompute_activations

log = logging.getLogger(__name__)


async def run(job: Job, workspace: Workspace) -> None:
    log.info("running on %s", workspace.device)
    sets = workspace.held_out_sets
    trained_on: set[int] = set()
    if workspace.plan.trains:
        _check_trainable(workspace)
        rules = workspace.rules(workspace.config.rollout)
        for environment in workspace.environments:
            trained_on.update(_check_tasks(workspace, environment, environment.train_tasks, rules))
            log.info("%s: %d tasks to train on", environment.name, len(environment.train_tasks))
    for held_out in sets:
        rules = workspace.rules(held_out.measurement)
        prompts = _check_tasks(workspace, held_out.environment, held_out.tasks, rules)
        if leaked := sum(prompt in trained_on for prompt in prompts):
            log.warning(
                "%d prompts of %s are also trained on, so not held out", leaked, held_out.name
            )
        wanted, found = held_out.measurement.instances, len(held_out.tasks)
        if wanted and wanted > found:
            log.warning(
                "%s has %d held-out tasks, not the %d asked for", held_out.name, found, wanted
            )
    _check_template(workspace)
    _record(workspace)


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
    if workspace.base.is_adapter:
        raise InputError(
            f"model.base: {config.model.base} is a LoRA adapter; to train on from it, merge it "
            "into its base model first (peft's merge_and_unload)"
        )
    advantage_estimator(config.algorithm.advantage)
    surrogate(config.algorithm)
    model = skeleton(workspace.base)
    if config.model.lora:
        with torch.device("meta"):
            add_lora(model, config.model.lora, config.model.revision, seed=0)
    if config.training.gradient_checkpointing:
        recompute_activations(model)


def _check_tasks(
    workspace: Workspace, environment: Environment, tasks: Sequence[Task], rules: Rules
) -> list[int]:
    """Returns a hash of each prompt."""
    limit, why = _prompt_limit(workspace, rules)
    vocabulary = getattr(workspace.base.text_config(), "vocab_size", None) or math.inf
    chat, prompts = workspace.chat, []
    for task in tasks:
        opening = environment.check(task)
        try:
            ids = chat.encode_prompt(chat.render(opening.messages, opening.tools))
        except Exception as error:
            raise InputError(
                f"{task.origin}: the chat template or the tokenizer fails: {describe(error)}"
            ) from error
        if not ids:
            raise InputError(f"{task.origin}: the chat template gives an empty prompt")
        if max(ids) >= vocabulary:
            raise InputError(
                f"{task.origin}: the tokenizer gives id {max(ids)}, which the model lacks"
            )
        if len(ids) > limit:
            raise InputError(f"{task.origin}: the prompt has {len(ids)} tokens, but {why}")
        prompts.append(hash(tuple(ids)))
    return prompts


def _prompt_limit(workspace: Workspace, rules: Rules) -> tuple[int, str]:
    """The most tokens that a prompt may have, and why."""
    rollout, total, reply = (
        workspace.config.rollout,
        rules.max_total_tokens,
        rules.sampling.max_new_tokens,
    )
    context = f"the model's context ({workspace.context_length})"
    if total > workspace.context_length:
        raise InputError(f"rollout.max_total_tokens: {total} is more than {context}")
    budget = f"rollout.max_total_tokens ({total})" if rollout.max_total_tokens else context
    if rollout.max_prompt_tokens is None:
        return total - reply, f"max_new_tokens ({reply}) must fit beside it in {budget}"
    prompt_limit = f"rollout.max_prompt_tokens ({rollout.max_prompt_tokens})"
    if rollout.max_prompt_tokens + reply > total:
        raise InputError(f"{prompt_limit} plus max_new_tokens ({reply}) is more than {budget}")
    return rollout.max_prompt_tokens, f"the limit is {prompt_limit}"
