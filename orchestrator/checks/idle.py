"""Settings that are valid, but that the rest of the config leaves without effect."""

from collections.abc import Iterator
from pathlib import Path

from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.findings import Finding
from orchestrator.config.run import Config
from orchestrator.config.training import TrainingConfig

USUAL_ROUNDS = AlgorithmConfig.model_fields["max_sampling_rounds"].default
USUAL_KEPT = TrainingConfig.model_fields["keep_checkpoints"].default


def idle_settings(config: Config, trains: bool) -> Iterator[Finding]:
    algorithm, training, evaluation = config.algorithm, config.training, config.evaluation
    runs_rl = trains and config.runs_rl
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
            "rollout.max_observation_tokens",
            config.rollout.max_observation_tokens and config.max_turns == 1,
            "has no effect on episodes of one turn; remove it",
            "environment",
        ),
        (
            "algorithm",
            config.stages and algorithm.is_changed,
            "has no effect, since no stage is one of RL; remove it",
            "stages",
        ),
        (
            "training.keep_checkpoints",
            training.keep_checkpoints != USUAL_KEPT and not training.checkpoint_every,
            "has no effect without checkpoint_every; set that, or remove this",
            "training.checkpoint_every",
        ),
        (
            "algorithm.kl_in",
            not algorithm.kl_coef and algorithm.kl_in != algorithm.preset.get("kl_in", "loss"),
            "has no effect with kl_coef = 0; set that, or remove this",
            "algorithm.kl_coef",
        ),
        (
            "algorithm.max_sampling_rounds",
            algorithm.max_sampling_rounds != USUAL_ROUNDS and not algorithm.dynamic_sampling,
            "has no effect without dynamic_sampling; set that, or remove this",
            "algorithm.dynamic_sampling",
        ),
        (
            "training.checkpoint_every",
            runs_rl and (training.checkpoint_every or 0) > training.steps,
            never_due,
            "training.steps",
        ),
        (
            "evaluation.every",
            runs_rl and (evaluation.every or 0) > training.steps,
            never_due,
            "training.steps",
        ),
        (
            "training.learning_rate",
            trains and not training.learning_rate,
            "is 0, so nothing will be learned; 1e-5 is a usual start",
            "training.learning_rate",
        ),
        (
            "evaluation.gate.min_improvement",
            not trains and evaluation.gate and evaluation.gate.min_improvement is not None,
            "is not judged, since nothing is trained; use `min_reward`",
            "environment",
        ),
    )
    for key, is_idle, message, cause in rules:
        if is_idle:
            yield Finding(key, message, "warning", related=(cause,))
