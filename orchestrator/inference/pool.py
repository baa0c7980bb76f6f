"""The inference servers of a run, which are kept from one job to the next."""

import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from orchestrator.cluster.base import DeviceAssignment
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.settings import Settings
from orchestrator.errors import RunError
from orchestrator.inference.connection import AttachedServer, LaunchedServer
from orchestrator.inference.engine import Engine
from orchestrator.inference.replicas import ReplicaSet
from orchestrator.inference.server import (
    ClientOptions,
    ServerClient,
    ServerCommand,
    ServerKind,
    ServerSettings,
)
from orchestrator.models.source import ModelSource
from orchestrator.models.vision.processor import Processor
from orchestrator.progress import Progress
from orchestrator.runtime.http import read_api_key
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import counted

log = logging.getLogger(__name__)


class InferencePool:
    """Reuses the running servers if they can take a job's weights, and restarts them otherwise."""

    def __init__(self, folder: RunFolder, progress: Progress, memory_share: float | None) -> None:
        """`memory_share` is the fraction of a shared GPU that the plan leaves to a server."""
        self._logs, self._scratch = folder.logs, folder.published.absolute()
        self._progress, self._memory_share = progress, memory_share
        self._replicas: ReplicaSet | None = None
        self._placement: object = None
        self._started_with: object = None
        self._first_version = 0

    async def engine(
        self,
        stage: ResolvedStage,
        devices: Sequence[DeviceAssignment],
        weights: ModelSource,
        version: int,
        longest_episode: int | None,
        longest_first_turn: int,
        processor: Processor | None,
    ) -> Engine:
        """Returns servers that are awake and hold these weights, one on each of `devices`.
        `longest_episode` is in tokens, and None if the config does not limit it. Servers with no
        room for `longest_first_turn` are refused now, and not when that prompt comes up."""
        settings, kind = stage.settings, stage.settings.topology.engine_kind
        assert isinstance(kind, ServerKind)
        topology, rollout = settings.topology, settings.rollout
        on_gpus = any(each.gpus for each in devices)
        model = _starting_model(weights, ModelSource.of(settings.model))
        if not (topology.url or kind.can_reload_tied_head(on_gpus)) and model.has_tied_head():
            model = weights.base
        is_update = weights.location != model.location

        context_length = longest_episode and min(longest_episode, model.context_length())
        servers = self._servers(kind, settings, devices, model, weights, context_length, processor)
        # The default concurrency follows the batch, whose size must not restart the servers.
        options = ClientOptions(
            rollout.concurrency or sys.maxsize, settings.compute.stall_timeout_s
        )
        commands = [each.command("", 0, "") for each in servers if isinstance(each, LaunchedServer)]
        wanted = _placement(settings, devices), (model, commands, options)
        is_same = wanted == (self._placement, self._started_with)
        if not (is_same and self._can_take(weights if is_update else None, version)):
            await self.close()

        if not self._replicas:
            (self._placement, self._started_with), self._first_version = wanted, version
            self._progress.begin_activity("starting the samplers")
            if len(servers) > 1 and not model.is_folder:
                model.download()  # once, and not by all servers at the same time
            is_colocated = topology.type == "colocated" and not topology.url
            sleeps = is_colocated and kind.can_sleep(on_gpus)
            options = replace(
                options, version=version, probe_folder=self._scratch, processor=processor
            )
            self._replicas = ReplicaSet(servers, options, sleeps)
            clients = await self._replicas.clients()
            urls, room = [each.url for each in clients], min(each.max_model_len for each in clients)
            log.info("sampling on %s: %s", counted(len(urls), "server"), ", ".join(urls))
            if room < (context_length or model.served_context_length()):
                log.info(
                    "the servers have room for episodes of %s, and a longer one would stop the "
                    "run; rollout.max_total_tokens cuts such episodes off instead",
                    counted(room, "token"),
                )
            if topology.url and (weights.is_adapter or not is_update):
                await _ensure_base_weights(self._replicas, model, version)

        replicas = self._replicas
        _require_room(await replicas.clients(), longest_first_turn)
        replicas.in_lockstep = settings.in_lockstep(on_gpus)
        self._progress.begin_activity("loading weights")
        if is_update:
            await replicas.update_weights(Path(weights.location), version)
        await replicas.wake()
        if topology.url and stage.runs_rl and rollout.temperature != 1:
            (attached,) = await replicas.clients()
            await attached.check_logprobs()
        return replicas

    async def context_length(self) -> int:
        """The most tokens that an episode may have on the running servers, if there are any."""
        clients = await self._replicas.clients() if self._replicas else ()
        return min((each.max_model_len for each in clients), default=sys.maxsize)

    async def make_room(self, settings: Settings, devices: Sequence[DeviceAssignment]) -> None:
        """Frees the devices for a stage's trainer. The servers sleep if that stage would place its
        own alike, on `devices`, and are stopped otherwise."""
        if self._replicas and self._placement == _placement(settings, devices):
            await self._replicas.sleep()
        else:
            await self.close()

    async def close(self) -> None:
        """Stops the servers. A later call of `engine` starts new ones."""
        if replicas := self._replicas:
            await replicas.close()
            self._replicas = None

    def _can_take(self, update: ModelSource | None, version: int) -> bool:
        """An adapter needs the base weights under it, and so does a job that brings no update."""
        if not (replicas := self._replicas):
            return False
        if update:
            return not (update.is_adapter and replicas.has_new_weights)
        is_untouched = not (replicas.has_adapter or replicas.has_new_weights)
        return is_untouched and version == self._first_version

    def _servers(
        self,
        kind: ServerKind,
        settings: Settings,
        devices: Sequence[DeviceAssignment],
        model: ModelSource,
        weights: ModelSource,
        context_length: int | None,
        processor: Processor | None,
    ) -> list[AttachedServer | LaunchedServer]:
        """Describes servers that start on `model`, and will be given `weights`."""
        topology = settings.topology
        if topology.url:
            return [AttachedServer(kind, topology.url, read_api_key(topology.api_key_env))]
        adapter_rank = _adapter_rank(weights) if weights.is_adapter else None

        def command(gpu_count: int, address: str, port: int, key: str) -> ServerCommand:
            server = ServerSettings(
                model.location,
                model.revision,
                address,
                port,
                key,
                context_length,
                gpu_count,
                shares_gpus=topology.type == "colocated",
                memory_share=self._memory_share,
                adapter_rank=adapter_rank,
                processor=processor,
            )
            return kind.command(settings, server)

        return [
            LaunchedServer(kind, f"replica {n}", each, partial(command, len(each.gpus)), self._logs)
            for n, each in enumerate(devices)
        ]


