"""What a config may leave open when it is checked and planned, though a launch needs it."""

from collections.abc import Iterator

from orchestrator.config.environments.remote import RemoteConfig
from orchestrator.config.findings import Finding
from orchestrator.config.run import Config
from orchestrator.config.staged import Staged


def launch_blockers(view: Staged[Config]) -> Iterator[Finding]:
    config = view.config
    for number, environment in enumerate(config.environment):
        if isinstance(environment, RemoteConfig) and not environment.url:
            yield _left_open(f"environment.{number}.url", "environment.url=URL")
    for key, stage in config.sft_stages:
        if not stage.data and not stage.demonstrations:
            yield _left_open(f"{key}.data", f"stages.{view.number}.data=FILE")


def _left_open(key: str, override: str) -> Finding:
    message = f"a launch needs it; set it, or pass --set {override}"
    return Finding(key, message, "warning", blocks_launch=True)
