"""Gives an environment of any kind its graders."""

from collections.abc import Collection

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.graders import GraderConfig
from orchestrator.environments.base import Environment
from orchestrator.graders.environment import EnvironmentGraders
from orchestrator.sandbox.pool import SandboxPool


def build_environment(
    config: EnvironmentConfig, sandboxes: SandboxPool, awaited: Collection[GraderConfig] = ()
) -> Environment:
    """The `awaited` graders cannot be built yet, and are left out. The caller starts and closes
    both the environment and its graders."""
    environment: Environment = config.build(sandboxes)
    if config.graders:
        ready = [each for each in config.graders if each not in awaited]
        config = config.model_copy(update={"graders": ready})
        environment.graders = EnvironmentGraders(config, environment, sandboxes)
    return environment


async def start_with_graders(environment: Environment) -> None:
    await environment.start()
    if environment.graders:
        await environment.graders.start()
