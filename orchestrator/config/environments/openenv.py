from typing import Literal

from orchestrator.config.environments.base import EnvironmentSection


class OpenEnvConfig(EnvironmentSection):
    """An OpenEnv server."""

    kind: Literal["openenv"]
