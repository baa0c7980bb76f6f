"""Evaluation sets, and where each gets its prompt, graders and tools."""

from orchestrator.config.environment import EnvironmentConfig, PromptedConfig
from orchestrator.config.environments.prompted import DatasetConfig
from orchestrator.config.evaluation import EvaluationSet
from orchestrator.errors import InputError

NO_GRADERS = "the set has no graders, and no first environment has any to lend; add `graders`"


def require_prompted(config: EnvironmentConfig) -> PromptedConfig:
    if not isinstance(config, PromptedConfig):
        raise InputError(
            f"environment `{config.label}`: a `{config.kind}` grades its episodes as it plays "
            "them, so replies can't be graded on their own"
        )
    return config


def setting_owner(
    key: str, config: EvaluationSet, first: EnvironmentConfig | None
) -> EvaluationSet | PromptedConfig:
    """Whose `prompt`, `system`, `graders` or `tools` a named set uses."""
    return first if isinstance(first, PromptedConfig) and getattr(config, key) is None else config


def as_dataset(config: EvaluationSet, defaults: EnvironmentConfig | None) -> DatasetConfig:
    graders = setting_owner("graders", config, defaults).graders
    if not graders:
        raise InputError(f"evaluation set `{config.name}`: {NO_GRADERS}")
    return DatasetConfig(
        kind="dataset",
        name=config.name,
        eval=config.data,
        prompt=setting_owner("prompt", config, defaults).prompt,
        system=setting_owner("system", config, defaults).system,
        graders=graders,
        tools=setting_owner("tools", config, defaults).tools or [],
    )
