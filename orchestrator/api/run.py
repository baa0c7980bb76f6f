"""Reads and controls a run from Python.

Runs start through the command line, each in its own process. A notebook has its own event loop and
signal handlers, and would never give a GPU's memory back.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

from orchestrator.api.inputs import Inputs
from orchestrator.cli.output import BAD_INPUT, GATE_FAILED
from orchestrator.config.overrides import inline_toml
from orchestrator.errors import InputError, RunError
from orchestrator.launch import control
from orchestrator.launch.rollback import raise_if_refused
from orchestrator.launch.slurm.monitor import record_jobs_ended
from orchestrator.reporting.rollouts import RolloutFilter, select_rollouts
from orchestrator.reporting.summary import run_status, summarize
from orchestrator.runtime.child_processes import python_module
from orchestrator.runtime.signals import STOP_DEADLINE_S
from orchestrator.store import files
from orchestrator.store.image_paths import rollout_with_paths
from orchestrator.store.log import log_lines
from orchestrator.store.outputs import saved_outputs
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import printable

Overrides = Mapping[str, Any]


def as_dict(overrides: Overrides | None) -> Overrides:
    if not isinstance(overrides, Mapping | None):
        raise InputError('overrides are a dict, such as {"training.steps": 5}')
    return overrides or {}


def as_settings(overrides: Overrides) -> list[str]:
    """Formats each override as `--set` takes it."""
    return [f"{key}={'' if each is None else inline_toml(each)}" for key, each in overrides.items()]


def run_command(
    arguments: Sequence[str], settings: Sequence[str], folder: Path, stdin: str = ""
) -> str:
    """Runs an rlrun command in `folder` with `--detach`, and returns what it printed."""
    command = python_module("orchestrator", *arguments, *(f"--set={each}" for each in settings))
    done = subprocess.run(
        [*command, "--detach"], cwd=folder, input=stdin.encode(), capture_output=True
    )
    if done.returncode in (1, BAD_INPUT) or done.returncode < 0:
        _raise_failure(done.returncode, done.stderr)
    return os.fsdecode(done.stdout).removesuffix("\n")


def command_result(
    arguments: Sequence[str], settings: Sequence[str], folder: Path, stdin: str = ""
) -> dict[str, Any]:
    """Runs an rlrun command in `folder` with `--json`, and returns its result. An interrupt stops
    the command, and waits until it has tidied up."""
    command = python_module("orchestrator", *arguments, *(f"--set={each}" for each in settings))
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # In a session of its own, a terminal's Ctrl-C does not count as a second request to stop.
    with subprocess.Popen(
        [*command, "--json", f"--parent={os.getpid()}"], cwd=folder, start_new_session=True, **pipes
    ) as process:
        try:
            printed, said = process.communicate(stdin.encode())
        except KeyboardInterrupt:
            process.terminate()
            process.communicate()
            raise
    if process.returncode not in (0, GATE_FAILED):
        _raise_failure(process.returncode, said)
    return dict(json.loads(printed))


def _raise_failure(code: int, stderr: bytes) -> NoReturn:
    said = stderr.decode(errors="replace").strip().removeprefix("error: ")
    raise (InputError if code == BAD_INPUT else RunError)(said)


@dataclass(frozen=True)
class Run:
    """A run folder. Every value is read on access, so a live run shows its present state."""

    path: Path

    @property
    def status(self) -> str:
        return self._folder.status()

    @property
    def settings(self) -> dict[str, Any]:
        return self._folder.settings()

    @property
    def summary(self) -> dict[str, Any]:
        return summarize(self._folder)

    @property
    def verdict(self) -> str | None:
        """The verdict, which is None until a set has been evaluated twice."""
        verdict: str | None = self.summary["verdict"]
        return verdict

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return self._folder.results.metrics()

    @property
    def model(self) -> Path:
        """The final policy or, if no stage trains that, the last reward model."""
        return self._folder.model

    @property
    def outputs(self) -> dict[str, Path]:
        """The folder of each finished stage that produces weights or rows, by the stage's name."""
        return saved_outputs(self._folder)

    @property
    def report(self) -> Path:
        return self._folder.page

    def rollouts(
        self, *, set_name: str | None = None, stage: str | None = None, step: int | None = None
    ) -> Iterator[dict[str, Any]]:
        steps = None if step is None else range(step, step + 1)
        found = select_rollouts(self._folder, RolloutFilter(set_name, stage, steps))
        return map(rollout_with_paths, found)

    def wait(self) -> Self:
        """Shows the log until the run ends. An interrupt stops the run."""
        folder = self._folder
        try:
            for line in log_lines(folder, follow=True):
                print(printable(line), file=sys.stderr, flush=True)
        except KeyboardInterrupt:
            self.stop()
            raise
        raise_if_refused(folder)
        record_jobs_ended(folder)
        if self.status in ("failed", "killed"):
            cause = run_status(folder)["error"] or f"it was killed; see {folder.logs}"
            raise RunError(f"the run in {self.path} did not finish: {cause}")
        return self

    def stop(self) -> None:
        control.stop_run(self._folder, STOP_DEADLINE_S, at_once=False)

    def resume(
        self, overrides: Overrides | None = None, *, force: bool = False, wait: bool = True
    ) -> Self:
        arguments = ["resume", str(self.path), *["--force"] * force]
        inputs, folder = Inputs(), self._folder.inputs.resolve()
        _, changes = inputs.take({}, as_dict(overrides))
        added = inputs.copy_to(folder)
        try:
            with inputs.naming_keys(folder):
                run_command(arguments, as_settings(inputs.located(changes, folder)), Path.cwd())
        except InputError:
            for each in added:
                files.remove(each)
            raise
        return self.wait() if wait else self

    @property
    def _folder(self) -> RunFolder:
        return RunFolder.open(self.path)


def read(path: str | os.PathLike[str]) -> Run:
    return Run(RunFolder.open(Path(path).expanduser()).path)
