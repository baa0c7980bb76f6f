"""The graders of an evaluation set, as far as a config names them."""

from orchestrator.config.environments.prompted import PromptedConfig
from orchestrator.config.run import GradingConfig


def grader_weights(config: GradingConfig, set_name: str) -> dict[str, float]:
    """By the grader's name. It is empty for an environment that grades its own episodes, since
    the parts of such a reward are known only once it has run."""
    named = next((each for each in config.evaluation.sets if each.name == set_name), None)
    graders = named.graders if named else None
    for environment in config.environment[:1] if named else config.environment:
        if isinstance(environment, PromptedConfig) and (named or environment.label == set_name):
            graders = graders or environment.graders
    return {grader.name or grader.kind: grader.weight for grader in graders or ()}


def weights_in_results(config: GradingConfig, set_name: str) -> dict[str, float]:
    """The same for a set's name in the results, which is `SET@STAGE` if a stage changes it."""
    label, _, stage = set_name.partition("@")
    for view in config.views:
        if label in view.config.set_names and stage in ("", view.name):
            return grader_weights(view.config, label)
    return {}
