"""The commands that launch, resume, evaluate, sample from and serve a model."""

import json
import shlex
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import (
    ApiKeyEnv,
    ConfigPath,
    Detach,
    Host,
    Overrides,
    Port,
    RunDir,
    RunPath,
    Vars,
    with_vars,
)
from orchestrator.cli.output import GATE_FAILED, exit_codes, say
from orchestrator.config.files import STANDARD_INPUT, ConfigFile, DictConfig
from orchestrator.config.section import RowFile
from orchestrator.errors import InputError

if TYPE_CHECKING:
    from orchestrator.launch.run import OpenRun


commands = typer.Typer()

OtherModel = Annotated[
    str | None, typer.Option(help="A hub id, or the folder of a model, adapter or checkpoint.")
]


@commands.command()
@exit_codes()
def launch(
    config: ConfigPath,
    overrides: Overrides = None,
    variables: Vars = None,
    run_dir: RunDir = None,
    detach: Detach = False,
) -> None:
    """Train a model and report whether it got better."""
    overrides = with_vars(overrides, variables)
    execute(_new_run("launch", read_source(config), overrides, run_dir), detach)


@commands.command()
@exit_codes()
def resume(
    run: RunPath,
    overrides: Overrides = None,
    force: Annotated[
        bool, typer.Option("--force", help="Continue even if the config or data has changed.")
    ] = False,
    detach: Detach = False,
    lock_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
    parent: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Continue a run from its newest checkpoint. To extend it, --set more steps or epochs."""
    from orchestrator.launch.resume import inherited_run, reopened_run
    from orchestrator.runtime.shutdown import exit_with_parent

    if parent:
        exit_with_parent(parent)
    if lock_fd:
        execute(inherited_run(run, lock_fd), in_background=False)
    else:
        execute(reopened_run(run, overrides or (), force, until_preflight=True), detach)


@commands.command("eval")
@exit_codes()
def evaluate(
    config: ConfigPath,
    model: OtherModel = None,
    overrides: Overrides = None,
    variables: Vars = None,
    run_dir: RunDir = None,
    detach: Detach = False,
) -> None:
    """Evaluate a model on held-out tasks, without training."""
    overrides = [*with_vars(overrides, variables), *_model_overrides(model)]
    execute(_new_run("eval", read_source(config), overrides, run_dir), detach)


@commands.command()
@exit_codes()
def generate(
    config: ConfigPath,
    out: Annotated[Path, typer.Option("-o", "--out", help="A new JSON Lines file.")],
    rows: Annotated[
        RowFile | None,
        typer.Option(
            help="What to write: the best replies, preference pairs, or the tasks with their pass "
            "rates. Default: replies, unless a gap or a pass rate is given."
        ),
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option("-n", "--samples", help="Replies to each task. Default: rollout.group_size."),
    ] = None,
    tasks: Annotated[
        int | None, typer.Option(help="The most tasks to take from each environment.")
    ] = None,
    keep: Annotated[
        int | None, typer.Option(help="The most replies to keep for a task. Default: 1.")
    ] = None,
    min_reward: Annotated[
        float | None, typer.Option(help="The reward of a pass. Default: the graders decide.")
    ] = None,
    keep_cut_off: Annotated[
        bool, typer.Option("--keep-cut-off", help="Allow replies that reached a limit.")
    ] = False,
    min_gap: Annotated[
        float | None, typer.Option(help="The least by which a pair's rewards must differ.")
    ] = None,
    min_pass_rate: Annotated[
        float | None, typer.Option(help="Leave out the tasks with a lower pass rate.")
    ] = None,
    max_pass_rate: Annotated[
        float | None, typer.Option(help="Leave out the tasks with a higher pass rate.")
    ] = None,
    stage: Annotated[
        str | None,
        typer.Option(help="Which of the config's `generate` stages. Default: the first."),
    ] = None,
    model: OtherModel = None,
    overrides: Overrides = None,
    variables: Vars = None,
    run_dir: RunDir = None,
    detach: Detach = False,
) -> None:
    """Sample and grade replies to the training tasks, and write the best as rows."""
    from orchestrator.launch.generate import generation_overrides
    from orchestrator.stages.generate import output_problem

    if problem := output_problem(out):
        raise InputError(problem)
    if rows is None and (min_pass_rate, max_pass_rate) != (None, None):
        rows = RowFile.TASKS
    elif rows is None and min_gap is not None:
        rows = RowFile.PAIRS
    keys = {
        "output": str(out),
        "output_rows": rows and rows.value,
        "samples": samples,
        "tasks": tasks,
        "keep": keep,
        "min_reward": min_reward,
        "keep_cut_off": keep_cut_off or None,
        "min_gap": min_gap,
        "min_pass_rate": min_pass_rate,
        "max_pass_rate": max_pass_rate,
    }
    source = read_source(config)
    overrides = generation_overrides(source, with_vars(overrides, variables), stage, keys, model)
    execute(_new_run("launch", source, [*overrides, *_model_overrides(model)], run_dir), detach)
    if not detach:
        say(f"Rows: {out}")


@commands.command()
@exit_codes()
def demos(
    config: ConfigPath,
    out: Annotated[Path, typer.Option("-o", "--out", help="A new JSON Lines file.")],
    count: Annotated[int, typer.Option("-n", min=1, help="How many games.")] = 200,
    environment: Annotated[
        str | None, typer.Option(help="Which game. Default: all, mixed by weight.")
    ] = None,
    overrides: Overrides = None,
    variables: Vars = None,
) -> None:
    """Write solved games of `wordle` or `sokoban` as SFT data."""
    from orchestrator.config.run import GradingConfig
    from orchestrator.environments.demonstrations import write_demos
    from orchestrator.validation.runner import load_as

    loaded = load_as(GradingConfig, config, with_vars(overrides, variables))
    write_demos(loaded, out, count, environment)
    say(out)


@commands.command("batch-job", hidden=True)
@exit_codes()
def batch_job(run: RunPath, failure: Annotated[str | None, typer.Option()] = None) -> None:
    """Run one SLURM batch job. The batch script calls this on its node."""
    from orchestrator.cli.progress import showing_progress
    from orchestrator.launch.slurm.job import BatchJob

    with showing_progress() as progress:
        if failure:
            BatchJob(run).fail(failure)
        else:
            BatchJob(run).run(progress)


def _model_overrides(model: str | None) -> list[str]:
    named = f"model.base={json.dumps(model, ensure_ascii=False)}"
    return [] if model is None else [named, "model.revision="]


def read_source(path: Path) -> Path | ConfigFile:
    return DictConfig(sys.stdin.buffer.read().decode()) if path == STANDARD_INPUT else path


def _new_run(
    command: str, source: Path | ConfigFile, overrides: list[str], run_dir: Path | None
) -> AbstractContextManager["OpenRun"]:
    from orchestrator.launch.run import new_run
    from orchestrator.validation.runner import plan_or_raise, validate_config

    path = source if isinstance(source, Path) else STANDARD_INPUT
    verdict = validate_config(source, overrides, command)
    config, plan = plan_or_raise(verdict)
    assert verdict.draft
    return new_run(config, path, plan, run_dir, verdict.draft.document.paths)


def execute(opening: AbstractContextManager["OpenRun"], in_background: bool) -> None:
    from orchestrator.cli.progress import showing_progress
    from orchestrator.launch.control import start_in_background, wait_for_preflight
    from orchestrator.launch.run import execute_run
    from orchestrator.launch.slurm.monitor import follow_run
    from orchestrator.launch.slurm.submit import submit_run
    from orchestrator.reporting.text import result_lines
    from orchestrator.store.log import LogReader

    summary = None
    with showing_progress() as progress, opening as run:
        has_jobs = not (run.is_done or run.has_only_pushes_left)
        if run.config.compute.executor == "slurm" and has_jobs:
            lines = LogReader(run.folder.log, from_its_end=True)
            submit_run(run)
            run.folder.lock.release()
            summary = None if in_background else follow_run(run, lines, progress)
        elif in_background and not run.is_done:
            process = start_in_background(run.folder)
            if run.rollback:
                wait_for_preflight(process, run.rollback)
        else:
            summary = execute_run(run, progress)
    if summary is None:
        say(run.folder.path)
        say(f"Next: rlrun logs --follow {shlex.quote(str(run.folder.path))}", err=True)
        return
    report = run.folder.page if run.folder.page.exists() else run.folder.report
    for line in (*result_lines(summary), f"Report: {report}"):
        say(line)
    if summary["gate"] and not summary["gate"]["passed"]:
        raise typer.Exit(GATE_FAILED)


@commands.command()
@exit_codes()
def serve(
    source: Annotated[
        str, typer.Argument(help="A config, a run folder, a model's folder or a hub id.")
    ],
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key_env: ApiKeyEnv = None,
    allow_updates: Annotated[
        bool,
        typer.Option("--allow-updates", help="Let clients, such as a run, replace the weights."),
    ] = False,
    overrides: Overrides = None,
    variables: Vars = None,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs. It prints the base URL once it is ready."""
    from orchestrator.cli.progress import showing_log
    from orchestrator.runtime.signals import run_async
    from orchestrator.serving import serve as serving
    from orchestrator.validation.runner import config_errors

    served = serving.read_serve_target(source, with_vars(overrides, variables), config_errors)
    with showing_log():
        run_async(serving.serve(served, host, port, api_key_env, allow_updates, on_ready=say))
