"""What the trackers need, known without importing them."""

import os
from collections.abc import Iterator
from importlib.util import find_spec

from orchestrator.config.tracking import TrackingConfig, WandbConfig
from orchestrator.errors import InputError, missing_extra
from orchestrator.http import read_key


def wanted_trackers(config: TrackingConfig) -> list[str]:
    """Each name is also that of a module, and of the extra that installs it."""
    return [name for name in ("tensorboard", "wandb") if getattr(config, name)]


def wandb_mode(config: WandbConfig) -> str:
    return config.mode or os.environ.get("WANDB_MODE") or "online"


def tracking_faults(config: TrackingConfig) -> Iterator[str]:
    for name in wanted_trackers(config):
        if find_spec(name) is None:
            yield f"tracking.{name}: {missing_extra(name, extra=name)}"
    if config.wandb and wandb_mode(config.wandb) == "online":
        try:
            read_key(config.wandb.api_key_env)
        except InputError as error:
            yield f'tracking.wandb needs a key, and {error}. Or set mode = "offline"'
