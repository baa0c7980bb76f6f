"""Finds the runs and sweeps in the served folder, and reads each again only when it has changed."""

import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.errors import InputError, describe_error
from orchestrator.reporting.html.comparison import sweep_page_context
from orchestrator.reporting.summary import MAX_DEPTH, run_status, summarize
from orchestrator.reporting.sweeps import summarize_sweep
from orchestrator.store.layout import RUN_FILE
from orchestrator.store.results import Line, ResultFiles
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.sweep_folder import SWEEP_FILE, SweepFolder
from orchestrator.ui.caching import Memo, ParsedLines, signature
from orchestrator.ui.confinement import confined, is_within

LIVE = ("running", "queued")
UNREADABLE = "unreadable"


@dataclass
class Listing:
    """What the folder holds, by path relative to it. The folder's own name is empty."""

    runs: list[str] = field(default_factory=list)
    sweeps: list[str] = field(default_factory=list)
    outside: list[str] = field(default_factory=list)
    """Links to folders elsewhere, which are not followed."""

    def runs_of(self, sweep: str) -> list[str]:
        return [name for name in self.runs if not sweep or name.startswith(f"{sweep}/")]


class State(NamedTuple):
    """All that a page about a run or a sweep depends on."""

    status: str
    files: Hashable
    started_at: str = ""
    error: str = ""
    """Why it is unreadable."""


class RunResult(NamedTuple):
    status: dict[str, Any]
    """As `rlrun status --json` prints it."""
    summary: dict[str, Any]


class ServedFolder:
    def __init__(self, path: Path) -> None:
        self.path = confined(path)
        self._lines = ParsedLines()
        self._states, self._results = Memo[State](), Memo[RunResult](64)
        self._sweeps = Memo[dict[str, Any]](8)

    def listing(self) -> Listing:
        found = Listing()
        self._search(self.path, "", MAX_DEPTH, found)
        return found

    def contains(self, path: "Path | os.DirEntry[str]") -> bool:
        return is_within(os.path.realpath(path), str(self.path))

    def run(self, name: str) -> RunFolder:
        return self.with_cache(RunFolder.open(self.path / name))

    def with_cache(self, run: RunFolder) -> RunFolder:
        run.results = _CachedResults(run.path, self._lines)
        return run

    def state(self, name: str) -> State:
        """Asking who holds a lock takes it for an instant, so a run that has recorded its end is
        not asked until its files change."""
        path = self.path / name
        files = *_signatures(path), signature(RunFolder(path).log)
        known = self._states.latest(name)
        if known and known.files == files and known.status in ("succeeded", "failed"):
            return known
        try:
            run = self.run(name)
            job = run.job_state() if (status := run.status()) in LIVE else None
            state = State(status, (files, job) if job else files, str(run.run()["started_at"]))
        except Exception as error:
            state = State(UNREADABLE, files, error=cause_of(error))
        return self._states.get(name, state, lambda: state)

    def result(self, name: str, state: State) -> RunResult:
        def read() -> RunResult:
            run = self.run(name)
            return RunResult(run_status(run), summarize(run))

        return self._results.get(name, state, read)

    def sweep(self, name: str) -> SweepFolder:
        return _CachedSweep(self.path / name, self)

    def sweep_state(self, name: str, runs: dict[str, State]) -> State:
        """A trial's steps do not count until it ends, since only its evaluations are ranked."""
        own = tuple(
            (run, signature(self.path / run / "evaluations.jsonl") if s.status in LIVE else s)
            for run, s in runs.items()
        )
        files = signature(self.path / name / SWEEP_FILE), own
        try:
            return State(str(self.sweep(name).status()), files)
        except Exception as error:
            return State(UNREADABLE, files, error=cause_of(error))

    def sweep_context(self, name: str, state: State) -> dict[str, Any]:
        return self._sweeps.get(
            name, state, lambda: sweep_page_context(*summarize_sweep(self.sweep(name)))
        )

    def _search(self, path: Path, name: str, depth: int, found: Listing) -> None:
        if os.path.lexists(path / RUN_FILE):
            found.runs.append(name)
            return
        if os.path.lexists(path / SWEEP_FILE):
            found.sweeps.append(name)
            depth = 2  # its trials/ and the runs in that
        for entry in entries(path) if depth else ():
            own = f"{name}/{entry.name}" if name else entry.name
            if entry.name.startswith(".") or not os.path.isdir(entry):  # noqa: PTH112 (never raises)
                continue
            if not entry.is_symlink():  # a link within the folder would list its run twice
                self._search(path / entry.name, own, depth - 1, found)
            elif not self.contains(entry):
                found.outside.append(own)


def entries(folder: Path) -> "list[os.DirEntry[str]]":
    """A folder's entries by name, or none if it has gone or cannot be read."""
    try:
        with os.scandir(folder) as found:
            return sorted(found, key=lambda entry: entry.name)
    except OSError:
        return []


def cause_of(error: Exception) -> str:
    """Says why a folder can't be shown. A damaged file may cause any kind of error."""
    if isinstance(error, OSError) and error.filename:
        return f"cannot read {error.filename}: {error.strerror}"
    words = describe_error(error)
    return words if isinstance(error, InputError) else f"a file is not as rlrun writes it ({words})"


def _signatures(folder: Path) -> Iterator[Hashable]:
    return ((entry.name, signature(entry)) for entry in entries(folder))


class _CachedResults(ResultFiles):
    def __init__(self, run: Path, lines: ParsedLines) -> None:
        super().__init__(run)
        self._lines = lines

    def metrics(self, stage: str | None = None) -> list[Line]:
        return [line for line in self._lines.of(self._metrics) if stage in (None, line["stage"])]

    def evaluations(self) -> list[Line]:
        return list(self._lines.of(self._evaluations))


class _CachedSweep(SweepFolder):
    def __init__(self, path: Path, served: ServedFolder) -> None:
        super().__init__(path)
        self._served = served

    def trial(self, name: str) -> RunFolder:
        return self._served.with_cache(super().trial(name))
