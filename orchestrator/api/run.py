"""A run folder. Every value is read anew, so a live run shows how it stands now."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from orchestrator.api.commands import Overrides, as_settings, start
from orchestrator.errors import RunError
from orchestrator.execution import control
from orchestrator.execution.retreat import raise_if_refused
from orchestrator.execution.slurm.control import settle
from orchestrator.reporting.selection import Selection, select
from orchestrator.reporting.status import run_status
from orchestrator.reporting.summary import summarize
from orchestrator.store.log import log_lines
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import printable

STOP_DEADLINE_S = 600.0


@dataclass(frozen=True)
class Run:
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
        """`better`, `worse`, `mixed` or `unclear`. None until a set has been evaluated twice."""
        verdict: str | None = self.summary["verdict"]
        return verdict

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return self._folder.results.metrics()

    @property
    def model(self) -> Path:
        return self._folder.model

    @property
    def report(self) -> Path:
        return self._folder.page

    def rollouts(
        self, *, set_name: str | None = None, stage: str | None = None, step: int | None = None
    ) -> Iterator[dict[str, Any]]:
        steps = None if step is None else range(step, step + 1)
        return select(self._folder, Selection(set_name, stage, steps))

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
        settle(folder)
        if self.status in ("failed", "killed"):
            cause = run_status(folder)["error"] or f"it was killed; see {folder.logs}"
            raise RunError(f"the run in {self.path} did not finish: {cause}")
        return self

    def stop(self) -> None:
        control.stop(self._folder, STOP_DEADLINE_S, at_once=False)

    def resume(
        self, overrides: Overrides | None = None, *, force: bool = False, wait: bool = True
    ) -> Self:
        arguments = ["resume", str(self.path), *["--force"] * force]
        start(arguments, as_settings(overrides), Path.cwd())
        return self.wait() if wait else self

    @property
    def _folder(self) -> RunFolder:
        return RunFolder.open(self.path)


def read(path: str | os.PathLike[str]) -> Run:
    return Run(RunFolder.open(Path(path).expanduser()).path)
