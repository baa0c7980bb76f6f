"""Submits a run, as a chain of batch jobs."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path

from orchestrator.config.directives import Directive
from orchestrator.config.run import Config
from orchestrator.errors import InputError
from orchestrator.execution.failures import explaining_writes
from orchestrator.execution.launch import Run, record_failure
from orchestrator.execution.slurm.downloads import download
from orchestrator.execution.slurm.following import is_hang_up, stop_patiently
from orchestrator.execution.slurm.requests import Part, parts_of
from orchestrator.execution.slurm.sbatch import Submission, record_jobs, within_nodes
from orchestrator.execution.slurm.script import render_script
from orchestrator.jobs.outputs import is_finished
from orchestrator.planning.plan import Plan
from orchestrator.plugins import frozen_plugins
from orchestrator.processes.signals import uninterrupted
from orchestrator.processes.supervision import supervised
from orchestrator.progress import Progress
from orchestrator.store.layout import RUNS

log = logging.getLogger(__name__)


def submit(run: Run) -> None:
    """The caller holds the folder's lock."""
    folder, downloads = run.folder, dict[str, Path]()
    log.info("run folder: %s", folder.path)
    try:
        download(run.config, downloads)
        parts = [replace(each, request=within_nodes(each.request)) for each in parts_left(run)]
        # With `setup`, a job has modules or variables that the user's code may need.
        if run.is_forced and not any(part.request.setup for part in parts):
            _check_here(run)
    except (Exception, KeyboardInterrupt) as error:
        _give_up(run, error)
        raise
    folder.require_no_jobs()  # from a machine that our lock does not reach
    try:
        with uninterrupted(), explaining_writes(folder.path):
            _submit_chain(run, parts, list(downloads.values()))
    except Exception as error:
        _give_up(run, error)
        raise
    except KeyboardInterrupt as stop:
        if not is_hang_up(stop):
            stop_patiently([folder])
        raise


def _check_here(run: Run) -> None:
    """Preflight runs on a node, perhaps hours from now. What can be refused at once, is."""
    with supervised(run.config.compute, Progress()), frozen_plugins():
        from orchestrator.execution.local import check_before_submitting  # imports torch

        try:
            check_before_submitting(run.config, run.plan, run.folder)
        except InputError as error:
            raise InputError(
                f"{error}\nThis was checked on the login node. If only a compute node can run your "
                "code, give compute.slurm.setup a command, such as `true`"
            ) from None


def _submit_chain(run: Run, parts: list[Part], downloads: list[Path]) -> None:
    folder, jobs = run.folder, []
    with Submission(run.config.name, folder.batch_jobs, [folder.config]) as submission:
        for part in parts:
            script = render_script(part.request, [run.config], [folder.path], downloads)
            after = [Directive("dependency", f"afterok:{job}") for job in submission.ids[-1:]]
            submission.add(part, script, *after)
            jobs.append(submission.entry(part, folder))
        record_jobs(folder, jobs)
    for job in jobs:
        log.info("%s: submitted as SLURM job %s", job["stage"], job["id"])


def _give_up(run: Run, cause: BaseException) -> None:
    if run.is_new and isinstance(cause, InputError):
        run.folder.discard()
    elif run.retreat:
        run.retreat.take()
    else:
        record_failure(run.folder, cause)


def parts_left(run: Run) -> list[Part]:
    """The last one also writes the report, so it is never left out."""

    def is_done(part: Part) -> bool:
        return all(is_finished(job, run.plan, run.folder) for job in part.jobs)

    *earlier, last = parts_of(run.config, run.plan)
    return [*dropwhile(is_done, earlier), last]


def scripts_of(config: Config, plan: Plan) -> Iterator[str]:
    """As they would be submitted, but for the folder's name and the hub's cache."""
    if config.compute.executor != "slurm":
        raise InputError('--script shows SLURM\'s scripts; set compute.executor = "slurm"')
    for part in parts_of(config, plan):
        script = render_script(part.request, [config], [(RUNS / "RUN").absolute()], ())
        yield f"{script}# End of the script for {', '.join(job.name for job in part.jobs)}.\n"