def _require_room(clients: Sequence[ServerClient], tokens: int) -> None:
    for client in clients:
        if tokens > client.max_model_len:
            raise RunError(
                f"the longest prompt and its reply take {counted(tokens, 'token')}, and "
                f"{client.url} has room for {client.max_model_len:,}; lower max_new_tokens, remove "
                "the longest prompts, or give the server more memory, and if you started it, a "
                "larger --max-model-len"
            )


def _starting_model(weights: ModelSource, base: ModelSource) -> ModelSource:
    """Prefers the run's base model, so that the same servers do for every job. That fails only if
    merging an adapter has untied the head from the embeddings, or resized them."""
    if weights.is_adapter:
        return weights.base
    tables = weights.has_tied_head(), weights.vocabulary_size()
    candidates = base.base, (weights.adapted or weights).base, weights
    return next(e for e in candidates if (e.has_tied_head(), e.vocabulary_size()) == tables)


def _adapter_rank(adapter: ModelSource) -> int:
    settings = json.loads(Path(adapter.location, "adapter_config.json").read_bytes())
    return int(max([settings.get("r", 0), *(settings.get("rank_pattern") or {}).values()]))


def _placement(settings: Settings, devices: Sequence[DeviceAssignment]) -> object:
    topology = settings.topology
    return list(devices), topology.type, topology.engine, topology.url, topology.api_key_env


async def _ensure_base_weights(attached: ReplicaSet, model: ModelSource, version: int) -> None:
    """An attached server may have been started on another model, or hold an earlier run's."""
    (client,) = await attached.clients()
    if client.name != model.location:
        problem = f"{client.url} serves `{client.name:.200}`, and not `{model.location}`"
    elif not client.has_known_weights:
        problem = f"{client.url} may hold an earlier run's weights"
    else:
        return
    log.info("%s, so it is given the weights of %s", problem, model.location)
    try:
        await attached.update_weights(model.download(), version)
    except RunError as error:
        raise RunError(
            f"{problem}, and cannot be given the right ones: {error}. Restart it on that model, "
            "and under that name"
        ) from None
