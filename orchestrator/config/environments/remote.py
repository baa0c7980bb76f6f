from typing import Annotated

from pydantic import PositiveFloat, PositiveInt

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.section import Url, VariableName
from orchestrator.config.traits import Trait


class RemoteConfig(EnvironmentConfig):
    """An environment behind a URL."""

    url: Url | None = None
    """Where it listens. A launch needs it."""
    api_key_env: VariableName | None = None
    """The environment variable that holds its key."""
    health_timeout_s: Annotated[PositiveFloat, Trait.OPERATIONAL] = 30.0
    """How long a launch waits for it to come up."""
    request_timeout_s: Annotated[PositiveFloat, Trait.OPERATIONAL] = 120.0
    """For each reply, not counting the line for a connection."""
    outage_timeout_s: Annotated[PositiveFloat, Trait.OPERATIONAL] = 60.0
    """How long episodes wait for it when it is gone or hangs. Then the run stops."""
    connections: Annotated[PositiveInt, Trait.OPERATIONAL] = 32
    """Requests under way at once."""
    max_episodes: PositiveInt | None = None
    """Episodes open at once. Left out: only `rollout.concurrency` limits them."""
