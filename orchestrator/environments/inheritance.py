"""Where the prompt and the graders of a set of tasks come from."""

from orchestrator.config.environment import EnvironmentConfig, PromptedConfig
from orchestrator.config.evaluation import EvaluationSet
from orchestrator.errors import InputError

NO_GRADERS = "the set has no graders, and no first environment has any to lend; add `graders`"


def require_prompted(config: EnvironmentConfig) -> PromptedConfig:
    if not isinstance(config, PromptedConfig):
        raise InputError(
            f"environment `{config.label}`: a `{config.kind}` plays and grades its own episodes, "
            'which this version can\'t run; use kind = "dataset"'
        )
    return config


def owner(
    key: str, config: EvaluationSet, first: EnvironmentConfig | None
) -> EvaluationSet | PromptedConfig:
    """Whose `prompt`, `system` or `graders` a named set uses."""
    return first if isinstance(first, PromptedConfig) and not getattr(config, key) else config
