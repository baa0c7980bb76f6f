"""Builds `gain_sources` and `gain_details` of a run's summary."""

import shlex
from collections.abc import Mapping
from typing import Any

from orchestrator.reporting.evaluations import History
from orchestrator.reporting.gain import MORE_ROOM, divide_change
from orchestrator.reporting.verdict import is_gain_from_cut_off_replies, more_room_change
from orchestrator.store.run_folder import RunFolder


def gain_summary(
    folder: RunFolder, histories: Mapping[str, History], improvement: dict[str, Any] | None
) -> dict[str, Any]:
    """Both are None unless the run's improvement is that of an evaluation set."""
    history = histories.get(improvement["set"]) if improvement else None
    if not history or not (divided := divide_change(first := history[0], last := history[-1])):
        return dict.fromkeys(("gain_sources", "gain_details"))
    more_room = more_room_change([history])
    is_lacking = not more_room and is_gain_from_cut_off_replies(first, last)
    details = {
        "set": first["set"],
        "tasks": divided.tasks,
        "lost_tasks": divided.lost,
        "tells_unreadable": first.get("tells_unreadable", False),
        "more_room": more_room,
        "needs_more_room": is_lacking,
        "more_room_command": _command(folder, first) if is_lacking else None,
    }
    return {"gain_sources": divided.sources, "gain_details": details}


def _command(folder: RunFolder, first: dict[str, Any]) -> str | None:
    """The command that evaluates the base model with more room, unless a stage changes the set."""
    saved = folder.settings()
    evaluation, rollout = saved.get("evaluation", {}), saved.get("rollout", {})
    named = enumerate(evaluation.get("sets", ()))
    key, table = next(
        ((f"evaluation.sets.{n}", each) for n, each in named if each["name"] == first["set"]),
        ("evaluation", evaluation),
    )
    if first["step"] or "@" in first["set"] or not (tokens := table.get("max_new_tokens")):
        return None
    words = ["rlrun", "eval", f"RUN/{folder.config.name}"]
    words += ["--set", f"{key}.max_new_tokens={MORE_ROOM * tokens}"]
    if total := rollout.get("max_total_tokens"):
        words += ["--set", f"rollout.max_total_tokens={MORE_ROOM * total}"]
    return shlex.join(words)
