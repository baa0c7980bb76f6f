"""Settings that are valid, but that the rest of the config leaves without effect."""

from pathlib import Path

from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.run import Config


def idle_settings(config: Config, trains: bool) -> tuple[str, ...]:
    algorithm, training, evaluation = config.algorithm, config.training, config.evaluation
    preset = AlgorithmConfig(name=algorithm.name)
    rules = (
        (
            config.model.revision and Path(config.model.base).is_absolute(),
            "model.revision has no effect on a folder",
        ),
        (
            config.compute.gpu_type and config.compute.gpu_count == 0,
            "compute.gpu_type has no effect with gpu_count = 0",
        ),
        (
            config.rollout.max_turns > 1,
            "rollout.max_turns is above 1, but these environments end after one turn",
        ),
        (
            algorithm.kl_in != preset.kl_in and not algorithm.kl_coef,
            "algorithm.kl_in has no effect with kl_coef = 0",
        ),
        (
            algorithm.max_sampling_rounds != preset.max_sampling_rounds
            and not algorithm.dynamic_sampling,
            "algorithm.max_sampling_rounds has no effect without dynamic_sampling",
        ),
        (
            trains and (training.checkpoint_every or 0) > training.steps,
            "training.checkpoint_every is more than training.steps, so none comes due",
        ),
        (
            trains and (evaluation.every or 0) > training.steps,
            "evaluation.every is more than training.steps, so none comes due",
        ),
        (
            not trains and evaluation.gate and evaluation.gate.min_improvement is not None,
            "evaluation.gate.min_improvement is not judged, since nothing is trained",
        ),
    )
    return tuple(message for applies, message in rules if applies)
