"""The commands that turn run folders into reports."""

import typer

from orchestrator.cli.exits import exit_codes
from orchestrator.cli.options import RunPath
from orchestrator.cli.sweeping import show_sweep
from orchestrator.cli.terminal import say

commands = typer.Typer()


@commands.command()
@exit_codes()
def report(run: RunPath) -> None:
    """Write the summary and reports of a run or sweep anew, even of a live or killed one."""
    from orchestrator.execution.failures import explaining_writes
    from orchestrator.reporting.sweeps import write_sweep_reports
    from orchestrator.reporting.wording import finding_line, result_lines, status_line
    from orchestrator.reporting.writing import rebuild_reports
    from orchestrator.store.run_folder import RunFolder
    from orchestrator.store.sweep_folder import SweepFolder

    if sweep := SweepFolder.find(run):
        with explaining_writes(sweep.path):
            show_sweep(write_sweep_reports(sweep), sweep.page)
        return
    folder = RunFolder.open(run)
    summary = rebuild_reports(folder)
    if summary["status"] != "succeeded":
        say(f"{status_line(summary)}. {summary['error'] or ''}".rstrip())
    for line in (*result_lines(summary), *map(finding_line, summary["findings"])):
        say(line)
    say(f"Report: {folder.page}")
