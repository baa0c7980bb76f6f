"""Checks the list of stages, what each overrides, and that the run has something to do."""

import re
from collections.abc import Iterator

from orchestrator.config.checks import CheckContext, Purpose
from orchestrator.config.compute import RayConfig
from orchestrator.config.graders import ADD_A_MEASURE
from orchestrator.config.issues import Issue
from orchestrator.config.run import Config
from orchestrator.config.section import Section
from orchestrator.config.settings import Settings
from orchestrator.config.traits import Trait, keys_with
from orchestrator.validation.context import RunContext
from orchestrator.validation.settings import duplicate_names

RESERVED_JOB_NAME = re.compile(r"preflight|evaluate-after-.*|.*-(before|after)")
ENGINE = "topology.engine"
# A stage that overrides a run-wide key is an error, with these exceptions. Such a config can still
# be planned, and the value says whether it blocks a launch.
RUN_WIDE_WARNINGS = {
    "compute.executor": True,
    "compute.ray.address": True,
    "compute.ray.wait_s": False,
}


def is_for_training(config: Config) -> bool:
    """Guesses whether a config is meant for `launch` and not `eval`, for `validate` and `plan`."""
    if config.stages:
        return True
    if config.topology.is_remote:
        return _has_training_settings(config)
    return config.resolved_stages[0].runs_rl or not config.set_names


def _has_training_settings(config: Config) -> bool:
    return config.algorithm.is_changed or config.training.is_changed


def check_something_to_do(run: RunContext) -> Iterator[Issue]:
    config = run.config
    if not config.environment and not config.stages:
        message = 'is required; add an [environment] table, for example with kind = "arithmetic"'
        yield Issue("environment", message, related=("stages",))
    if run.purpose is not Purpose.EVALUATE:
        return
    if not any(view.settings.set_names for view in config.views):
        message = "there is nothing to evaluate on; set this key, or add [[evaluation.sets]]"
        if any(grader.is_relative for each in config.environment for grader in each.graders):
            message = f"are all relative, so no evaluation can use them. {ADD_A_MEASURE}"
        key = "graders" if any(each.has_tasks for each in config.environment) else "eval"
        yield Issue(f"environment.0.{key}", message, related=("environment.0.train",))
    elif not is_for_training(config) and _has_training_settings(config):
        message = (
            "is not set, so this config can only be evaluated, and [training] and [algorithm] "
            "have no effect; set it, or remove those tables"
        )
        yield Issue("environment.0.train", message, "warning", related=(ENGINE,))


def check_stage_names(run: RunContext) -> Iterator[Issue]:
    stages = {f"stages.{each.number}.name": each for each in run.config.resolved_stages}
    yield from duplicate_names(((key, each.name) for key, each in stages.items()), "stages")
    for key, stage in stages.items():
        name = stage.name
        if RESERVED_JOB_NAME.fullmatch(name) or (name == "evaluate" and stage.spec.kind != name):
            yield Issue(key, f"`{name}` is reserved for rlrun's own jobs; choose another name")


def check_gates_have_a_set(run: RunContext) -> Iterator[Issue]:
    config = run.config
    if not config.stages and all(each.has_absolute_rewards for each in config.environment):
        return
    message = "there is no evaluation set for it to check; add [environment] or [[evaluation.sets]]"
    if config.evaluation.gate and not any(view.settings.set_names for view in config.views):
        yield Issue("evaluation.gate", message, related=("environment", "stages"))
    for stage in config.resolved_stages if config.stages else ():
        if stage.settings.evaluation.gate and not stage.settings.set_names:
            yield stage.located(Issue("evaluation.gate", message, related=("environment",)))


def check_remote_engine_is_run_wide(context: CheckContext) -> Iterator[Issue]:
    is_remote = context.settings.topology.is_remote
    if is_remote != context.run.topology.is_remote and not (
        is_remote and context.stage.spec.may_use_other_model
    ):
        yield context.error(
            ENGINE,
            "must be `openai` in every stage or in none, since an endpoint does not have the run's "
            "weights; evaluate the endpoint in a separate run, with `rlrun eval`",
        )


def check_run_wide_keys(context: CheckContext) -> Iterator[Issue]:
    """All stages share one base model, one cluster and one watchdog."""
    if not context.stage.overrides:
        return
    run_tables = _run_wide_tables(context.run)
    for table, own in _run_wide_tables(context.settings).items():
        if table.partition(".")[0] not in context.stage.overrides:
            continue
        if table == "model" and context.stage.uses_other_model:
            continue
        written = context.stage.overrides.get(table, keys_with(Trait.RUN_WIDE, type(own)))
        for name in keys_with(Trait.RUN_WIDE, type(own)):
            if name not in written or getattr(own, name) == getattr(run_tables[table], name):
                continue
            key, fix = f"{table}.{name}", f"set it in [{table}] for the whole run"
            message = f"cannot differ between stages; {fix}"
            if table == "model":
                message = f"a stage starts from the weights of the previous stage; {fix}"
            if key in RUN_WIDE_WARNINGS:
                yield context.warning(key, message, blocks_launch=RUN_WIDE_WARNINGS[key])
            else:
                yield context.error(key, message)


def _run_wide_tables(settings: Settings) -> dict[str, Section]:
    compute = settings.compute
    return {"model": settings.model, "compute": compute, "compute.ray": compute.ray or RayConfig()}


RUN_CHECKS = (check_something_to_do, check_stage_names, check_gates_have_a_set)
STAGE_CHECKS = (check_remote_engine_is_run_wide, check_run_wide_keys)
