"""Rules for the list of stages, and for what each may override."""

import re
from collections.abc import Iterator

from orchestrator.config.issues import Issue
from orchestrator.config.rules.tasks import repeated
from orchestrator.config.run import Config
from orchestrator.config.stages import SftStage

JOB_NAME = re.compile(r"preflight|evaluate-after-.*|.*-(before|after)")
UNUSED_BY = {
    "sft": ("algorithm",),
    "evaluate": ("algorithm", "training"),
    "export": ("algorithm", "environment", "rollout", "training", "evaluation", "sandbox"),
}


def _names_are_free(config: Config) -> Iterator[Issue]:
    names = [(f"stages.{each.number}.name", each.name) for each in config.staged]
    yield from repeated(names, "stages")
    for (key, name), each in zip(names, config.staged, strict=True):
        if JOB_NAME.fullmatch(name) or (name == "evaluate" and each.stage.kind != name):
            yield Issue(key, f"`{name}` is how rlrun names its own jobs; choose another")


def _overrides_have_an_effect(config: Config) -> Iterator[Issue]:
    for each in config.staged:
        key, kind, model = f"stages.{each.number}", each.stage.kind, each.overrides.get("model", {})
        for section in UNUSED_BY.get(kind, ()):
            if section in each.overrides:
                message = f"has no effect on a stage of kind `{kind}`; remove it"
                yield Issue(f"{key}.{section}", message, "warning", related=(f"{key}.kind",))
        for name in ("base", "revision"):
            if name in model and getattr(each.config.model, name) != getattr(config.model, name, 0):
                message = "a stage starts from the weights of the one before; set it in [model]"
                yield Issue(f"{key}.model.{name}", message)
        for name in ("stall_timeout_s", "max_restarts"):
            if getattr(each.config.compute, name) != getattr(config.compute, name):
                yield Issue(
                    f"{key}.compute.{name}", "is one for the whole run; set it in [compute]"
                )


def _something_uses_the_algorithm(config: Config) -> Iterator[Issue]:
    if not config.has_rl_stage and config.algorithm.is_changed:
        message = "has no effect, since no stage is one of RL; remove it"
        yield Issue("algorithm", message, "warning", related=("stages",))


def _one_source_of_each_setting(config: Config) -> Iterator[Issue]:
    for each in config.staged:
        stage, key, training = each.stage, f"stages.{each.number}", each.overrides.get("training")
        if not isinstance(stage, SftStage):
            continue
        rivals = (
            ("demonstrations", stage.demonstrations is not None, "data"),
            ("validation_rows", stage.validation_rows is not None, "validation_data"),
            ("training.steps", "steps" in (training or ()), "epochs"),
            ("training.warmup_steps", "warmup_steps" in (training or ()), "warmup_ratio"),
        )
        for name, is_set, rival in rivals:
            if is_set and getattr(stage, rival) is not None:
                message = f"has no effect beside `{rival}`; remove one"
                yield Issue(f"{key}.{name}", message, related=(f"{key}.{rival}",))


def _validation_is_held_out(config: Config) -> Iterator[Issue]:
    for key, stage in config.sft_stages:
        if stage.data and stage.validation_data == stage.data:
            message = "is also what is trained on; remove it, and some rows are held out instead"
            yield Issue(f"{key}.validation_data", message, "warning", related=(f"{key}.data",))


def _gates_have_a_set(config: Config) -> Iterator[Issue]:
    message = "there is no set to judge; add an [environment] or [[evaluation.sets]]"
    is_measured = any(each.config.set_names for each in config.staged)
    if config.stages and config.evaluation.gate and not (is_measured or config.set_names):
        yield Issue("evaluation.gate", message, related=("environment", "stages"))
    for each in config.staged if config.stages else ():
        if each.config.evaluation.gate and not each.config.set_names:
            yield each.located(Issue("evaluation.gate", message, related=("environment",)))


def _all_stages_or_none_use_an_endpoint(config: Config) -> Iterator[Issue]:
    message = (
        "must be `openai` in every stage or in none, since an endpoint doesn't have the run's "
        "weights; measure it in a run of its own, with `rlrun eval`"
    )
    for each in config.staged:
        if each.config.topology.is_remote != config.topology.is_remote:
            yield each.located(Issue("topology.engine", message))


RULES = (
    _all_stages_or_none_use_an_endpoint,
    _names_are_free,
    _overrides_have_an_effect,
    _something_uses_the_algorithm,
    _one_source_of_each_setting,
    _validation_is_held_out,
    _gates_have_a_set,
)
