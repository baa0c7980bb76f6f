"""Starts runs through the command line, each in a process of its own. A notebook has an event
loop and signal handlers of its own, and would never give a GPU's memory back."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.cli.exits import BAD_INPUT
from orchestrator.cluster.service import python_module
from orchestrator.config.overrides import inline
from orchestrator.errors import InputError, RunError

Overrides = Mapping[str, Any]


def as_settings(overrides: Overrides | None, prefix: str = "") -> list[str]:
    """Each as `--set` takes it."""
    if not isinstance(overrides, Mapping | None):
        raise InputError('overrides are a dict, such as {"training.steps": 5}')
    settings = []
    for key, value in (overrides or {}).items():
        try:
            settings.append(f"{prefix}{key}={'' if value is None else inline(_plain(value))}")
        except TypeError:
            raise InputError(f"{key}: TOML has no way to write {value!r:.80}") from None
    return settings


def start(arguments: Sequence[str], settings: Sequence[str], folder: Path) -> str:
    """Returns what it printed. `folder` is the one that relative paths start from."""
    command = python_module("orchestrator", *arguments, *(f"--set={each}" for each in settings))
    done = subprocess.run(
        [*command, "--detach"], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True
    )
    if done.returncode in (1, BAD_INPUT) or done.returncode < 0:
        said = done.stderr.decode(errors="replace").strip().removeprefix("error: ")
        raise (InputError if done.returncode == BAD_INPUT else RunError)(said)
    return os.fsdecode(done.stdout).removesuffix("\n")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value  # numpy's numbers and arrays
