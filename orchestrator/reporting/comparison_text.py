"""A comparison or a sweep's ranking in words and as a table."""

import json
from collections import Counter
from typing import Any

from orchestrator.reporting.wording import interval, number
from orchestrator.wording import counted

MAX_NAMED = 3

Row = dict[str, Any]


def measure(objective: dict[str, Any]) -> str:
    metric = str(objective["metric"]).replace("_at_", "@").replace("_", " ")
    return f"{metric} on {objective['set']}" if objective["set"] else metric


def sweep_lines(summary: dict[str, Any]) -> list[str]:
    counts = Counter(trial["status"] for trial in summary["trials"])
    tally = "Trials: " + ", ".join(f"{count:,} {status}" for status, count in counts.items())
    if not (best := summary["best"]):
        return ["No trial has finished with a score", tally]
    lines = [
        f"Best: {best['name']}, with {measure(summary['objective'])} {_estimate(best)} over "
        f"{counted(len(best['trials']), 'seed')}"
    ]
    if tied := best["tied_with"]:
        more = f" and {len(tied) - MAX_NAMED:,} more" * (len(tied) > MAX_NAMED)
        lines.append(f"It is not distinguishable from {'; '.join(tied[:MAX_NAMED])}{more}")
    verdicts = {row["name"]: row["difference"]["verdict"] for row in summary["ranking"][1:]}
    if set(verdicts.values()) == {"worse"}:
        lines.append("Every other ranked setting is worse")
    for name in [name for name in verdicts if verdicts[name] == "better"][:MAX_NAMED]:
        lines.append(f"{name} scored better, but ranks lower for the reason noted below")
    if confirmation := best["confirmation"]:
        lines.append(
            f"On held-out tasks that did not pick it, its models have {_estimate(confirmation)}"
        )
    if best["optimistic"]:
        lines.append("That score is optimistic, since the same tasks picked the winner")
    if not best["gate_passed"]:
        lines.append("It failed the gate")
    return [*lines, *caveat_lines(summary["ranking"]), tally]


def comparison_lines(comparison: dict[str, Any]) -> list[str]:
    lines = []
    for row in comparison["settings"][1:]:
        change = row["difference"]
        relation = (
            f"{change['verdict']} {'than' if change['verdict'] in ('better', 'worse') else 'from'}"
        )
        lines.append(
            f"{row['name']} is {relation} {change['against']}: {change['delta']:+.3f} in "
            f"{measure(comparison['objective'])} (95% interval {interval(change['ci95'], '+.3f')})"
        )
    return [*lines, *caveat_lines(comparison["settings"])]


def caveat_lines(rows: list[Row]) -> list[str]:
    names: dict[str, list[str]] = {}
    for row in rows:
        for caveat in caveats(row):
            names.setdefault(caveat, []).append(row["name"])
    return [
        f"Note, for {own[0] if len(own) == 1 else counted(len(own), 'setting')}: {caveat}"
        for caveat, own in names.items()
    ]


def caveats(row: Row) -> list[str]:
    return [*row["flaws"], *(row["difference"] or {}).get("caveats", ())]


def _estimate(row: Row) -> str:
    return f"{number(row['mean'])} (95% interval {interval(row['ci95'])})"


def table(rows: list[Row]) -> list[tuple[str, ...]]:
    cells = [("SETTING", "SEEDS", "MEAN", "95% INTERVAL", "DIFFERENCE", "95% INTERVAL", "VERDICT")]
    for row in rows:
        own = (row["name"], str(len(row["seeds"])), number(row["mean"]), interval(row["ci95"]))
        change, against = row["difference"], ("-", "-", "-")
        if change:
            against = f"{change['delta']:+.3f}", interval(change["ci95"], "+.3f"), change["verdict"]
        cells.append((*own, *against))
    return list(cells)


def varied_keys(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row["overrides"]))


def shown(value: Any) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
