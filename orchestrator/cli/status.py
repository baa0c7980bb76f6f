"""The commands that show, report on, export from and stop a run."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator.cli.options import RunPath
from orchestrator.cli.output import columns, exit_codes, say
from orchestrator.cli.sweep import show_sweep
from orchestrator.reporting.text import (
    collapse_words,
    gate_line,
    measure_name,
    number,
    score_line,
    verdict_lines,
)
from orchestrator.runtime.signals import STOP_DEADLINE_S
from orchestrator.wording import counted

KILLED = (
    "its process ended without a record, as after kill -9, a reboot or the kernel running out of "
    "memory (for that, lower training.micro_batch_tokens or rollout.concurrency)"
)
NEXT_LINE = "\n" + " " * 14
Status = dict[str, Any]


def status_lines(run: Status) -> Iterator[str]:
    job = f" in {run['job']}" if run["job"] else ""
    yield f"{run['name']}: {run['status']}{job}"
    has_ended = run["status"] not in ("queued", "running")  # a requeued run records an end too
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
        "to resume": can_resume and f"rlrun resume {shlex.quote(run['path'])}",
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
    """Formats the verdict with a brief list of its exceptions."""
    if not (verdict := run.get("verdict")):
        return "control" if run.get("control") else "-"
    worse = run["verdict_details"]["worse"] if verdict == "mixed" else []
    notes = [f"{measure_name(each)} got worse" for each in worse]
    notes += run["verdict_details"]["qualifiers"]
    notes += filter(None, [collapse_words(run["verdict_details"])])
    if errors := sum(each["errors"] for each in run["improvements"]):
        notes.append(f"{counted(errors, 'rollout')} unscored")
    if failures := sum(each["failures"][-1] for each in run["improvements"]):
        notes.append(f"{failures:,} failed")
    if overlap := sum(each["overlap"] for each in run["improvements"]):
        notes.append(f"{counted(overlap, 'task')} also trained on")
    label = "control: " * bool(run["control"]) + str(verdict)
    return f"{label} ({'; '.join(notes)})" if notes else label


def _steps(run: Status) -> str:
    return "" if run.get("steps", 0) == 0 else f"{run['step']}/{run['steps'] or '?'}"


commands = typer.Typer()


@commands.command()
@exit_codes()
def status(
    run: Annotated[
        Path | None,
        typer.Argument(metavar="[RUN]", help="A run, or a folder of runs. Default: runs/."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Show the status of one run, or a table of several."""
    from orchestrator.reporting.summary import run_status, statuses_under
    from orchestrator.store.layout import RUN_FILE, RUNS
    from orchestrator.store.run_folder import RunFolder

    is_parent = run is None or (run.is_dir() and not (run / RUN_FILE).exists())
    rows = statuses_under(run or RUNS) if is_parent else []
    found = run_status(RunFolder.open(run)) if run and not is_parent else None
    if as_json:
        typer.echo(json.dumps(found or rows, indent=2))
    elif found or rows:
        say("\n".join(status_lines(found) if found else table_lines(rows)))
    else:
        say(f"There are no runs in {run or RUNS}/", err=True)


@commands.command()
@exit_codes()
def logs(
    run: RunPath,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")
    ] = False,
) -> None:
    """Print a run's log."""
    from orchestrator.reporting.summary import run_status
    from orchestrator.store.log import log_lines
    from orchestrator.store.run_folder import RunFolder

    folder = RunFolder.open(run)
    for line in log_lines(folder, follow):
        say(line)
    if folder.run().get("slurm"):  # the log knows nothing of the queue, or of a job's sudden end
        found = run_status(folder)
        if words := found["slurm"] or found["error"]:
            say(words, err=True)


@commands.command()
@exit_codes()
def stop(
    run: RunPath,
    now: Annotated[bool, typer.Option("--now", help="Kill it, without a checkpoint.")] = False,
    timeout: Annotated[
        float, typer.Option(min=0, help="Seconds to wait for it to stop.")
    ] = STOP_DEADLINE_S,
) -> None:
    """Make a run save a checkpoint and end. It can be resumed."""
    from orchestrator.launch import control
    from orchestrator.store.run_folder import RunFolder
    from orchestrator.store.sweep_folder import SweepFolder

    folder = SweepFolder.find(run) or RunFolder.open(run)
    outcome = "has ended" if control.stop_run(folder, timeout, now) else "was not running"
    say(f"{folder.path} {outcome}; its status is {folder.status()}")


@commands.command("export-rollouts")
@exit_codes()
def export_rollouts(
    run: RunPath,
    out: Annotated[
        Path | None, typer.Option("-o", "--out", help="A new file. Default: stdout.")
    ] = None,
    min_reward: Annotated[
        float | None, typer.Option(help="The lowest reward to keep. Default: the run's highest.")
    ] = None,
    per_task: Annotated[int, typer.Option(min=1, help="The most replies to keep per task.")] = 1,
    stage: Annotated[str | None, typer.Option(help="Only this stage. Default: all.")] = None,
    eval_set: Annotated[
        str | None,
        typer.Option("--eval", metavar="SET", help="Only this set, of a run that only evaluates."),
    ] = None,
) -> None:
    """Write the best rollouts of a training run or of an evaluation as SFT data."""
    from orchestrator.reporting.rollouts import best_rollouts
    from orchestrator.store.image_paths import rollout_with_paths, write_rows_with_images
    from orchestrator.store.run_folder import RunFolder

    rows = best_rollouts(RunFolder.open(run), stage, min_reward, per_task, eval_set)
    if out:
        write_rows_with_images(out, rows)
    else:
        typer.echo("\n".join(json.dumps(rollout_with_paths(row)) for row in rows))
    say(f"{counted(len(rows), 'row')}, with a reward of {rows[-1]['reward']:g} or more", err=True)


@commands.command()
@exit_codes()
def report(run: RunPath) -> None:
    """Rebuild the reports of a run or sweep. It may be live or killed."""
    from orchestrator.reporting.sweeps import write_sweep_reports
    from orchestrator.reporting.text import finding_line, result_lines, status_line
    from orchestrator.reporting.writer import rebuild_reports
    from orchestrator.store.files import explaining_write_errors
    from orchestrator.store.run_folder import RunFolder
    from orchestrator.store.sweep_folder import SweepFolder

    if sweep := SweepFolder.find(run):
        with explaining_write_errors(sweep.path):
            show_sweep(write_sweep_reports(sweep), sweep.page)
        return
    folder = RunFolder.open(run)
    summary = rebuild_reports(folder)
    if summary["status"] != "succeeded":
        say(f"{status_line(summary)}. {summary['error'] or ''}".rstrip())
    for line in (*result_lines(summary), *map(finding_line, summary["findings"])):
        say(line)
    say(f"Report: {folder.page}")
