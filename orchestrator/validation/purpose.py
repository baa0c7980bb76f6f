"""Whether a config has what training, or evaluation alone, needs."""

from collections.abc import Iterator

from orchestrator.config.issues import Issue
from orchestrator.config.run import Config

ENGINE = "topology.engine"


def is_for_training(config: Config) -> bool:
    """What a config is taken for when no command says."""
    if config.topology.engine == "openai":
        return bool(config.stages) or _sets_training(config)
    return bool(config.stages) or config.runs_rl or not config.set_names


def purpose_faults(config: Config, trains: bool) -> Iterator[Issue]:
    if not trains:
        if not any(view.config.set_names for view in config.views):
            message = "there is nothing to evaluate on; set it, or add [[evaluation.sets]]"
            yield Issue("environment.0.eval", message, related=("environment.0.train",))
        elif not is_for_training(config) and _sets_training(config):
            yield Issue(
                "environment.0.train",
                "is not set, so this config can only be evaluated, and [training] and [algorithm] "
                "have no effect; set it, or remove those",
                "warning",
                related=(ENGINE,),
            )
        return
    for each in config.staged:
        if each.trains:
            yield from map(each.located, _training_faults(each.config))
        elif each.stage.kind == "evaluate" and not each.config.set_names:
            message = "there is nothing to evaluate on; add an [environment] or [[evaluation.sets]]"
            yield each.located(Issue("stages.0.kind", message, related=("environment",)))


def _training_faults(config: Config) -> Iterator[Issue]:
    if config.stages and config.has_rl_stage and not config.environment:
        message = "a stage of RL needs tasks; add an [environment], to the run or to this stage"
        yield Issue("stages.0.kind", message, related=("environment",))
    if config.topology.engine == "openai":
        yield Issue(
            ENGINE,
            "an `openai` endpoint can be evaluated but not trained; choose `builtin` or `vllm`, "
            "or remove [training] and [algorithm] and use `rlrun eval`",
        )
    for number, environment in enumerate(config.environment):
        if not environment.has_training_tasks and config.has_rl_stage:
            message = f"is required to train on `{environment.label}`; set it, or use `rlrun eval`"
            yield Issue(f"environment.{number}.train", message)


def _sets_training(config: Config) -> bool:
    return config.algorithm.is_changed or config.training.is_changed
