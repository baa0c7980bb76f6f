"""A sweep's folder, which holds a run folder for each trial."""

import json
import os
from pathlib import Path
from typing import Any, Self

from orchestrator.errors import InputError
from orchestrator.store import files
from orchestrator.store.layout import FORMAT, RUN_FILE, RUNS, new_folder, require_known_format
from orchestrator.store.lock import FileLock
from orchestrator.store.run_folder import RunFolder, RunStatus

SWEEP_FILE = "sweep.json"
SWEEP_CONTENTS = (
    RUN_FILE,
    "trials",
    "shared",
    "confirmation",
    "summary.json",
    "report.html",
    "best.toml",
)


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = path / "summary.json"
        self.page = path / "report.html"
        self.best = path / "best.toml"
        self.shared = path / "shared"
        self.batch_jobs = path / "slurm"
        self.stop_request = self.batch_jobs / "stop"
        self.lock = FileLock(path / "sweep.lock")
        self._record = path / SWEEP_FILE

    @classmethod
    def claim(cls, name: str, path: Path | None) -> Self:
        """Locks a new folder, or one that already holds a sweep."""
        try:
            folder = cls((path or new_folder(name)).absolute())
            if folder._record.exists():
                folder.record()
            elif taken := [each for each in SWEEP_CONTENTS if (folder.path / each).exists()]:
                raise InputError(
                    f"{folder.path} holds no sweep, and one would overwrite its {taken[0]}; "
                    "choose another --run-dir"
                )
            folder.path.mkdir(parents=True, exist_ok=True)
            folder.lock.acquire()
        except OSError as error:
            raise InputError(f"cannot make the folder {path or RUNS}: {error.strerror}") from None
        return folder

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """The sweep at `path`, if there is one. A bare name is also looked for under `runs/`."""
        place = path if os.path.exists(path) else RUNS / path  # noqa: PTH110 (never raises)
        return cls(place.absolute()) if os.path.isfile(place / SWEEP_FILE) else None  # noqa: PTH113

    def record(self) -> dict[str, Any]:
        try:
            record = dict(json.loads(self._record.read_bytes()))
        except FileNotFoundError:
            return {"format": FORMAT, "trials": [], "proposals": [], "inputs": {}}
        except (ValueError, TypeError):
            raise InputError(f"{self._record} is damaged: it is not a JSON object") from None
        require_known_format(record.get("format"), self.path)
        return record

    def update(self, **fields: Any) -> None:
        files.write_status(self._record, self.record() | fields)

    def status(self) -> RunStatus:
        is_held = self.lock.owner() is not None
        status: RunStatus = self.record()["status"]
        if status == "running" and not is_held and not self.submitted_runs():
            return "killed"
        return status

    def submitted_runs(self) -> list[RunFolder]:
        """The runs that still have jobs in SLURM's queue, whether or not a command is following
        them."""
        records = self.path.glob(f"*/*/{RUN_FILE}") if self.batch_jobs.is_dir() else ()
        runs = (RunFolder(record.parent) for record in records)
        return [run for run in runs if run.has_live_jobs()]

    def trial(self, name: str) -> RunFolder:
        return RunFolder(self.path / "trials" / name)

    def confirmation(self, name: str) -> RunFolder:
        return RunFolder(self.path / "confirmation" / name)
