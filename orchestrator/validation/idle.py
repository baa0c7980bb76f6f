"""Settings that are valid, but that the rest of the config leaves without effect."""

import math
from collections.abc import Iterator
from pathlib import Path

from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.issues import Issue
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.run import Config
from orchestrator.planning.eval_sets import result_set_names

USUAL_ROUNDS = AlgorithmConfig.model_fields["max_sampling_rounds"].default


def idle_gates(config: Config, trains: bool) -> Iterator[Issue]:
    gates = ((view, *each) for view in config.views for each in view.config.evaluation.gates())
    for view, where, gate in gates:
        if gate.min_improvement is None or (trains and view.trains):
            continue
        key = f"{where}.min_improvement"
        trained = [each for each in config.staged[: view.number] if each.trains and trains]
        if not trained:
            message = "is not judged, since nothing is trained; use `min_reward`"
            yield view.located(Issue(key, message, "warning", related=("environment",)))
        elif view.name:
            names = result_set_names(config)
            own = names[view.name].get(gate.set or next(iter(names[view.name]), ""))
            if not any(own in names[name].values() for name in ("", *(t.name for t in trained))):
                message = (
                    "needs an earlier score, and only this stage has its set; use `min_reward`"
                )
                yield view.located(Issue(key, message, related=("environment",)))


def idle_settings(view: ResolvedStage, trains: bool) -> Iterator[Issue]:
    config = view.config
    algorithm, training, evaluation = config.algorithm, config.training, config.evaluation
    counts_steps = config.runs_rl or any(not stage.epochs for _, stage in config.sft_stages)
    steps = training.steps if trains and counts_steps else math.inf
    never_due = "is more than training.steps, so none comes due; lower it"
    # A key, whether it is idle, why, and what makes it so.
    rules = (
        (
            "model.revision",
            config.model.revision and Path(config.model.base).is_absolute(),
            "has no effect on a folder; remove it",
            "model.base",
        ),
        (
            "compute.gpu_type",
            config.compute.gpu_type and config.compute.gpu_count == 0,
            "has no effect with gpu_count = 0; remove it",
            "compute.gpu_count",
        ),
        (
            "rollout.max_turns",
            config.rollout.max_turns > config.max_turns,
            "is above 1, but these environments end after one turn; remove it",
            "environment",
        ),
        (
            "rollout.max_turns",
            config.max_turns == 1 and any(getattr(e, "tools", None) for e in config.environment),
            "is 1, so the model would never see what a tool returns; raise it, or remove it",
            "environment",
        ),
        (
            "rollout.max_observation_tokens",
            config.rollout.max_observation_tokens and config.max_turns == 1,
            "has no effect on episodes of one turn; remove it",
            "environment",
        ),
        (
            "algorithm.kl_in",
            config.has_rl_stage
            and not algorithm.kl_coef
            and algorithm.kl_in != algorithm.preset.get("kl_in", "loss"),
            "has no effect with kl_coef = 0; set that, or remove this",
            "algorithm.kl_coef",
        ),
        (
            "algorithm.max_sampling_rounds",
            config.has_rl_stage
            and algorithm.max_sampling_rounds != USUAL_ROUNDS
            and not algorithm.dynamic_sampling,
            "has no effect without dynamic_sampling; set that, or remove this",
            "algorithm.dynamic_sampling",
        ),
        (
            "training.checkpoint_every",
            view.owns("training.checkpoint_every") and (training.checkpoint_every or 0) > steps,
            never_due,
            "training.steps",
        ),
        (
            "training.profile_step",
            view.owns("training.profile_step") and (training.profile_step or 0) > steps,
            never_due,
            "training.steps",
        ),
        (
            "evaluation.every",
            view.owns("evaluation.every") and (evaluation.every or 0) > steps,
            never_due,
            "training.steps",
        ),
        (
            "training.learning_rate",
            trains and not training.learning_rate,
            "is 0, so nothing will be learned; 1e-5 is a usual start",
            "training.learning_rate",
        ),
    )
    for key, is_idle, message, cause in rules:
        if is_idle:
            yield Issue(key, message, "warning", related=(cause,))
