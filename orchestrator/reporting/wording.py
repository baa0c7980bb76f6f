"""Results in words, alike in the terminal and in the report."""

from collections.abc import Sequence
from typing import Any

from orchestrator.wording import counted


def number(value: float | None, spec: str = ".3f") -> str:
    return "-" if value is None else format(value, spec)


def interval(ci95: Sequence[float] | None, spec: str = ".3f") -> str:
    return f"{ci95[0]:{spec}} to {ci95[1]:{spec}}" if ci95 else "unknown"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def status_line(summary: dict[str, Any]) -> str:
    state = {
        "succeeded": "finished",
        "failed": "failed",
        "interrupted": "was interrupted",
        "killed": "was killed",
        "queued": "is queued,",
        "running": "is still going,",
    }[summary["status"]]
    return f"The run {state} after {counted(summary['steps'], 'training step')}"


def finding_line(finding: dict[str, Any]) -> str:
    return f"{finding['title']}. {finding['evidence']} {finding['advice']}"


def score_line(score: dict[str, Any]) -> str:
    line = (
        f"{score['set']} at step {score['step']}: mean reward {number(score['mean_reward'])} "
        f"(95% interval {interval(score['ci95'])}, {counted(score['n'], 'task')})"
    )
    if rates := score.get("pass_at_k"):
        k = max(rates, key=int)
        line += f", avg@{score['samples']} {number(score['avg_at_k'])}, pass@{k} {rates[k]:.3f}"
    if score["errors"]:
        line += f"; {score['errors']} rollouts got no reward and are left out"
    return line


def verdict(ci95: Sequence[float] | None) -> str:
    low, high = ci95 or (0, 0)
    return "Better" if low > 0 else "Worse" if high < 0 else "No clear change"


def improvement_line(change: dict[str, Any]) -> str:
    return (
        f"{verdict(change['ci95'])} on {change['set']}: "
        f"{change['before']:.3f} at step {change['from_step']}, "
        f"{change['after']:.3f} at step {change['to_step']}, a change of {change['delta']:+.3f} "
        f"(95% interval {interval(change['ci95'], '+.3f')}, {change['n']} held-out tasks)"
    )


def stage_lines(stage: dict[str, Any], with_gains: bool = True) -> list[str]:
    lines = [improvement_line(change) for change in stage["improvements"] if with_gains]
    if loss := stage["validation_loss"]:
        lines.append(f"Validation loss {loss['before']:.3f} before, {loss['after']:.3f} after")
    return [f"Stage {stage['name']}: {line}" for line in lines]


def result_lines(summary: dict[str, Any]) -> list[str]:
    return [
        *map(improvement_line, summary["improvements"]),
        *detail_lines(summary, with_gains=True),
        *map(gate_line, summary["gates"]),
    ]


def detail_lines(summary: dict[str, Any], with_gains: bool) -> list[str]:
    """The sets that have no change to show, then the stages. A lone stage's gain is the run's."""
    changed = {change["set"] for change in summary["improvements"]}
    lines = [score_line(each) for each in summary["evaluations"] if each["set"] not in changed]
    trained = [stage for stage in summary["stages"] if stage["steps"]]
    for stage in trained:
        lines += stage_lines(stage, with_gains and len(trained) > 1)
    return lines


def gate_line(gate: dict[str, Any]) -> str:
    outcome = "passed" if gate["passed"] else f"failed: {'; '.join(gate['failures'])}"
    owner = f" of stage {gate['stage']}" if "stage" in gate else ""
    return f"The gate{owner} on {gate['set']} {outcome}"
