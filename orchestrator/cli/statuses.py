"""The state of runs as text."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.cli.terminal import columns
from orchestrator.reporting.wording import improvement_line, number, score_line

KILLED = (
    "its process ended without a word, as after kill -9, a reboot or the kernel running out of "
    "memory (for that, lower training.micro_batch_tokens or rollout.concurrency)"
)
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
        "result": run["improvement"] and improvement_line(run["improvement"]),
        "gate": run["gate"] and ("; ".join(run["gate"]["failures"]) or "passed"),
        "checkpoint": run["checkpoint"],
        "cause": has_ended and (run["error"] or (run["status"] == "killed" and KILLED)),
        "to go on": can_resume and f"rlrun resume {shlex.quote(run['path'])}",
    }
    yield from (f"  {label:12}{value}" for label, value in facts.items() if value)


def table_lines(runs: list[Status]) -> list[str]:
    heading = ("RUN", "STATUS", "JOB", "STEPS", "REWARD", "CHANGE", "STARTED")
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
    )


def _steps(run: Status) -> str:
    return "" if run.get("steps", 0) == 0 else f"{run['step']}/{run['steps'] or '?'}"
