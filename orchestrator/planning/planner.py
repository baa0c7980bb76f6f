"""Config to plan. It reads no files and needs no torch."""

from collections.abc import Iterable

from orchestrator.config.environment import DatasetConfig
from orchestrator.config.run import Config
from orchestrator.errors import InputError
from orchestrator.planning.notices import idle_settings
from orchestrator.planning.plan import Job, Plan
from orchestrator.planning.support import unsupported_settings

PREFLIGHT = Job(
    "preflight", "preflight", "check the data, graders and tokenizer before weights load"
)


def plan_training(config: Config) -> Plan:
    without_data = [e for e in config.environment if isinstance(e, DatasetConfig) and not e.train]
    _refuse(
        config,
        (f"environment.train: is required to train on `{each.label}`" for each in without_data),
    )
    rollout, training = config.rollout, config.training
    description = (
        f"{training.steps} steps of {config.algorithm.name} on "
        f"{'a LoRA adapter' if config.model.lora else 'all weights'}, "
        f"{rollout.prompts_per_step} prompts x {rollout.group_size} samples"
    )
    if config.evaluation.every:
        description += f", evaluating every {config.evaluation.every}"
    before = _evaluate("evaluate-before", config)
    rl = Job("rl", "rl", description, depends_on=(before.name,))
    after = Job(
        "evaluate-after",
        "evaluate",
        "the saved model on the same tasks",
        depends_on=(rl.name,),
        weights="trained",
        step=training.steps,
    )
    rollouts = training.steps * rollout.batch_size
    return Plan(
        config.name,
        (PREFLIGHT, before, rl, after),
        training_rollouts=rollouts,
        max_completion_tokens=rollouts * rollout.max_turns * rollout.max_new_tokens,
        optimizer_steps=training.steps * training.updates_per_step,
        notices=idle_settings(config, trains=True),
    )


def plan_evaluation(config: Config) -> Plan:
    nothing = "nothing to evaluate on; set `environment.eval` or add [[evaluation.sets]]"
    _refuse(config, [] if config.set_names else [nothing])
    return Plan(
        config.name,
        (PREFLIGHT, _evaluate("evaluate", config)),
        notices=idle_settings(config, trains=False),
    )


def _evaluate(name: str, config: Config) -> Job:
    description = f"{config.model.base} on {', '.join(config.set_names)}"
    return Job(name, "evaluate", description, depends_on=(PREFLIGHT.name,))


def _refuse(config: Config, faults: Iterable[str]) -> None:
    if every_fault := [*faults, *unsupported_settings(config)]:
        raise InputError("\n".join(every_fault))
