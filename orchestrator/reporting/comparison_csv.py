"""A comparison for a spreadsheet."""

import csv
import io
from typing import Any

from orchestrator.reporting.comparison_text import Row, caveats, shown, varied_keys
from orchestrator.reporting.wording import measure_name

CSV_COLUMNS = (
    "name", "seeds", "tasks", "step", "mean", "low", "high", "difference", "difference_low",
    "difference_high", "verdict", "caveats", "worse", "unscored", "failed",
)  # fmt: skip


def to_csv(rows: list[Row]) -> str:
    keys, text = varied_keys(rows), io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, (*CSV_COLUMNS, *keys)))
    for row in rows:
        change = row["difference"] or {}
        cells = (
            *(row["name"], len(row["seeds"]), row["tasks"], row["step"], row["mean"]),
            *(row["ci95"] or (None, None)),
            change.get("delta"),
            *(change.get("ci95") or (None, None)),
            *(change.get("verdict"), "; ".join(caveats(row))),
            "; ".join(map(measure_name, change["verdict_details"]["worse"] if change else ())),
            *(row["errors"], row["failures"]),
            *map(row["overrides"].get, keys),
        )
        writer.writerow(map(_cell, cells))
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, and a terminal obeys escapes."""
    if value is None or type(value) in (int, float):
        return value
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in shown(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
