from typing import Any

import tomli_w

from orchestrator.config.run import Config
from orchestrator.config.staged import Staged
from orchestrator.config.stages import SECTIONS


def to_toml(config: Config) -> str:
    return tomli_w.dumps(to_document(config))


def to_document(config: Config) -> dict[str, Any]:
    """The config with every default and path resolved. It loads back to the same settings."""
    document = config.model_dump(exclude_none=True, exclude={"stages", "sweep"})
    stages = [_stage(each, document) for each in config.staged if config.stages]
    if len(document["environment"]) == 1:
        (document["environment"],) = document["environment"]
    return document | {"stages": stages}


def _stage(staged: Staged[Config], run: dict[str, Any]) -> dict[str, Any]:
    """What it inherits is left out, so that a later change to the run's value still reaches it."""
    own = staged.config.model_dump(exclude_none=True, include=set(SECTIONS))
    overrides = _differences(own, run, staged.overrides)
    if "lora" in run["model"] and not staged.config.model.lora:
        overrides.setdefault("model", {})["lora"] = False
    settings = staged.stage.model_dump(exclude_none=True, exclude=set(SECTIONS))
    return {"name": staged.name} | settings | overrides


def _differences(own: dict[str, Any], run: dict[str, Any], written: Any) -> dict[str, Any]:
    written = written if isinstance(written, dict) else {}
    return {
        key: _differences(value, run[key], written.get(key))
        if isinstance(value, dict) and isinstance(run.get(key), dict)
        else value
        for key, value in own.items()
        if key in written or value != run.get(key)
    }
