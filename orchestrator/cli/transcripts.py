"""Rollouts as text. What a model wrote is always behind a bar, so it can't pass for a header."""

import unicodedata
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.cells import cell_len

from orchestrator.reporting.regrading import Tally
from orchestrator.reporting.transcripts import text_of
from orchestrator.reporting.wording import number
from orchestrator.wording import counted

BAR = "  | "
# Controls, bidi and other invisible formatting, lone surrogates, line and paragraph separators.
UNSAFE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")


def rollout_lines(rollout: dict[str, Any], width: int) -> Iterator[str]:
    grade, tokens = rollout["grade"], sum(turn["token_count"] for turn in rollout["turns"])
    facts = ["no reward" if grade["reward"] is None else f"reward {grade['reward']:.3f}"]
    if grade["status"] == "failed":
        facts[0] = f"failed, so {facts[0]}"
    if len(grade["components"]) > 1:
        facts[0] += f" ({', '.join(f'{k} {v:.3f}' for k, v in grade['components'].items())})"
    if rollout["advantage"] is not None:
        facts.append(f"advantage {rollout['advantage']:+.3f}")
    if len(rollout["turns"]) > 1:
        facts.append(counted(len(rollout["turns"]), "turn"))
    facts += [counted(tokens, "token"), f"ended: {rollout['stop_reason']}"]
    yield _visible(f"== {_place(rollout)}")
    yield _visible(", ".join(facts))
    resets = {turn.get("context_start") for turn in rollout["turns"]} - {0}
    for position, message in enumerate(rollout["messages"]):
        if position in resets:
            yield "-- a new conversation"
        yield _visible(f"{message['role']}:")
        yield from _quoted(text_of(message), width)
    if grade["detail"]:  # which may quote the reply
        yield "grader:"
        yield from _quoted(grade["detail"], width)
    raised = [each for turn in rollout["turns"] for each in _tool_exceptions(turn)]
    for traceback in dict.fromkeys(each.get("traceback") for each in (*raised, grade)):
        if traceback:
            yield "traceback:"
            yield from _quoted(str(traceback).rstrip(), width)


def _tool_exceptions(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """An environment may have put something else under this key."""
    listed = turn.get("info", {}).get("tool_exceptions")
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def tally_lines(tally: Tally, width: int) -> Iterator[str]:
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in tally.changes.most_common())
    changed = f"{tally.changes.total():,} changed ({kinds})" if kinds else "none changed"
    yield f"Graded {counted(tally.graded, 'rollout')} again: {changed}"
    if tally.paired:
        old, new = tally.old_total / tally.paired, tally.new_total / tally.paired
        yield (
            f"Mean reward {old:.3f} -> {new:.3f} ({new - old:+.3f}), "
            f"over the {tally.paired:,} with a reward both times"
        )
    for reason, count in tally.skipped.most_common():
        yield f"Skipped {count:,}: {reason}"
    if tally.failures:
        yield f"{tally.failures:,} now fail, and score lowest. The first cause:"
        yield from _quoted(tally.first_failure, width)
    if tally.errors:
        yield f"{tally.errors:,} now get no reward. The first cause:"
        yield from _quoted(tally.first_error, width)
    if tally.largest:
        yield "The largest changes:"
    for each in tally.largest:
        rewards = f"{number(each.old.reward)} -> {number(each.new.reward if each.new else None)}"
        yield _visible(f"  {rewards}  {_place(asdict(each))}")


def _place(rollout: dict[str, Any]) -> str:
    source = f"evaluation {rollout['set']}" if rollout["set"] else f"stage {rollout['stage']}"
    return (
        f"{source}, step {rollout['step']}, task {rollout['task_id']}, sample {rollout['sample']}"
    )


def _quoted(text: str, width: int) -> Iterator[str]:
    """Long lines are broken here, since the terminal would go on without the bar."""
    room = max(2, width - len(BAR))
    for line in text.split("\n"):
        row, used = "", 0
        for character in _visible(line.expandtabs(4)):
            # Terminals disagree on a variation selector, so it counts as the most it can add.
            cells = 1 if character.isascii() else max(cell_len(character), character == "\ufe0f")
            if used + cells > room:
                yield BAR + row
                row, used = "", 0
            row, used = row + character, used + cells
        yield BAR + row


def _visible(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(
        ascii(each)[1:-1] if unicodedata.category(each) in UNSAFE_CATEGORIES else each
        for each in text
    )
