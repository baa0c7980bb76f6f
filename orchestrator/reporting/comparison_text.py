"""Formats a comparison or a sweep's ranking as sentences, as a table and as CSV."""

import csv
import io
import json
from collections import Counter
from itertools import islice
from typing import Any

from orchestrator.config.sweep import Objective
from orchestrator.reporting.text import (
    cause_note,
    collapse_words,
    dropped_settings_note,
    figures_line,
    interval,
    listed,
    measure_name,
    measure_names,
    metric_words,
    mixed_words,
    number,
    slice_lines,
)
from orchestrator.reporting.verdict import NO_CLEAR_CHANGE
from orchestrator.wording import counted

MAX_NAMED = 3
CONTROL = "a control, trained on shuffled rewards"
RELATIONS = {
    "better": "better than",
    "worse": "worse than",
    "mixed": "mixed against",
    "unclear": "unclear against",
}

Row = dict[str, Any]


def objective_label(objective: dict[str, Any]) -> str:
    metric = str(objective["metric"])
    is_grader = Objective(set=objective["set"], metric=metric).grader
    words = f"the score of {metric}" if is_grader else metric_words(metric)
    return f"{words} on {objective['set']}" if objective["set"] else words


def sweep_lines(summary: dict[str, Any]) -> list[str]:
    counts = Counter(trial["status"] for trial in summary["trials"])
    trial_counts = "Trials: " + ", ".join(f"{count:,} {status}" for status, count in counts.items())
    ranking = summary["ranking"]
    if not ranking:
        errors = (t["error"] for t in summary["trials"] if t["status"] == "succeeded")
        return [": ".join(["No trial has finished with a score", *islice(errors, 1)]), trial_counts]
    if not (best := summary["best"]):
        unlike = "The settings were not measured alike, so they are not ranked"
        return [unlike, *_control_lines(summary), *caveat_lines(ranking), trial_counts]
    lines = [
        f"Best: {best['name']}, with {objective_label(summary['objective'])} {_estimate(best)} "
        f"over {counted(len(best['trials']), 'seed')}",
        *_training_lines(summary),
        *_control_lines(summary),
    ]
    if tied := best["tied_with"]:
        more = f" and {len(tied) - MAX_NAMED:,} more" * (len(tied) > MAX_NAMED)
        lines.append(f"Its lead is unclear against {'; '.join(tied[:MAX_NAMED])}{more}")
    verdicts = {row["name"]: row["difference"]["verdict"] for row in ranking[1:] if row["rank"]}
    if has_clear_winner(summary):
        lines.append("Every other ranked setting is worse")
    for name in [name for name in verdicts if verdicts[name] == "better"][:MAX_NAMED]:
        lines.append(f"{name} scored better, but ranks lower for the reason noted below")
    losses = ((name, own) for name, own in best["worse_than"].items() if verdicts[name] != "better")
    for name, own in islice(losses, MAX_NAMED):
        lines.append(f"The best is worse than {name} for {measure_names(own)}")
    if confirmation := best["confirmation"]:
        errors = confirmation["errors"]
        lines.append(
            f"On held-out tasks that did not pick it, its models have {_estimate(confirmation)}"
            + f", with {counted(errors, 'rollout')} unscored" * bool(errors)
        )
    if best["optimistic"]:
        lines.append("That score is optimistic, since the same tasks picked the winner")
    if not best["gate_passed"]:
        lines.append("It failed a gate")
    return [*lines, *caveat_lines(ranking), trial_counts]


def has_clear_winner(summary: dict[str, Any]) -> bool:
    verdicts = {row["difference"]["verdict"] for row in summary["ranking"][1:] if row["rank"]}
    return verdicts == {"worse"} and not summary["best"]["worse_than"]


def _training_lines(summary: dict[str, Any]) -> list[str]:
    """Compares the winner with the untrained model, which it may not have beaten."""
    if not (verdict := summary["verdict"]):
        return []
    details = summary["verdict_details"]
    words = mixed_words(details) if verdict == "mixed" else collapse_words(details)
    names = f": {words}" * bool(words)
    return [
        f"Against the model before training, its verdict is {verdict}{names}",
        *details["reasons"],
    ]


def _control_lines(summary: dict[str, Any]) -> list[str]:
    """Compares the first setting with its control. The table has the others."""
    row = summary["ranking"][0]
    if not any(trial["control_of"] in row["trials"] for trial in summary["trials"]):
        return []
    if not (control := row["control"]):
        return [f"No control of {row['name']} has finished with a score"]
    change = control["difference"]
    return [
        f"With shuffled rewards, the control of {row['name']} has {_estimate(control)}. The real "
        f"setting differs from it by {number(change['delta'], '+.3f')} "
        f"(95% interval {interval(change['ci95'], '+.3f')}), paired by task",
        control_meaning(control),
        *(f"Note, for {control['name']}: {each}" for each in caveats(control) if each != CONTROL),
    ]


