"""Gives an environment of any kind its graders."""

from collections.abc import Collection
from contextlib import AsyncExitStack

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.graders import GraderConfig
from orchestrator.environments.base import Environment
from orchestrator.environments.history import SplitHistory
from orchestrator.graders.environment import EnvironmentGraders
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.store.outputs import require_resolved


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


async def open_environment(
    config: EnvironmentConfig, sandboxes: SandboxPool, history: SplitHistory, stack: AsyncExitStack
) -> Environment:
    """Builds and starts an environment outside a run. `stack` closes it, and its sandboxes."""
    stack.push_async_callback(sandboxes.close)
    require_resolved(config.needs)
    environment = build_environment(config, sandboxes)
    stack.push_async_callback(environment.close)
    if environment.graders:
        stack.push_async_callback(environment.graders.close)
    history.restore(environment, config)
    await start_with_graders(environment)
    return environment


async def start_with_graders(environment: Environment) -> None:
    await environment.start()
    if environment.graders:
        await environment.graders.start()
