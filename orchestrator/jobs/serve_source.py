"""What `rlrun serve` is asked to serve: a config, a run folder, a model's folder or a hub id."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.config.diagnostics import ConfigError
from orchestrator.config.document import Document
from orchestrator.config.files import ConfigFile
from orchestrator.config.loading import Draft
from orchestrator.config.merging import merge
from orchestrator.config.overrides import Override
from orchestrator.config.placement import ComputeConfig, TopologyConfig
from orchestrator.config.rollout import RolloutConfig
from orchestrator.config.run import Config
from orchestrator.config.salvage import Salvage
from orchestrator.config.section import Section
from orchestrator.config.syntax import parse
from orchestrator.config.variables import is_variable
from orchestrator.errors import InputError
from orchestrator.store.layout import RUN_FILE, RUNS
from orchestrator.store.run_folder import RunFolder

READ = (
    "model",
    "seed",
    "rollout.concurrency",
    "rollout.timeout_s",
    "compute.gpu_count",
    "compute.gpu_type",
    "topology.engine",
    "topology.url",
    "topology.api_key_env",
)
_PARTLY_READ: dict[str, type[Section]] = {
    "rollout": RolloutConfig,
    "compute": ComputeConfig,
    "topology": TopologyConfig,
}
_UNREAD = {
    *(key for key in Config.model_fields if key not in _PARTLY_READ),
    *(f"{name}.{key}" for name, section in _PARTLY_READ.items() for key in section.model_fields),
} - {*READ}


@dataclass(frozen=True)
class ServeSource:
    config: Config
    """Only the keys in `READ` are the user's."""
    run: RunFolder | None = None
    """Where the weights are, if they are not those of `model.base`."""


def read_source(source: str, overrides: Sequence[str]) -> ServeSource:
    path, run = Path(source), None
    variables = [text for text in overrides if is_variable(text)]
    changes = [Override.read(text) for text in overrides if not is_variable(text)]
    for change in changes:
        if {change.parts[0], ".".join(change.parts[:2])} & _UNREAD:
            raise InputError(f"--set {change.text}: a server reads only {', '.join(READ)}")
    if os.path.isfile(path) or source.lower().endswith((".toml", ".j2")):  # noqa: PTH113
        document = Document.read(path, variables)
    elif variables:
        raise InputError("--var needs a template; name one")
    elif _is_run(path):
        document = _document_of(run := RunFolder.open(path))
    else:
        document = Document([ConfigFile(Path("the command line"), "", parse(""))])
        changes.insert(0, Override.read(f"model.base={json.dumps(source, ensure_ascii=False)}"))
    document.data = _read_part(document.data)
    document.overrides = [each.apply(document.data) for each in changes]
    return ServeSource(_validated(document), run)


def _is_run(path: Path) -> bool:
    folder = path if os.path.exists(path) else RUNS / path  # noqa: PTH110 (never raises)
    return any(os.path.exists(folder / name) for name in (RUN_FILE, "trials"))  # noqa: PTH110


def _document_of(run: RunFolder) -> Document:
    """As its last training stage saw the model. The machine may be another."""
    if not run.model.is_dir():
        raise InputError(
            f"{run.path} has no final model, since it has not finished training; "
            "go on with `rlrun resume`, or serve its config.toml for the model that it began with"
        )
    document = Document.read(run.config)
    trained = [s for s in document.data.get("stages", ()) if s.get("kind") in ("sft", "rl")]
    data = merge(document.data, {"model": trained[-1].get("model", {})} if trained else {})
    document.data = {key: data[key] for key in data.keys() - {"compute", "topology"}}
    return document


def _read_part(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Unknown keys stay, so that a misspelt one is reported."""
    return {
        key: _read_part(value, f"{key}.") if not prefix and isinstance(value, dict) else value
        for key, value in table.items()
        if prefix + key not in _UNREAD
    }


def _validated(document: Document) -> Config:
    draft = Draft(document, Salvage[Config]())
    draft.salvage.validate(Config, document.data)
    faults = [each for each in draft.diagnostics() if each.key != "environment"]
    if (errors := [each for each in faults if each.severity == "error"]) or not draft.config:
        raise ConfigError(errors)
    return draft.config
