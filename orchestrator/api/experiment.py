"""Loads, plans and launches a config from Python."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from orchestrator.api.inputs import Inputs
from orchestrator.api.run import (
    Overrides,
    Run,
    as_dict,
    as_settings,
    command_result,
    read,
    run_command,
)
from orchestrator.config.files import MAX_CHARACTERS, STANDARD_INPUT, DictConfig
from orchestrator.config.keys import VAR_PREFIX, map_leaves
from orchestrator.config.run import to_document
from orchestrator.errors import InputError, RunError
from orchestrator.store.run_folder import RunFolder
from orchestrator.validation.runner import ValidationResult, plan_or_raise, validate_config

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class _Given:
    """What `load` was given, with its rows and functions saved."""

    config: Path | dict[str, Any]
    overrides: dict[str, Any]
    inputs: Inputs
    working_folder: Path

    def validate(self, command: str) -> ValidationResult:
        source = self.config if isinstance(self.config, Path) else DictConfig(self._toml())
        with chdir(self.working_folder):
            return validate_config(
                source, as_settings(self.inputs.located(self.overrides)), command
            )

    def start(
        self, command: str, name: str, run_dir: Location | None, options: Sequence[str]
    ) -> Path:
        """Claims the run's folder first, so that the run is launched from its own `inputs/`."""
        place = Path(run_dir).expanduser().absolute() if run_dir else None
        with chdir(self.working_folder):
            folder = RunFolder.claim(name, place)
        arguments = [command, self._argument, f"--run-dir={folder.path}", *options]
        inputs = folder.inputs.resolve()
        settings = as_settings(self.inputs.located(self.overrides, inputs))
        try:
            try:
                self.inputs.copy_to(inputs)
            finally:
                folder.lock.release()
            with self.inputs.naming_keys(inputs):
                run_command(arguments, settings, self.working_folder, self._toml(inputs))
        except (InputError, RunError):
            if not folder.exists() and not folder.lock.owner():
                folder.discard()
            raise
        return folder.path

    def probe(self, scale: float) -> dict[str, Any]:
        arguments = ["probe", self._argument, f"--scale={scale}"]
        settings = as_settings(self.inputs.located(self.overrides))
        with self.inputs.naming_keys():
            result = command_result(arguments, settings, self.working_folder, self._toml())
        with_keys = self.inputs.with_keys
        return dict(map_leaves(lambda v: with_keys(v) if isinstance(v, str) else v, result))

    @property
    def _argument(self) -> str:
        return str(self.config if isinstance(self.config, Path) else STANDARD_INPUT)

    def _toml(self, inputs: Path | None = None) -> str:
        if isinstance(self.config, Path):
            return ""
        if len(text := tomli_w.dumps(self.inputs.located(self.config, inputs))) > MAX_CHARACTERS:
            raise InputError(f"a config may have at most {MAX_CHARACTERS:,} characters")
        return text


@dataclass(frozen=True)
class Experiment:
    """A config that has passed validation."""

    path: Path | None
    """None for a dict."""
    settings: dict[str, Any] = field(repr=False)
    warnings: list[str]
    _given: _Given = field(repr=False)
    _name: str = field(repr=False)

    def plan(self) -> dict[str, Any]:
        with self._given.inputs.naming_keys(), chdir(self._given.working_folder):
            _, plan = plan_or_raise(self._given.validate("plan"))
        return dict(json.loads(json.dumps(plan.to_json())))

    def probe(self, *, scale: float = 1) -> dict[str, Any]:
        """Returns what `rlrun probe --json` prints. A verdict of `stop` raises nothing."""
        return self._given.probe(scale)

    def launch(self, run_dir: Location | None = None, *, wait: bool = True) -> Run:
        return self._start("launch", run_dir, wait)

    def evaluate(self, run_dir: Location | None = None, *, wait: bool = True) -> Run:
        return self._start("eval", run_dir, wait)

    def generate(
        self,
        out: Location,
        run_dir: Location | None = None,
        *,
        rows: str | None = None,
        samples: int | None = None,
        tasks: int | None = None,
        keep: int | None = None,
        min_reward: float | None = None,
        keep_cut_off: bool = False,
        min_gap: float | None = None,
        min_pass_rate: float | None = None,
        max_pass_rate: float | None = None,
        stage: str | None = None,
        wait: bool = True,
    ) -> Run:
        """Writes rows to the new file `out`. The options are those of `rlrun generate`."""
        values = {
            "out": Path(out).expanduser().absolute(),
            "rows": rows,
            "samples": samples,
            "tasks": tasks,
            "keep": keep,
            "min-reward": min_reward,
            "min-gap": min_gap,
            "min-pass-rate": min_pass_rate,
            "max-pass-rate": max_pass_rate,
            "stage": stage,
        }
        options = [f"--{name}={each}" for name, each in values.items() if each is not None]
        return self._start(
            "generate", run_dir, wait, [*options, *["--keep-cut-off"] * keep_cut_off]
        )

    def _start(
        self, command: str, run_dir: Location | None, wait: bool, options: Sequence[str] = ()
    ) -> Run:
        run = read(self._given.start(command, self._name, run_dir, options))
        return run.wait() if wait else run


def load(
    path: Location | Mapping[str, Any],
    overrides: Overrides | None = None,
    *,
    variables: Overrides | None = None,
) -> Experiment:
    """Validates a config's file, a template or a dict, and raises `InputError` if it has errors.
    Rows and functions are saved as they are now."""
    if not isinstance(path, str | os.PathLike | Mapping):
        raise InputError(f"a config is a path or a dict, and not a `{type(path).__name__}`")
    file = None if isinstance(path, Mapping) else Path(path).expanduser().absolute()
    variables = {f"{VAR_PREFIX}{name}": each for name, each in as_dict(variables).items()}
    inputs, config = Inputs(), path if isinstance(path, Mapping) else {}
    document, changes = inputs.take(config, {**variables, **as_dict(overrides)})
    removed = dict.fromkeys(inputs.removed_keys if "extends" in document else ())
    given = _Given(file or document, removed | changes, inputs, Path.cwd())
    with inputs.naming_keys():
        result = given.validate("validate")
        if result.is_sweep:
            advice = 'use `rlrun sweep`, or {"sweep": None} for one'
            raise InputError(f"{file or 'the config'} makes many runs; {advice}")
        loaded = result.config_or_raise()
    warnings = [*map(inputs.with_keys, result.warnings), *inputs.warnings]
    return Experiment(file, inputs.shown(to_document(loaded)), warnings, given, loaded.name)
