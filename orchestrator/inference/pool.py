"""The inference servers of a run, which are kept from one job to the next."""

import json
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.cluster.base import DeviceAssignment, python_module
from orchestrator.errors import RunError
from orchestrator.inference.connection import AttachedServer, ClientOptions, LaunchedServer
from orchestrator.inference.engine import Engine
from orchestrator.inference.replicas import ReplicaSet
from orchestrator.inference.vllm.command import ServerCommand, ServerSettings, vllm_command
from orchestrator.jobs.vllm_checks import can_reload
from orchestrator.models.source import ModelSource
from orchestrator.planning.placement import samples_in_driver
from orchestrator.runtime.http import read_api_key
from orchestrator.stages.devices import assign_devices
from orchestrator.wording import counted

if TYPE_CHECKING:
    from orchestrator.stages.resources import Resources


KEY_VARIABLE = "RLRUN_REPLICA_KEY"


def starting_model(weights: ModelSource, base: ModelSource) -> ModelSource:
    """The run's base where these weights can be loaded into it, so that one server does for all
    jobs. Merging an adapter may have parted the head from the embeddings."""

    def is_tied(source: ModelSource) -> bool:
        return bool(getattr(source.text_config(), "tie_word_embeddings", False))

    if weights.is_adapter:
        return weights.base
    candidates = base.base, weights.adapted or weights, weights
    return next(each for each in candidates if is_tied(each) == is_tied(weights))


def replica_command(
    workspace: "Resources",
    model: ModelSource,
    weights: ModelSource,
    station: DeviceAssignment,
    address: str,
    port: int,
    key: str,
) -> ServerCommand:
    """For a server that starts on `model`, and will be given `weights`."""
    config = workspace.config
    if config.topology.engine == "vllm":
        settings = ServerSettings(
            model.location,
            model.revision,
            address,
            port,
            key,
            config.rollout.max_total_tokens or model.served_context_length(),
            on_gpus=bool(station.gpus),
            shares_gpus=config.topology.type == "colocated",
            memory_share=workspace.plan.sampler_share,
            adapter_rank=_rank_of(weights) if weights.is_adapter else None,
        )
        return vllm_command(config, settings)
    values = {
        "model.revision": model.revision,
        "model.dtype": config.model.dtype,
        "rollout.concurrency": config.rollout.concurrency,
        "compute.gpu_count": len(station.gpus),
        "compute.gpu_type": config.compute.gpu_type if station.gpus else None,
    }
    flags = [
        f"--set={name}={json.dumps(each)}" for name, each in values.items() if each is not None
    ]
    flags += [f"--host={address}", f"--port={port}", f"--api-key-env={KEY_VARIABLE}"]
    command = python_module("orchestrator", "serve", model.location, "--allow-updates", *flags)
    return ServerCommand(command, {KEY_VARIABLE: key})


def _rank_of(adapter: ModelSource) -> int:
    settings = json.loads(Path(adapter.location, "adapter_config.json").read_bytes())
    return int(max([settings.get("r", 0), *(settings.get("rank_pattern") or {}).values()]))


log = logging.getLogger(__name__)


class InferencePool:
    def __init__(self) -> None:
        self._replicas: ReplicaSet | None = None
        self._place: object = None
        self._settings: object = None
        self._first_version = 0

    async def engine(self, workspace: "Resources", weights: ModelSource, version: int) -> Engine:
        """Awake, with these weights, under the settings of the workspace's stage."""
        config, model = workspace.config, starting_model(weights, workspace.base)
        if not can_reload(workspace, model):
            model = weights.base
        origins = _origins(workspace, model, weights)
        commands = [each.command("", 0, "") for each in origins if isinstance(each, LaunchedServer)]
        terms = ClientOptions(config.rollout.concurrency, config.compute.stall_timeout_s)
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
            self._replicas = ReplicaSet(
                origins, replace(terms, version=version), _shares_devices(workspace)
            )
            urls = [client.url for client in await self._replicas.clients()]
            log.info("sampling on %s: %s", counted(len(urls), "server"), ", ".join(urls))
            if config.topology.url and (weights.is_adapter or not is_update):
                await _ensure_base_weights(self._replicas, model, version)
        replicas = self._replicas
        replicas.in_waves = config.rollout.in_waves
        workspace.progress.begin_activity("loading weights")
        if is_update:
            await replicas.update_weights(Path(weights.location), version)
        await replicas.wake()
        if config.topology.url and config.runs_rl and config.rollout.temperature != 1:
            (attached,) = await replicas.clients()
            await attached.check_logprobs()
        return replicas

    async def make_room(self, workspace: "Resources") -> None:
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
    workspace: "Resources", model: ModelSource, weights: ModelSource
) -> list[AttachedServer | LaunchedServer]:
    topology = workspace.config.topology
    if topology.url:
        return [AttachedServer(topology.url, read_api_key(topology.api_key_env))]
    return [
        LaunchedServer(
            f"replica {number}",
            station,
            partial(replica_command, workspace, model, weights, station),
            workspace.folder.logs,
            takes_hints=topology.engine == "builtin",
        )
        for number, station in enumerate(
            assign_devices(workspace.resolved, workspace.run.cluster).replicas
        )
    ]


def _place(workspace: "Resources") -> object:
    config, topology = workspace.config, workspace.config.topology
    if samples_in_driver(config):
        return None
    seated = assign_devices(workspace.resolved, workspace.run.cluster).replicas
    return seated, topology.type, topology.engine, topology.url, topology.api_key_env


def _shares_devices(workspace: "Resources") -> bool:
    topology = workspace.config.topology
    if topology.url or topology.type != "colocated":
        return False
    has_gpus = assign_devices(workspace.resolved, workspace.run.cluster).replicas[0].gpus
    return topology.engine == "builtin" or bool(has_gpus)  # vLLM can't sleep on a CPU


async def _ensure_base_weights(attached: ReplicaSet, model: ModelSource, version: int) -> None:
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
        await attached.update_weights(model.download(), version)
    except RunError as error:
        raise RunError(
            f"{doubt}, and can't be given the right ones: {error}. Start it anew, on that model "
            "and under that name"
        ) from None
