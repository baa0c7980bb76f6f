"""What a config may leave open when it is checked and planned, though a launch needs it."""

import re
from collections.abc import Iterator

from orchestrator.config.environments.remote import RemoteConfig
from orchestrator.config.issues import Issue
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.run import Config

ADDRESS = "compute.ray.address"
HOST_AND_PORT = re.compile(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}")


def launch_blockers(view: ResolvedStage) -> Iterator[Issue]:
    config = view.config
    for number, environment in enumerate(config.environment):
        if isinstance(environment, RemoteConfig) and not environment.url:
            yield _left_open(f"environment.{number}.url", "environment.url=URL")
    for key, stage in config.sft_stages:
        if not stage.data and not stage.demonstrations:
            yield _left_open(f"{key}.data", f"stages.{view.number}.data=FILE")


def cluster_blockers(config: Config) -> Iterator[Issue]:
    """A run holds one cluster from start to end."""
    whole = _cluster(config)
    for view in config.staged:
        for key, own in _cluster(view.config).items():
            if own != whole[key]:
                message = "is one for the whole run; set it for all stages, or launch separate runs"
                yield view.located(Issue(key, message, "warning", blocks_launch=True))
    address = whole[ADDRESS]
    if isinstance(address, str) and address != "auto" and not HOST_AND_PORT.fullmatch(address):
        message = (
            'must be "auto" or the head\'s host and port, such as "10.0.0.1:6379", and rlrun must '
            "run on one of the cluster's nodes; Ray Client and the job server can't carry a run"
        )
        yield Issue(ADDRESS, message, "warning", blocks_launch=True)


def _cluster(config: Config) -> dict[str, object]:
    compute = config.compute
    return {"compute.executor": compute.executor, ADDRESS: compute.ray and compute.ray.address}


def _left_open(key: str, override: str) -> Issue:
    message = f"a launch needs it; set it, or pass --set {override}"
    return Issue(key, message, "warning", blocks_launch=True)
