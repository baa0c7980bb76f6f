"""Warns of settings that are valid, but have no effect because of the rest of the config."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from orchestrator.config.checks import CheckContext
from orchestrator.config.environment import EnvironmentConfig, PromptedConfig
from orchestrator.config.issues import Issue
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.section import Section
from orchestrator.config.stages import UnloadedStageConfig
from orchestrator.config.tools import runs_tools
from orchestrator.config.traits import Trait, keys_with
from orchestrator.validation.context import RunContext
from orchestrator.validation.settings import is_changed

SAMPLING_KEYS = ("temperature", "top_p")
TASK_SAMPLING_KEYS = (*SAMPLING_KEYS, "group_size", "max_error_rate")
"""Any stage that samples training tasks reads these, whether or not it trains on them."""


def check_rl_settings_without_rl(run: RunContext) -> Iterator[Issue]:
    config, stages = run.config, run.config.resolved_stages
    if not all(map(_is_known, stages)):
        return
    if not any(each.spec.samples_rollouts for each in stages) and config.algorithm.is_changed:
        message = "has no effect, since there is no RL stage; remove it"
        yield Issue("algorithm", message, "warning", ("stages",))
    if any(each.runs_rl for each in stages):
        return
    reason, related = "only applies to RL, and this run has none", ("environment", "stages")
    generates = any(each.spec.samples_tasks and not each.trains for each in stages)
    for name in () if generates else SAMPLING_KEYS:
        differs = getattr(config.rollout, name) != getattr(config.evaluation, name)
        if differs and is_changed(config.rollout, name):
            message = f"{reason}; to evaluate with this value, set evaluation.{name}"
            yield Issue(f"rollout.{name}", message, "warning", related)
    trains_on_rows = any(each.trains and not each.spec.samples_rollouts for each in stages)
    is_from_preset = config.algorithm.name == "gspo"
    if trains_on_rows and is_changed(config.training, "updates_per_step") and not is_from_preset:
        yield Issue("training.updates_per_step", f"{reason}; remove it", "warning", related)


def check_stage_overrides(context: CheckContext) -> Iterator[Issue]:
    stage, settings, spec = context.stage, context.settings, context.stage.spec
    if not stage.overrides:
        return

    def overrides(table: str, name: str) -> bool:
        own, whole = (getattr(getattr(each, table), name) for each in (settings, context.run))
        return name in stage.overrides.get(table, ()) and own != whole

    no_effect = f"has no effect on a stage of kind `{spec.label}`"
    for table in spec.unused_sections:
        if table in stage.overrides:
            yield context.warning(f"stages.0.{table}", f"{no_effect}; remove it", "stages.0.kind")
    for table in ("rollout", "training"):
        if spec.samples_rollouts or table in spec.unused_sections or not _is_known(stage):
            continue
        section: type[Section] = type(getattr(settings, table))
        for name in keys_with(Trait.RL_ONLY, section):
            if overrides(table, name) and not (spec.samples_tasks and name in TASK_SAMPLING_KEYS):
                fix = f"to evaluate with this value, set evaluation.{name}"
                fix = fix if name in SAMPLING_KEYS else "remove it"
                yield context.warning(f"{table}.{name}", f"only applies to an RL stage; {fix}")
    if not spec.trains:
        message = f"{no_effect}, which trains nothing; remove it"
        if settings.model.lora and overrides("model", "lora"):
            yield context.warning("model.lora", message)
        if overrides("evaluation", "every") and "evaluation" not in spec.unused_sections:
            yield context.warning("evaluation.every", message)
    own, whole = settings.rollout.endpoint, context.run.rollout.endpoint
    if (own.host, own.port) == (whole.host, whole.port) and own.url != whole.url:
        yield context.warning(
            "rollout.endpoint.url",
            "is ignored, because stages that use the same port share one endpoint and its URL; "
            "set it in [rollout.endpoint], or give this stage its own `port`",
        )


def check_model_and_hardware(context: CheckContext) -> Iterator[Issue]:
    settings = context.settings
    model, compute = settings.model, settings.compute
    if model.revision and Path(model.base).is_absolute():
        message = "has no effect on a folder; remove it"
        yield context.warning("model.revision", message, "model.base")
    if compute.gpu_type and compute.gpu_count == 0:
        message = "has no effect with gpu_count = 0; remove it"
        yield context.warning("compute.gpu_type", message, "compute.gpu_count")


def check_turn_limits(context: CheckContext) -> Iterator[Issue]:
    settings, rollout = context.settings, context.settings.rollout
    if rollout.max_turns > settings.max_turns:
        message = "is above 1, but these environments end after one turn; remove it"
        yield context.warning("rollout.max_turns", message, "environment")
    if settings.max_turns > 1:
        return
    if any(map(_shows_tool_results, settings.environment)):
        message = "is 1, so the model would never see what a tool returns; raise it, or remove it"
        yield context.warning("rollout.max_turns", message, "environment")
    if rollout.max_observation_tokens:
        message = "has no effect on episodes of one turn; remove it"
        yield context.warning("rollout.max_observation_tokens", message, "environment")


def _shows_tool_results(environment: EnvironmentConfig) -> bool:
    if isinstance(environment, PromptedConfig):
        return runs_tools(environment)
    return bool(getattr(environment, "tools", None))


def check_environment_features(context: CheckContext) -> Iterator[Issue]:
    """Some rollout settings only apply to some kinds of environment."""
    rollout = context.settings.rollout

    def users_of(key: str) -> tuple[list[EnvironmentConfig], bool]:
        """The environments that run with this value of the key, and whether a named set does."""
        stage = context.stage
        stages = [stage] if stage.number is not None and stage.owns(key) else context.run.views
        environments = [one for each in stages for one in each.settings.environment]
        return environments, any(each.settings.evaluation.sets for each in stages)

    key = "rollout.snapshots"
    if rollout.snapshots and not any(each.may_save_state for each in users_of(key)[0]):
        message = "has no effect, since these environments have no state to save; remove it"
        yield context.warning(key, message, "environment")
    key = "rollout.endpoint"
    if rollout.endpoint.is_changed and not any(e.may_call_endpoint for e in users_of(key)[0]):
        message = "has no effect, since none of these environments calls the model; remove it"
        yield context.warning(key, message, "environment")
    if rollout.max_prompt_tokens:
        environments, has_sets = users_of(key := "rollout.max_prompt_tokens")
        if environments and not has_sets and all(e.writes_own_prompts for e in environments):
            message = (
                "only affects the plan's estimates, since these environments write their prompts "
                "during the episode; to limit the length, set rollout.max_total_tokens"
            )
            yield context.warning(key, message, "environment")


def check_algorithm(context: CheckContext) -> Iterator[Issue]:
    if not context.stage.spec.samples_rollouts:
        return
    algorithm, topology = context.settings.algorithm, context.settings.topology
    if is_changed(algorithm, "max_sampling_rounds") and not algorithm.dynamic_sampling:
        message = "has no effect without dynamic_sampling; set that, or remove this"
        yield context.warning(
            "algorithm.max_sampling_rounds", message, "algorithm.dynamic_sampling"
        )
    cap, upper_bound = algorithm.importance_cap, algorithm.importance_mask_above
    if cap and upper_bound and cap >= upper_bound:
        message = (
            "has no effect, since importance_mask_above masks such weights; lower or remove it"
        )
        yield context.warning(
            "algorithm.importance_cap", message, "algorithm.importance_mask_above"
        )
    if not algorithm.kl_bias_correction and not (algorithm.kl_coef and algorithm.kl_in == "loss"):
        message = "has no effect, since the loss has no KL term; remove it"
        related = ("algorithm.kl_coef", "algorithm.kl_in")
        yield context.warning("algorithm.kl_bias_correction", message, *related)
    if algorithm.kl_coef:
        return
    if algorithm.kl_in != algorithm.preset.get("kl_in", "loss"):
        message = "has no effect with kl_coef = 0; set kl_coef, or remove this"
        yield context.warning("algorithm.kl_in", message, "algorithm.kl_coef")
    is_inherited = "topology" not in context.stage.overrides
    if _has_frozen_model(context.run.resolved_stages if is_inherited else [context.stage]):
        return
    if topology.cpu_reference:
        message = "has no effect, since algorithm.kl_coef is 0; remove it, or set kl_coef"
        yield context.warning("topology.cpu_reference", message, "algorithm.kl_coef")
    if topology.gpus_for_reference:
        yield context.warning(
            "topology.gpus_for_reference",
            "the reference model is only needed for KL, and algorithm.kl_coef is 0, so these "
            "GPUs would be idle; give them to training, or set kl_coef",
            "algorithm.kl_coef",
        )


def check_reference_devices(run: RunContext) -> Iterator[Issue]:
    """For a run without RL. `check_algorithm` knows better what an RL stage lacks."""
    stages = [each for each in run.config.resolved_stages if each.trains]
    if _has_frozen_model(stages) or any(
        s.spec.samples_rollouts or not _is_known(s) for s in stages
    ):
        return
    for stage in stages:
        for name in ("cpu_reference", "gpus_for_reference"):
            if getattr(stage.settings.topology, name):
                message = "has no effect, since no stage has a reference model; remove it"
                yield stage.located(Issue(f"topology.{name}", message, "warning", ("stages",)))


def _has_frozen_model(stages: Iterable[ResolvedStage]) -> bool:
    return any(not role.is_trained for stage in stages for role in stage.roles)


def check_schedule(context: CheckContext) -> Iterator[Issue]:
    stage, settings = context.stage, context.settings
    if not context.trains:
        return
    if not settings.training.learning_rate:
        message = "is 0, so nothing will be learned; 1e-5 is a common starting point"
        yield context.warning("training.learning_rate", message)
    if not _is_known(stage) or (stage.spec.samples_rollouts and not stage.runs_rl):
        return
    steps = stage.spec.count_steps(settings, rows={})  # None if it depends on the data
    scheduled = {
        "training.checkpoint_every": settings.training.checkpoint_every,
        "training.profile_step": settings.training.profile_step,
        "evaluation.every": settings.evaluation.every,
    }
    for key, step in scheduled.items():
        if step and steps and step > steps and stage.owns(key):
            message = "is more than training.steps, so that step is never reached; lower it"
            yield context.warning(key, message, "training.steps")


def check_sandbox_settings(context: CheckContext) -> Iterator[Issue]:
    sandbox = context.settings.sandbox
    if sandbox.backend == "subprocess" and is_changed(sandbox, "processes"):
        message = "is not enforced by `subprocess`; remove it, or use `local` or `container`"
        yield context.warning("sandbox.processes", message, "sandbox.backend")
    if sandbox.backend == "collimate" and sandbox.api_key_env and not sandbox.gateway:
        message = "is only sent to a gateway; set `gateway = true`, or remove this"
        yield context.warning("sandbox.api_key_env", message, "sandbox.gateway")


def _is_known(stage: ResolvedStage) -> bool:
    """Nothing is known about what a stage reads if its class is user code that was not imported."""
    return not isinstance(stage.spec, UnloadedStageConfig)


RUN_CHECKS = (
    check_rl_settings_without_rl,
    check_reference_devices,
)
STAGE_CHECKS = (
    check_stage_overrides,
    check_model_and_hardware,
    check_turn_limits,
    check_environment_features,
    check_algorithm,
    check_schedule,
    check_sandbox_settings,
)
