from typing import Literal

from orchestrator.config.environments.base import EnvironmentSection


class VerifiersConfig(EnvironmentSection):
    """An installed environment package of `verifiers`."""

    kind: Literal["verifiers"]
