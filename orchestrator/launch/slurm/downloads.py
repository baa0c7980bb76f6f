"""Fills the hub's cache before a submission, since compute nodes may have no network."""

import json
import logging
from functools import cache
from pathlib import Path

from orchestrator.config.run import Config
from orchestrator.data.readers import RowReader
from orchestrator.errors import InputError, describe_error
from orchestrator.models.hub_files import download_snapshot
from orchestrator.store.inputs import hub_sources
from orchestrator.validation.model import is_adapter

log = logging.getLogger(__name__)

HubModel = tuple[str, str | None]
"""A hub id and a revision."""

WEIGHTS = ("*.safetensors", "pytorch_model*.bin")


def uses_hub(config: Config) -> bool:
    return bool(_hub_models(config) or hub_sources(config))


def download_for_nodes(config: Config, known: dict[str, Path]) -> None:
    """Downloads the models and the data sets, and adds their folders to `known`. The nodes must be
    able to read those. It also builds the sandboxes' requirements and images."""
    for model in _hub_models(config):
        folder = known[repr(model)] = _download_model(*model)
        if base := _on_hub(str(folder), None):
            known[repr(base)] = _download_model(*base)
    for source in (each for each in hub_sources(config) if repr(each) not in known):
        log.info("downloading %s", source)
        next(iter(RowReader(source)), None)
        import datasets  # if it is missing, the reader has already raised

        known[repr(source)] = Path(datasets.config.HF_DATASETS_CACHE).absolute()
    if config.needs.sandbox:
        from orchestrator.launch.slurm.sandbox_builds import build_for_nodes  # slow to import

        build_for_nodes(config)


def _hub_models(config: Config) -> list[HubModel]:
    """The policy, and the other models that its stages and graders load."""
    tables = [view.settings.model for view in config.views if not view.settings.topology.is_remote]
    tables += [role.source for view in config.views for role in view.roles if role.source]
    named = [(each.base, each.revision) for each in tables]
    for view in config.views:
        named += [(each.location, each.revision) for each in view.settings.local_models()]
    return list(dict.fromkeys(filter(None, (_on_hub(*each) for each in named))))


def _on_hub(location: str, revision: str | None) -> HubModel | None:
    """For an adapter's folder, that is its base."""
    if Path(location).is_absolute() and is_adapter(location):
        adapter = json.loads(Path(location, "adapter_config.json").read_bytes())
        location, revision = adapter["base_model_name_or_path"], adapter.get("revision")
    return None if Path(location).is_absolute() or ":" in location else (location, revision)


@cache
def _download_model(name: str, revision: str | None) -> Path:
    log.info("downloading %s", name)
    for weights in WEIGHTS:
        try:
            folder = download_snapshot(name, revision, weights)
        except Exception as error:  # the library and its HTTP client share no base class
            reason = describe_error(error).strip().partition("\n")[0]
            raise InputError(f"cannot download the model {name} for the nodes: {reason}") from None
        if any(folder.glob(weights)):
            return folder.absolute()
    raise InputError(f"cannot download the model {name} for the nodes: it has no weights")
