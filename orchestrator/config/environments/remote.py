from pydantic import PositiveFloat, PositiveInt

from orchestrator.config.environments.base import EnvironmentSection
from orchestrator.config.section import Url, VariableName

PATIENCE_KEYS = ("health_timeout_s", "request_timeout_s", "outage_timeout_s", "connections")
"""They change no reward."""


class RemoteConfig(EnvironmentSection):
    """An environment behind a URL."""

    url: Url | None = None
    """Where it listens. A launch needs it."""
    api_key_env: VariableName | None = None
    """The environment variable that holds its key."""
    health_timeout_s: PositiveFloat = 30.0
    """How long a launch waits for it to come up."""
    request_timeout_s: PositiveFloat = 120.0
    """For each reply, not counting the line for a connection."""
    outage_timeout_s: PositiveFloat = 60.0
    """How long episodes wait for it when it is gone or hangs. Then the run stops."""
    connections: PositiveInt = 32
    """Requests under way at once."""
    max_episodes: PositiveInt | None = None
    """Episodes open at once. Left out: only `rollout.concurrency` limits them."""
