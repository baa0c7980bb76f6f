"""What a replica is started on, and with which command."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.cluster.protocol import Station
from orchestrator.cluster.service import python_module
from orchestrator.inference.vllm.command import Launch, ServerSettings, vllm_launch
from orchestrator.jobs.policies import served_context
from orchestrator.models.source import ModelSource

if TYPE_CHECKING:
    from orchestrator.jobs.workspace import Workspace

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
    workspace: "Workspace",
    model: ModelSource,
    weights: ModelSource,
    station: Station,
    address: str,
    port: int,
    key: str,
) -> Launch:
    """For a server that starts on `model`, and will be given `weights`."""
    config = workspace.config
    if config.topology.engine == "vllm":
        settings = ServerSettings(
            model.location,
            model.revision,
            address,
            port,
            key,
            config.rollout.max_total_tokens or served_context(model),
            on_gpus=bool(station.gpus),
            shares_gpus=config.topology.type == "colocated",
            memory_share=workspace.plan.sampler_share,
            adapter_rank=_rank_of(weights) if weights.is_adapter else None,
        )
        return vllm_launch(config, settings)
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
    return Launch(command, {KEY_VARIABLE: key})


def _rank_of(adapter: ModelSource) -> int:
    settings = json.loads(Path(adapter.location, "adapter_config.json").read_bytes())
    return int(max([settings.get("r", 0), *(settings.get("rank_pattern") or {}).values()]))
