"""Keys that some stages, environments or back ends honour, and those of this config don't."""

from collections.abc import Iterator

from orchestrator.config.compute import RayConfig
from orchestrator.config.environments.openenv import OpenEnvConfig
from orchestrator.config.environments.synth import SynthTaskAppConfig
from orchestrator.config.issues import Issue
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.rules.stages import UNUSED_BY
from orchestrator.config.run import Config
from orchestrator.config.section import Section

SAMPLING = ("temperature", "top_p")
ONLY_FOR_RL = {
    "rollout": (*SAMPLING, "prompts_per_step", "group_size", "max_error_rate"),
    "training": ("updates_per_step",),
}
WRITE_OWN_PROMPTS = {"synth_task_app", "verifiers"}
MAY_CALL_THE_ENDPOINT = {"python", *WRITE_OWN_PROMPTS}
MAY_SAVE_STATE = {"python", "wordle", "sokoban", "synth_env"}
SENT_TO_A_TASK_APP = {
    "temperature": "rollout.temperature",
    "top_p": "rollout.top_p",
    "max_tokens": "rollout.max_new_tokens",
    "model": "model.base",
    "inference_url": "rollout.endpoint.url",
}


def unheeded_settings(config: Config) -> Iterator[Issue]:
    yield from _without_rl(config)
    for each in config.staged if config.stages else ():
        yield from map(each.located, _in_a_stage(each, config))
    for view in config.views:
        yield from map(view.located, _by_the_kinds_of_environment(view, config))
        yield from map(view.located, _by_a_service(view.config))
        yield from map(view.located, _by_the_sandbox(view.config))


def _without_rl(config: Config) -> Iterator[Issue]:
    if any(each.config.runs_rl for each in config.staged):
        return
    for name in SAMPLING:
        is_alike = getattr(config.rollout, name) == getattr(config.evaluation, name)
        if _is_changed(config.rollout, name) and not is_alike:
            message = f"is only for RL, and none is run; to evaluate so, set evaluation.{name}"
            yield _warning(f"rollout.{name}", message, "environment", "stages")
    is_preset = config.algorithm.name == "gspo"
    if config.sft_stages and _is_changed(config.training, "updates_per_step") and not is_preset:
        message = "is only for RL, and none is run; remove it"
        yield _warning("training.updates_per_step", message, "environment", "stages")


def _in_a_stage(stage: ResolvedStage, run: Config) -> Iterator[Issue]:
    own, kind = stage.config, stage.stage.kind
    for section, names in ONLY_FOR_RL.items():
        is_judged = kind != "rl" and section not in UNUSED_BY[kind]
        for name in names if is_judged else ():
            if _overrides(stage, run, section, name):
                fix = f"to evaluate so, set evaluation.{name}" if name in SAMPLING else "remove it"
                yield _warning(f"{section}.{name}", f"is only for a stage of RL; {fix}")
    trains_nothing = f"has no effect on a stage of kind `{kind}`, which trains nothing; remove it"
    if not stage.trains and own.model.lora and _overrides(stage, run, "model", "lora"):
        yield _warning("model.lora", trains_nothing)
    if kind == "evaluate" and _overrides(stage, run, "evaluation", "every"):
        yield _warning("evaluation.every", trains_nothing)
    wait_s = (run.compute.ray or RayConfig()).wait_s
    if own.compute.ray and own.compute.ray.wait_s != wait_s:
        yield _warning("compute.ray.wait_s", "is one for the whole run; set it in [compute.ray]")
    ours, whole = own.rollout.endpoint, run.rollout.endpoint
    if (ours.host, ours.port) == (whole.host, whole.port) and ours.url != whole.url:
        message = "is one for each port; set it in [rollout.endpoint], or give the stage a `port`"
        yield _warning("rollout.endpoint.url", message)


def _by_the_kinds_of_environment(view: ResolvedStage, run: Config) -> Iterator[Issue]:
    def kinds(key: str) -> set[str]:
        """Of all that play under this value of the key."""
        is_own = view.number is not None and view.owns(key)
        users = [view.config] if is_own else [each.config for each in run.views]
        own = {environment.kind for each in users for environment in each.environment}
        return own | {"dataset" for each in users if each.evaluation.sets}

    rollout = view.config.rollout
    if rollout.snapshots and not kinds("rollout.snapshots") & MAY_SAVE_STATE:
        message = "has no effect, since these environments have no state to save; remove it"
        yield _warning("rollout.snapshots", message, "environment")
    if rollout.endpoint.is_changed and not kinds("rollout.endpoint") & MAY_CALL_THE_ENDPOINT:
        message = "has no effect, since none of these environments calls the model; remove it"
        yield _warning("rollout.endpoint", message, "environment")
    playing = kinds("rollout.max_prompt_tokens")
    if rollout.max_prompt_tokens and playing and playing <= WRITE_OWN_PROMPTS:
        message = (
            "only informs the plan, since these environments write their prompts as they play; "
            "to limit those, set rollout.max_total_tokens"
        )
        yield _warning("rollout.max_prompt_tokens", message, "environment")


def _by_a_service(config: Config) -> Iterator[Issue]:
    for number, each in enumerate(config.environment):
        key = f"environment.{number}"
        for name in each.policy_config if isinstance(each, SynthTaskAppConfig) else ():
            if own := SENT_TO_A_TASK_APP.get(name):
                message = f"is replaced by the run's own; remove it, and set {own}"
                yield _warning(f"{key}.policy_config.{name}", message)
        if (
            isinstance(each, OpenEnvConfig)
            and _is_changed(each, "connections")
            and (each.max_episodes or 0) > each.connections
        ):
            message = "is exceeded, since each of `max_episodes` holds a connection; remove one"
            yield _warning(f"{key}.connections", message, f"{key}.max_episodes")


def _by_the_sandbox(config: Config) -> Iterator[Issue]:
    sandbox = config.sandbox
    if sandbox.backend == "subprocess" and _is_changed(sandbox, "processes"):
        message = "is not enforced by `subprocess`; remove it, or use `local` or `container`"
        yield _warning("sandbox.processes", message, "sandbox.backend")
    if sandbox.backend == "collimate" and sandbox.api_key_env and not sandbox.gateway:
        message = "is only sent to a gateway; set `gateway = true`, or remove this"
        yield _warning("sandbox.api_key_env", message, "sandbox.gateway")


def _overrides(stage: ResolvedStage, run: Config, section: str, name: str) -> bool:
    own, whole = (getattr(getattr(each, section), name) for each in (stage.config, run))
    return name in stage.overrides.get(section, ()) and own != whole


def _is_changed(section: Section, name: str) -> bool:
    return bool(getattr(section, name) != type(section).model_fields[name].default)


def _warning(key: str, message: str, *related: str) -> Issue:
    return Issue(key, message, "warning", related)
