"""The run's sampling servers, which last from job to job."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.errors import RunError
from orchestrator.http import read_key
from orchestrator.inference.protocol import Engine
from orchestrator.inference.replicas.connection import Terms
from orchestrator.inference.replicas.engine import Replicas
from orchestrator.inference.replicas.origins import Attached, Launched
from orchestrator.jobs.replica_commands import replica_command, starting_model
from orchestrator.jobs.stations import stations
from orchestrator.jobs.vllm_checks import can_reload
from orchestrator.models.source import ModelSource
from orchestrator.planning.seating import samples_in_driver
from orchestrator.wording import counted

if TYPE_CHECKING:
    from orchestrator.jobs.workspace import Workspace

log = logging.getLogger(__name__)


class Samplers:
    def __init__(self) -> None:
        self._replicas: Replicas | None = None
        self._place: object = None
        self._settings: object = None
        self._first_version = 0

    async def engine(self, workspace: "Workspace", weights: ModelSource, version: int) -> Engine:
        """Awake, with these weights, under the settings of the workspace's stage."""
        config, model = workspace.config, starting_model(weights, workspace.base)
        if not can_reload(workspace, model):
            model = weights.base
        origins = _origins(workspace, model, weights)
        commands = [each.command("", 0, "") for each in origins if isinstance(each, Launched)]
        terms = Terms(config.rollout.concurrency, config.compute.stall_timeout_s)
        place, settings = _place(workspace), (model, commands, terms)
        is_update = weights.location != model.location
        if (place, settings) != (self._place, self._settings) or not self._can_take(
            weights if is_update else None, version
        ):
            await self.close()
        if not self._replicas:
            self._place, self._settings, self._first_version = place, settings, version
            workspace.progress.begin_activity("starting the samplers")
            if len(origins) > 1 and not model.is_folder:
                model.download()
            self._replicas = Replicas(
                origins, replace(terms, version=version), _shares_devices(workspace)
            )
            urls = [client.url for client in await self._replicas.clients()]
            log.info("sampling on %s: %s", counted(len(urls), "server"), ", ".join(urls))
            if config.topology.url and (weights.is_adapter or not is_update):
                await _make_it_hold(self._replicas, model, version)
        replicas = self._replicas
        replicas.in_waves = config.rollout.in_waves
        workspace.progress.begin_activity("loading weights")
        if is_update:
            await replicas.publish(Path(weights.location), version)
        await replicas.wake()
        if config.topology.url and config.runs_rl and config.rollout.temperature != 1:
            (attached,) = await replicas.clients()
            await attached.check_logprobs()
        return replicas

    async def make_room(self, workspace: "Workspace") -> None:
        """Before the stage's trainer loads: what has its devices sleeps or ends."""
        if self._replicas and self._place == _place(workspace):
            await self._replicas.sleep()
        else:
            await self.close()

    async def close(self) -> None:
        """`engine` may start them again."""
        if replicas := self._replicas:
            await replicas.close()
            self._replicas = None

    def _can_take(self, update: ModelSource | None, version: int) -> bool:
        """With no update, they must still have the weights that they started with."""
        if not (replicas := self._replicas):
            return False
        if update:
            return not (update.is_adapter and replicas.has_new_weights)
        is_untouched = not (replicas.has_adapter or replicas.has_new_weights)
        return is_untouched and version == self._first_version


def _origins(
    workspace: "Workspace", model: ModelSource, weights: ModelSource
) -> list[Attached | Launched]:
    topology = workspace.config.topology
    if topology.url:
        return [Attached(topology.url, read_key(topology.api_key_env))]
    return [
        Launched(
            f"replica {number}",
            station,
            partial(replica_command, workspace, model, weights, station),
            workspace.folder.logs,
            takes_hints=topology.engine == "builtin",
        )
        for number, station in enumerate(stations(workspace.config, workspace.cluster).replicas)
    ]


def _place(workspace: "Workspace") -> object:
    config, topology = workspace.config, workspace.config.topology
    if samples_in_driver(config):
        return None
    seated = stations(config, workspace.cluster).replicas
    return seated, topology.type, topology.engine, topology.url, topology.api_key_env


def _shares_devices(workspace: "Workspace") -> bool:
    topology = workspace.config.topology
    if topology.url or topology.type != "colocated":
        return False
    has_gpus = stations(workspace.config, workspace.cluster).replicas[0].gpus
    return topology.engine == "builtin" or bool(has_gpus)  # vLLM can't sleep on a CPU


async def _make_it_hold(attached: Replicas, model: ModelSource, version: int) -> None:
    """It may have been started on another model, or have an earlier run's weights."""
    (client,) = await attached.clients()
    if client.name != model.location:
        doubt = f"{client.url} serves `{client.name:.200}`, and not `{model.location}`"
    elif not client.has_known_weights:
        doubt = f"{client.url} may hold an earlier run's weights"
    else:
        return
    log.info("%s, so it is given the weights of %s", doubt, model.location)
    try:
        await attached.publish(model.download(), version)
    except RunError as error:
        raise RunError(
            f"{doubt}, and can't be given the right ones: {error}. Start it anew, on that model "
            "and under that name"
        ) from None
