"""A task app calls the model, so it must be able to reach the machine that the run is on."""

import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from orchestrator.config.environments.synth import SynthTaskAppConfig
from orchestrator.config.issues import Issue
from orchestrator.config.run import Config
from orchestrator.serving.address import is_loopback

ANY_ADDRESS = ("0.0.0.0", "::")


def reach_faults(config: Config) -> Iterator[Issue]:
    """Only warnings, since any name might be this machine's."""
    endpoint = config.rollout.endpoint
    if endpoint.url or not _is_local(endpoint.host):
        return
    for number, each in enumerate(config.environment):
        host = isinstance(each, SynthTaskAppConfig) and each.url and urlsplit(each.url).hostname
        if host and not _is_local(host) and host != socket.gethostname().lower():
            message = (
                "an app on another machine can't call the model, which it is told to find on "
                "loopback; set rollout.endpoint.host to an address that it reaches, or for a "
                "tunnel rollout.endpoint.port and url"
            )
            yield Issue(f"environment.{number}.url", message, "warning")


def _is_local(host: str) -> bool:
    return host in ANY_ADDRESS or is_loopback(host)
