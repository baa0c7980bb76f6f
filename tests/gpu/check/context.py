"""What a check is given, and the start of its process."""

import faulthandler
import json
import math
import os
import pkgutil
import signal
import sys
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.gpu.check.runner import write_json


@dataclass
class Context:
    name: str
    workspace: str
    """A temporary folder that all checks share."""
    rehearsal: bool = False
    profiles: str | None = None
    """The folder for profiles, if they are wanted."""
    figures: dict = field(default_factory=dict)
    failures: list = field(default_factory=list)

    @property
    def folder(self):
        return Path(self.workspace, self.name)

    def record(self, name, value):
        """The figure is written at once, so that it survives a later crash or hang."""
        self.figures[name] = _plain(value)
        self._save()

    def figures_of(self, name):
        """Those of an earlier check, or none if it has not run."""
        file = Path(self.workspace, name, "result.json")
        return json.loads(file.read_text())["figures"] if file.exists() else {}

    def require(self, condition, failure):
        """Fails the check unless the condition holds, and lets it go on."""
        if not condition:
            self.failures.append(failure)
            self._save()

    @contextmanager
    def part(self, name):
        """An exception in the block fails the check, whose other parts still run."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.require(False, f"{name}: {type(error).__name__}: {str(error)[:500]}")

    def _save(self):
        result = {"figures": self.figures, "failures": self.failures}
        write_json(self.folder / "result.json", result)


def _plain(value):
    """Rounds numbers for reading. JSON has no NaN or infinity, so those become text."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, float):
        return float(f"{value:.4g}") if math.isfinite(value) else str(value)
    return value


def main(function, fields):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)
    context = Context(**json.loads(fields))
    with context.part(context.name):
        check = pkgutil.resolve_name(function)
        if sys.stdin.readline():  # which is empty if the runner has gone
            check(context)
    os._exit(0)  # unloading torch and CUDA would take seconds


if __name__ == "__main__":
    main(*sys.argv[1:])
