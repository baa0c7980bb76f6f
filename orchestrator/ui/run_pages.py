"""The pages about whole runs: their table, a run, its log, a sweep and a comparison."""

import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from orchestrator.config.sweep import Objective
from orchestrator.reporting.comparison import compare_runs
from orchestrator.reporting.html.comparison import comparison_page_context
from orchestrator.reporting.html.run_report import run_page_context
from orchestrator.store.run_folder import RunFolder
from orchestrator.ui.addresses import NotFoundError, Request, url
from orchestrator.ui.caching import Memo, TimeLimit
from orchestrator.ui.folders import LIVE, Listing, ServedFolder, State
from orchestrator.ui.overlay import RunCurves, differences, overlaid, run_curves
from orchestrator.ui.pictures import LinkedPictures
from orchestrator.ui.run_table import COLUMNS, ORDERS, Row, RunTable, sorted_rows

DRAWN_BY_DEFAULT, MOST_DRAWN, ROWS_SHOWN = 5, 24, 50
LOG_BYTES = 200_000
STEPS_TIMED = 10

Context = dict[str, Any]


class Page(NamedTuple):
    template: str
    version: Hashable
    """It changes whenever the page would, and takes far less work."""
    context: Callable[[], Context]


class RunPages:
    def __init__(self, served: ServedFolder) -> None:
        self._served, self._table = served, RunTable(served)
        self._curves = Memo[RunCurves | None](MOST_DRAWN)

    def table(self, request: Request, listing: Listing) -> Page:
        states = {name: self._served.state(name) for name in listing.runs}
        sweeps = {
            name: self._served.sweep_state(name, {r: states[r] for r in listing.runs_of(name)})
            for name in listing.sweeps
        }

        def context() -> Context:
            order = request.choice("sort", ORDERS) or "-started_at"
            words, status, ticked = request.text("q"), request.text("status"), request.names("run")
            every = sorted_rows(self._table.rows(states, request.limit), order)
            found = [r for r in every if r.mentions(words) and status in ("", r.status)]
            kept = {row.name for row in found[: request.count("rows") or ROWS_SHOWN]} | set(ticked)
            rows = [row for row in every if row.name in kept]
            with_curves = (row for row in rows if row.step or row.score is not None)
            drawn = [r for r in rows if r.name in ticked] or list(with_curves)[:DRAWN_BY_DEFAULT]
            return {
                "rows": rows,
                "matches": len(found),
                "total": len(every),
                "order": order,
                "ticked": [row.name for row in rows if row.name in ticked],
                "statuses": sorted({row.status for row in every} | {status} - {""}),
                "outside": listing.outside,
                **self._overlay(drawn, states, request.limit),
                "sweeps": self._table.sweep_rows(sweeps, request.limit),
            }

        return Page("runs.html.j2", (*states.items(), *sweeps.items(), *listing.outside), context)

    def run(self, request: Request, listing: Listing) -> Page:
        state = run_state(self._served, request, listing)

        def context() -> Context:
            folder = self._served.run(request.name)
            status, summary = self._served.result(request.name, state)
            recent = [m.get("step_seconds", 0) for m in folder.results.metrics()[-STEPS_TIMED:]]
            steps_left = (status["steps"] or 0) - status["step"]
            return run_page_context(folder, summary, LinkedPictures(self._served, request.name)) | {
                "state": state,
                "progress": status,
                "task_url": lambda task: url("task", request.name, id=task),
                "seconds_left": steps_left * median(recent) if recent and steps_left > 0 else 0,
            }

        return Page("overview.html.j2", state, context)

    def log(self, request: Request, listing: Listing) -> Page:
        state = run_state(self._served, request, listing)

        def context() -> Context:
            path, text, start = RunFolder(self._served.path / request.name).log, b"", 0
            with suppress(FileNotFoundError), path.open("rb") as file:
                start = file.seek(max(0, file.seek(0, os.SEEK_END) - LOG_BYTES))
                text = file.read(LOG_BYTES)
            whole_lines = text.partition(b"\n")[2] if start else text
            return {"state": state, "log": whole_lines.decode(errors="replace"), "is_end": start}

        return Page("log.html.j2", state, context)

    def sweep(self, request: Request, listing: Listing) -> Page:
        if (name := request.name) not in listing.sweeps:
            raise NotFoundError(f"there is no sweep `{name}` in {self._served.path}")
        states = {each: self._served.state(each) for each in listing.runs_of(name)}
        state = self._served.sweep_state(name, states)

        def trial_url(trial: str) -> str | None:
            own = f"{name}/trials/{trial}".removeprefix("/")
            return url("run", own) if own in states else None

        def context() -> Context:
            live = {each: own for each, own in states.items() if own.status in LIVE}
            rows = sorted_rows(self._table.rows(live, request.limit), "name")
            return {
                "live": {"rows": rows, **self._overlay(rows, live, request.limit)},
                "trial_url": trial_url,
                **self._served.sweep_context(name, state),
            }

        return Page("sweep.html.j2", (state, *states.items()), context)

    def comparison(self, request: Request, listing: Listing) -> Page:
        names = request.names("run")
        for name in set(names) - set(listing.runs):
            raise NotFoundError(f"there is no run `{name}` in {self._served.path}")

        def context() -> Context:
            paths = [self._served.path / name for name in names]
            return comparison_page_context(*compare_runs(paths, Objective()))

        return Page("comparison.html.j2", tuple(map(self._served.state, names)), context)

    def _overlay(self, rows: list[Row], states: dict[str, State], limit: TimeLimit) -> Context:
        drawn: dict[str, RunCurves] = {}
        for name in (row.name for row in rows[:MOST_DRAWN]):
            read = partial(self._read_curves, name, states[name])
            curves = self._curves.within(limit, name, states[name], read)
            if curves := curves or self._curves.latest(name):
                drawn[name] = curves
        styles = {row.name: number for number, row in enumerate(rows) if row.name in drawn}
        labels = _short_names([name or self._served.path.name for name in drawn])
        return {
            "columns": COLUMNS,
            "styles_by_run": styles,
            "labels": dict(zip(drawn, labels, strict=True)),
            "overlay": overlaid(list(zip(labels, styles.values(), drawn.values(), strict=True))),
            "differences": differences(list(drawn.values())),
            "left_undrawn": max(0, len(rows) - MOST_DRAWN),
        }

    def _read_curves(self, name: str, state: State) -> RunCurves | None:
        try:
            return run_curves(self._served.run(name), self._served.result(name, state).summary)
        except Exception:  # its row or its own page gives the cause
            return None


def run_state(served: ServedFolder, request: Request, listing: Listing) -> State:
    if request.name not in listing.runs:
        raise NotFoundError(f"there is no run `{request.name}` in {served.path}")
    return served.state(request.name)


def _short_names(names: list[str]) -> list[str]:
    """Drops the folders that the runs are in, unless it takes those to tell them apart."""
    last_parts = [name.rpartition("/")[2] for name in names]
    return last_parts if len(set(last_parts)) == len(names) else names
