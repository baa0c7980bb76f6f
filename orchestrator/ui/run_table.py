"""The rows of the table of runs and of the table of sweeps, filtered and sorted."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

from orchestrator.reporting import text
from orchestrator.reporting.comparison_text import sweep_lines
from orchestrator.ui.caching import Memo, TimeLimit
from orchestrator.ui.folders import UNREADABLE, ServedFolder, State, cause_of
from orchestrator.wording import clipped

COLUMNS = {
    "name": "Run",
    "status": "Status",
    "step": "Steps",
    "reward": "Reward",
    "score": "Held-out",
    "change": "Change",
    "verdict": "Verdict",
    "started_at": "Started (UTC)",
}
ORDERS = [sign + key for key in COLUMNS for sign in ("", "-")]
MOST_ERROR_CHARACTERS = 240


@dataclass(frozen=True)
class Row:
    """It has only plain values, so that no damaged run can keep the table from being shown."""

    name: str
    status: str
    started_at: str | None = None
    is_read: bool = False
    labels: tuple[str, ...] = ()
    """The model, and the tags."""
    job: str = ""
    step: int | None = None
    steps: int | None = None
    reward: float | None = None
    score: float | None = None
    change: float | None = None
    interval: str = ""
    verdict: str | None = None
    headline: str = ""
    warnings: tuple[str, ...] = ()
    error: str = ""

    def mentions(self, words: str) -> bool:
        texts = (self.name, self.status, *self.labels, self.headline, *self.warnings, self.error)
        own = " ".join(texts).lower()
        return all(word in own for word in words.lower().split())


@dataclass(frozen=True)
class SweepRow:
    name: str
    status: str
    trials: str = ""
    lines: tuple[str, ...] = ()


class RunTable:
    def __init__(self, served: ServedFolder) -> None:
        self._served = served
        self._rows, self._sweeps = Memo[Row](), Memo[SweepRow]()

    def rows(self, states: dict[str, State], limit: TimeLimit) -> list[Row]:
        """Newest first. A run that there was no time to read has only its name and status."""
        rows = []
        for name, state in sorted(states.items(), key=lambda each: each[1].started_at)[::-1]:
            plain = Row(name, state.status, state.started_at or None, error=state.error)
            row = self._rows.within(limit, name, state, partial(self._read, plain, state))
            earlier = self._rows.latest(name)
            rows.append(row or (earlier if earlier and earlier.status == state.status else plain))
        return rows

    def sweep_rows(self, states: dict[str, State], limit: TimeLimit) -> list[SweepRow]:
        return [
            self._sweeps.within(limit, name, state, partial(self._read_sweep, name, state))
            or replace(self._sweeps.latest(name) or SweepRow(name, ""), status=state.status)
            for name, state in states.items()
        ]

    def _read(self, row: Row, state: State) -> Row:
        try:
            return self._complete(row, state)
        except Exception as error:
            cause = clipped(cause_of(error), MOST_ERROR_CHARACTERS)
            return replace(row, status=UNREADABLE, is_read=True, error=cause)

    def _complete(self, row: Row, state: State) -> Row:
        status, summary = self._served.result(row.name, state)
        change, has_ended = summary["improvement"], state.status not in ("running", "queued")
        headline = text.headline(summary) if summary["verdict"] else ""
        control = ["control"] * bool(summary["control"])
        model = str(self._served.run(row.name).run().get("model", ""))
        tags = (f"{key}={value}" for key, value in summary["tags"].items())
        warnings = [str(finding["title"]) for finding in summary["findings"]]
        warnings += ["Failed a gate"] * any(not gate["passed"] for gate in summary["gates"])
        return replace(
            row,
            is_read=True,
            labels=(model.rstrip("/").rpartition("/")[2], *control, *tags),
            job=str(status["job"] or ""),
            step=status["step"],
            steps=status["steps"] and int(status["steps"]),
            reward=_number(status["reward_mean"]),
            score=_number(status["evaluation"] and status["evaluation"]["mean_reward"]),
            change=_number(change and change["delta"]),
            interval=text.interval(change["ci95"], "+.3f") if change else "",
            verdict="control" if control else summary["verdict"],
            headline=headline + ", so far" * bool(headline and state.status != "succeeded"),
            warnings=tuple(dict.fromkeys(warnings)),
            error=clipped(str(status["error"] or ""), MOST_ERROR_CHARACTERS) if has_ended else "",
        )

    def _read_sweep(self, name: str, state: State) -> SweepRow:
        try:
            summary = self._served.sweep_context(name, state)["result"]
            counts = Counter(trial["status"] for trial in summary["trials"])
            trials = ", ".join(f"{count:,} {status}" for status, count in counts.items())
            # The winner is never named without the doubts about it.
            lines = [line for line in sweep_lines(summary) if not line.startswith("Trials: ")]
            return SweepRow(name, state.status, trials, tuple(lines))
        except Exception as error:
            return SweepRow(name, UNREADABLE, lines=(cause_of(error),))


def sorted_rows(rows: Iterable[Row], order: str) -> list[Row]:
    """Rows without a value in the column come last either way."""
    value, rows = attrgetter(order.removeprefix("-")), list(rows)
    known = sorted((r for r in rows if value(r) is not None), key=value, reverse=order[0] == "-")
    return [*known, *(row for row in rows if value(row) is None)]


def _number(value: float | None) -> float | None:
    return None if value is None else float(value)
