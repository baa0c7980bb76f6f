"""The state of runs as text."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.cli.terminal import columns
from orchestrator.reporting.wording import (
    gate_line,
    measure_name,
    number,
    score_line,
    verdict_lines,
)
from orchestrator.wording import counted

KILLED = (
    "its process ended without a word, as after kill -9, a reboot or the kernel running out of "
    "memory (for that, lower training.micro_batch_tokens or rollout.concurrency)"
)
NEXT_LINE = "\n" + " " * 14
Status = dict[str, Any]


def detail_lines(run: Status) -> Iterator[str]:
    job = f" in {run['job']}" if run["job"] else ""
    yield f"{run['name']}: {run['status']}{job}"
    has_ended = run["status"] not in ("queued", "running")  # a requeued run has said that it had
    can_resume = has_ended and run["status"] != "succeeded"
    facts = {
        "folder": run["path"],
        "process": run["pid"] and f"{run['pid']} on {run['host']}",
        "SLURM": run["slurm"],
        "started": run["started_at"],
        "ended": has_ended and run["finished_at"],
        "steps": _steps(run),
        "reward": run["reward_mean"] is not None and f"{run['reward_mean']:.3f} in the last step",
        "evaluation": run["evaluation"] and score_line(run["evaluation"]),
        "result": NEXT_LINE.join(verdict_lines(run)),
        "gate": NEXT_LINE.join(map(gate_line, run["gates"])),
        "checkpoint": run["checkpoint"],
        "cause": has_ended and (run["error"] or (run["status"] == "killed" and KILLED)),
        "note": run["refusal"] and f"the last resume was refused: {run['refusal']}",
        "to go on": can_resume and f"rlrun resume {shlex.quote(run['path'])}",
    }
    yield from (f"  {label:12}{value}" for label, value in facts.items() if value)


def table_lines(runs: list[Status]) -> list[str]:
    heading = ("RUN", "STATUS", "JOB", "STEPS", "REWARD", "CHANGE", "STARTED", "VERDICT")
    return columns([heading, *map(_cells, runs)])


def _cells(run: Status) -> tuple[str, ...]:
    return (
        run["path"].removeprefix(f"{Path.cwd()}/"),
        "failed its gate" if run.get("gate") and not run["gate"]["passed"] else run["status"],
        run.get("job") or "-",
        _steps(run) or "-",
        number(run.get("reward_mean")),
        number((run.get("improvement") or {}).get("delta"), "+.3f"),
        run.get("started_at", "-"),
        _verdict(run),
    )


def _verdict(run: Status) -> str:
    """With its exceptions in brief."""
    if not (verdict := run.get("verdict")):
        return "-"
    worse = run["verdict_details"]["worse"] if verdict == "mixed" else []
    notes = [f"{measure_name(each)} got worse" for each in worse]
    if errors := sum(each["errors"] for each in run["improvements"]):
        notes.append(f"{counted(errors, 'rollout')} unscored")
    if failures := sum(each["failures"][-1] for each in run["improvements"]):
        notes.append(f"{failures:,} failed")
    if overlap := sum(each["overlap"] for each in run["improvements"]):
        notes.append(f"{counted(overlap, 'task')} also trained on")
    return f"{verdict} ({'; '.join(notes)})" if notes else str(verdict)


def _steps(run: Status) -> str:
    return "" if run.get("steps", 0) == 0 else f"{run['step']}/{run['steps'] or '?'}"
