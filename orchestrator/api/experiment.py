"""Loads, plans and launches a config from Python."""

import json
import os
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.api.run import Overrides, Run, as_settings, read, run_command
from orchestrator.config.keys import VAR_PREFIX
from orchestrator.config.run import to_document
from orchestrator.errors import InputError
from orchestrator.validation.runner import plan_or_raise, validate_config

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Experiment:
    """A config that has passed validation."""

    path: Path
    settings: dict[str, Any] = field(repr=False)
    warnings: list[str]
    _overrides: list[str] = field(repr=False)
    _folder: Path = field(repr=False)

    def plan(self) -> dict[str, Any]:
        with chdir(self._folder):
            _, plan = plan_or_raise(validate_config(self.path, self._overrides, "plan"))
        return dict(json.loads(json.dumps(plan.to_json())))

    def launch(self, run_dir: Location | None = None, *, wait: bool = True) -> Run:
        return self._start("launch", run_dir, wait)

    def evaluate(self, run_dir: Location | None = None, *, wait: bool = True) -> Run:
        return self._start("eval", run_dir, wait)

    def _start(self, command: str, run_dir: Location | None, wait: bool) -> Run:
        place = [f"--run-dir={Path(run_dir).expanduser().absolute()}"] if run_dir else []
        run = read(run_command([command, str(self.path), *place], self._overrides, self._folder))
        return run.wait() if wait else run


def load(
    path: Location, overrides: Overrides | None = None, *, variables: Overrides | None = None
) -> Experiment:
    """Validates a config or a template, and raises `InputError` if it has errors."""
    file = Path(path).expanduser().absolute()
    given = [*as_settings(variables, VAR_PREFIX), *as_settings(overrides)]
    result = validate_config(file, given, "validate")
    if result.is_sweep:
        raise InputError(f'{file} makes many runs; use `rlrun sweep`, or {{"sweep": None}} for one')
    return Experiment(
        file, to_document(result.config_or_raise()), result.warnings, given, Path.cwd()
    )