def control_meaning(control: Row) -> str:
    """Says what a setting's difference from its control shows."""
    change, gain = control["difference"], control["gain"]
    if change["delta"] is None:
        return "The two cannot be compared"
    gained = f"The control gained too ({number(gain['delta'], '+.3f')})"
    causes = "Training can move a model towards a format, a length or its own likeliest answers"
    if stages := control["unshuffled_stages"]:
        causes = f"The control also had {listed(stages)}, where nothing is shuffled"
    if change["verdict"] == "worse":
        return "The control did better, so following this reward does harm by this measure"
    if change["verdict"] == "better" and gain["is_clear"]:
        return f"{gained}, so only the difference can be credited to the reward. {causes}"
    if change["verdict"] == "better" and control["real_gain"]["is_clear"]:
        return "The real setting is clearly ahead, so its gain comes from following the reward"
    if change["verdict"] == "better":
        return "The real setting is clearly ahead, but has no clear gain over its own start"
    if gain["is_clear"]:
        return (
            "The control gained as much, as far as these runs can tell, so the gain cannot be "
            f"credited to the reward: it also comes when rewards are handed out at random. {causes}"
        )
    if control["real_gain"]["is_clear"]:
        return (
            "The control may have gained as much, so the gain cannot yet be credited to the "
            "reward. More tasks or seeds would tell"
        )
    return "Neither clearly gained, and they cannot be told apart"


def control_table(rows: list[Row]) -> list[tuple[str, ...]]:
    """The settings that have a control. It is empty if none has."""
    cells: list[tuple[str, ...]] = []
    for row in (each for each in rows if each["control"]):
        change, means = row["control"]["difference"], (row["mean"], row["control"]["mean"])
        difference = number(change["delta"], "+.3f"), interval(change["ci95"], "+.3f")
        cells.append((row["name"], *map(number, means), *difference, change["verdict"]))
    heading = ("SETTING", "MEAN", "ITS CONTROL", "DIFFERENCE", "95% INTERVAL", "AGAINST IT")
    return [heading, *cells] if cells else []


def comparison_lines(comparison: dict[str, Any]) -> list[str]:
    objective, lines = comparison["objective"], []
    for row in comparison["settings"][1:]:
        change = row["difference"]
        verdict, details = change["verdict"], change["verdict_details"]
        if change["delta"] is None:
            unknown = f"{row['name']} can't be compared with {change['against']}"
            lines.append(". ".join([unknown, *details["reasons"]]))
            continue
        line = (
            f"{row['name']} is {RELATIONS[verdict]} {change['against']}: "
            f"{change['delta']:+.3f} in {objective_label(objective)} "
            f"(95% interval {interval(change['ci95'], '+.3f')})"
        )
        named = [*details["better"], *details["worse"]]
        lines += [
            f"{line}; {mixed_words(details)}" if verdict == "mixed" else line,
            *(figures_line(each) for each in named if not _is_objective(each, objective)),
            *(each for each in details["reasons"] if each != NO_CLEAR_CHANGE),
            *slice_lines(change["slices"]),
        ]
    return [*lines, *caveat_lines(comparison["settings"])]


def _is_objective(change: dict[str, Any], objective: dict[str, Any]) -> bool:
    names = [change["grader"] or change["metric"]]
    metrics = names if any(names) else ["mean_reward", "improvement"]
    is_whole_set = change["set"] == objective["set"] and not change.get("slice")
    return is_whole_set and objective["metric"] in metrics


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
    return [*own_caveats(row), *(row["difference"] or {}).get("caveats", ())]


def own_caveats(row: Row) -> list[str]:
    """Lists the caveats of a setting's own score, whatever it is compared with."""
    errors, failures, overlap = row["errors"], row["failures"], row["overlap"]
    unshared = row["tasks_left_out"] - overlap
    notes = {
        CONTROL: row["is_control"],
        f"{counted(errors, 'rollout')} unscored, so its interval is the worst case": errors,
        f"{failures:,} of its replies failed{cause_note(row)}": failures,
        f"scored without the {counted(overlap, 'task')} also trained on": overlap and unshared >= 0,
        "every task was also trained on": unshared < 0,
        f"scored without {counted(unshared, 'task')} that another run lacks": unshared > 0,
        dropped_settings_note(row["dropped_settings"]): row["dropped_settings"],
    }
    return [*row["flaws"], *(note for note, applies in notes.items() if applies)]


def verdict_cell(change: dict[str, Any]) -> str:
    is_mixed = change["verdict"] == "mixed"
    return (
        f"mixed: {mixed_words(change['verdict_details'])}" if is_mixed else str(change["verdict"])
    )


def _estimate(row: Row) -> str:
    return f"{number(row['mean'])} (95% interval {interval(row['ci95'])})"


def comparison_table(rows: list[Row]) -> list[tuple[str, ...]]:
    cells = [("SETTING", "SEEDS", "MEAN", "95% INTERVAL", "DIFFERENCE", "95% INTERVAL", "VERDICT")]
    for row in rows:
        own = (row["name"], str(len(row["seeds"])), number(row["mean"]), interval(row["ci95"]))
        change, against = row["difference"], ("-", "-", "-")
        if change:
            against = (
                number(change["delta"], "+.3f"),
                interval(change["ci95"], "+.3f"),
                verdict_cell(change),
            )
        cells.append((*own, *against))
    return list(cells)


def varied_keys(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row["overrides"]))


def format_setting(value: Any) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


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
    """Escapes text that a spreadsheet would run as a formula, or a terminal would obey."""
    if value is None or type(value) in (int, float):
        return value
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in format_setting(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
