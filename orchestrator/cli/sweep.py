"""`rlrun sweep` and `rlrun compare`."""

import json
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator.cli.options import ConfigPath, Overrides, Vars, with_vars
from orchestrator.cli.output import (
    GATE_FAILED,
    RUN_FAILED,
    columns,
    exit_codes,
    say,
    show_diagnostics,
)
from orchestrator.config.sweep import METRICS, Objective
from orchestrator.wording import counted, size

commands = typer.Typer()

MAX_ROWS = 20


class TableFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"
    HTML = "html"


@commands.command()
@exit_codes()
def sweep(
    config: ConfigPath,
    overrides: Overrides = None,
    variables: Vars = None,
    run_dir: Annotated[
        Path | None,
        typer.Option(
            help="The sweep's folder, which is resumed if it exists. Default: a new one in runs/."
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the trials.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Run a config's [sweep], and rank the settings."""
    if dry_run:
        show_sweep_plan(config, with_vars(overrides, variables), as_json)
    else:
        _run_sweep(config, with_vars(overrides, variables), run_dir, as_json)


def show_sweep_plan(config: Path, overrides: list[str], as_json: bool) -> None:
    from orchestrator.sweeps.preparation import prepare_sweep

    prepared = prepare_sweep(config, overrides, "plan")
    trials, budget = prepared.known_trials(), prepared.budget()
    if as_json:
        listed = [{"name": trial.name, "overrides": trial.overrides} for trial in trials]
        typer.echo(json.dumps({"trials": listed, "budget": budget}, indent=2))
    else:
        say("\n".join(f"  {trial.name}" for trial in trials))
        search = prepared.sweep.config.search
        if search and search.method == "tpe" and (rest := search.trials - search.random_trials) > 0:
            say(f"  and {counted(rest, 'more setting')}, which depend on the results")
        say("\n".join(_budget_lines(budget)))
    show_diagnostics(prepared.diagnostics, err=as_json)


def _run_sweep(config: Path, overrides: list[str], run_dir: Path | None, as_json: bool) -> None:
    from orchestrator.cli.progress import showing_log
    from orchestrator.config.graders import graders_named_as_in
    from orchestrator.sweeps.preparation import prepare_sweep
    from orchestrator.sweeps.runner import run_sweep
    from orchestrator.sweeps.trial_folders import first_trial_settings

    with graders_named_as_in(first_trial_settings(run_dir) if run_dir else {}):
        prepared = prepare_sweep(config, overrides, "sweep")
        show_diagnostics([d for d in prepared.diagnostics if d.severity != "note"], err=True)
        say("\n".join(_budget_lines(prepared.budget())), err=True)
        with showing_log():
            folder, summary = run_sweep(prepared, run_dir)
    if as_json:
        typer.echo(json.dumps(summary, indent=2))
    else:
        show_sweep(summary, folder.page)
    if summary["status"] != "succeeded" or not summary["best"]:
        raise typer.Exit(RUN_FAILED)
    if not summary["best"]["gate_passed"]:
        raise typer.Exit(GATE_FAILED)


def show_sweep(summary: dict[str, Any], page: Path) -> None:
    from orchestrator.reporting.comparison_text import comparison_table, control_table, sweep_lines

    rows = summary["ranking"][:MAX_ROWS]
    tables = (comparison_table(rows), control_table(rows)) if rows else ()
    ranking = [line for table in tables if table for line in (*columns(table), "")]
    say("\n".join([*ranking, *sweep_lines(summary), f"Report: {page}"]))


def _budget_lines(budget: dict[str, Any]) -> Iterator[str]:
    from orchestrator.cli.plans import figure

    threads = budget["threads_each"]
    how = f"with {counted(threads, 'thread')} each" if threads else "as far as SLURM has room"
    yield f"{counted(budget['trials'], 'trial')}, {budget['at_once']} at once {how}"
    if budget["optimizer_steps"] != 0:
        yield (
            f"Training: {figure(budget['training_rollouts'], 'rollout')}, at most "
            f"{figure(budget['max_completion_tokens'], 'sampled token')}, "
            f"{figure(budget['optimizer_steps'], 'optimiser step')}"
        )
    if budget["generated_rollouts"] != 0:
        yield f"Generation: {figure(budget['generated_rollouts'], 'rollout')}"
    yield f"Evaluation: {figure(budget['evaluation_rollouts'], 'rollout')}"
    if budget["shared_jobs"]:
        yield f"Shared: {counted(budget['shared_jobs'], 'job')} of those will be copied, not run"
    if budget["disk_bytes"] and budget["peak_memory_bytes"]:
        peak = size(budget["peak_memory_bytes"])
        yield f"Disk: about {size(budget['disk_bytes'])}. Memory: up to about {peak} for each trial"


@commands.command()
@exit_codes()
def compare(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Runs or sweeps, the baseline first.")
    ],
    set_name: Annotated[
        str | None,
        typer.Option(
            "--on", metavar="SET", help="The evaluation set. Default: the baseline's first."
        ),
    ] = None,
    metric: Annotated[
        str,
        typer.Option(
            metavar="NAME", help=f"{', '.join(METRICS)}, a grader's name, or a stage's figure."
        ),
    ] = "mean_reward",
    form: Annotated[
        TableFormat, typer.Option("--format", help="How to print it.")
    ] = TableFormat.TEXT,
    as_json: Annotated[bool, typer.Option("--json", help="Short for --format json.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Short for --format csv.")] = False,
) -> None:
    """Compare runs with the first one. Each is better, worse, mixed or unclear."""
    from orchestrator.reporting import comparison_text as text
    from orchestrator.reporting.comparison import compare_runs

    objective = Objective(set=set_name or None, metric=metric or "mean_reward")
    comparison, settings = compare_runs(runs, objective)
    rows = comparison["settings"]
    form = TableFormat.JSON if as_json else TableFormat.CSV if as_csv else form
    if form is TableFormat.JSON:
        typer.echo(json.dumps(comparison, indent=2))
    elif form is TableFormat.CSV:
        typer.echo(text.to_csv(rows), nl=False)
    elif form is TableFormat.HTML:
        from orchestrator.reporting.html.comparison import render_comparison_page

        typer.echo(render_comparison_page(comparison, settings))
    else:
        keys = [
            (key, *(text.format_setting(row["overrides"][key]) for row in rows))
            for key in rows[0]["overrides"]
        ]
        differing = [*columns([("DIFFERS IN", *(row["name"] for row in rows)), *keys]), ""]
        lines = [*columns(text.comparison_table(rows)), "", *differing * bool(keys)]
        say("\n".join([*lines, *text.comparison_lines(comparison)]))
