"""Submits a run as a chain of batch jobs, or the runs of a sweep as job arrays."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import dropwhile, groupby
from pathlib import Path
from typing import Any

from orchestrator.config.compute import SbatchOption
from orchestrator.config.run import Config
from orchestrator.errors import InputError
from orchestrator.launch.failures import explaining_write_errors
from orchestrator.launch.run import OpenRun, record_failure
from orchestrator.launch.slurm.downloads import download_for_nodes
from orchestrator.launch.slurm.monitor import is_hang_up, stop_gracefully
from orchestrator.launch.slurm.sbatch import Submission, capped_to_nodes, record_jobs
from orchestrator.launch.slurm.script import (
    BatchJobPlan,
    SlurmRequest,
    plan_batch_jobs,
    render_script,
)
from orchestrator.planning.plan import Plan
from orchestrator.plugins import frozen_plugins
from orchestrator.progress import Progress
from orchestrator.runtime.signals import uninterrupted
from orchestrator.runtime.watchdog import supervised
from orchestrator.stages.outputs import is_job_finished
from orchestrator.store.layout import RUNS
from orchestrator.wording import counted

log = logging.getLogger(__name__)


def submit_run(run: OpenRun) -> None:
    """The caller holds the folder's lock."""
    folder, downloads = run.folder, dict[str, Path]()
    log.info("run folder: %s", folder.path)
    try:
        download_for_nodes(run.config, downloads)
        parts = [
            replace(each, request=capped_to_nodes(each.request))
            for each in remaining_batch_jobs(run)
        ]
        # With `setup`, a job has modules or variables that the user's code may need.
        if run.is_forced and not any(part.request.setup for part in parts):
            _check_here(run)
    except (Exception, KeyboardInterrupt) as error:
        _give_up(run, error)
        raise
    folder.require_no_jobs()  # from a machine that our lock does not reach
    try:
        with uninterrupted(), explaining_write_errors(folder.path):
            _submit_chain(run, parts, list(downloads.values()))
    except Exception as error:
        _give_up(run, error)
        raise
    except KeyboardInterrupt as stop:
        if not is_hang_up(stop):
            stop_gracefully([folder])
        raise


def _check_here(run: OpenRun) -> None:
    """Preflight runs on a node, perhaps hours from now. What can be refused at once, is."""
    with supervised(run.config.compute, Progress()), frozen_plugins():
        from orchestrator.launch.local import check_before_submitting  # imports torch

        try:
            check_before_submitting(run.config, run.plan, run.folder)
        except InputError as error:
            raise InputError(
                f"{error}\nThis was checked on the login node. If only a compute node can run your "
                "code, give compute.slurm.setup a command, such as `true`"
            ) from None


def _submit_chain(run: OpenRun, parts: list[BatchJobPlan], downloads: list[Path]) -> None:
    folder, jobs = run.folder, []
    with Submission(run.config.name, folder.batch_jobs, [folder.config]) as submission:
        for part in parts:
            script = render_script(part.request, [run.config], [folder.path], downloads)
            after = [SbatchOption("dependency", f"afterok:{job}") for job in submission.ids[-1:]]
            submission.add(part, script, *after)
            jobs.append(submission.entry(part, folder))
        record_jobs(folder, jobs)
    for job in jobs:
        log.info("%s: submitted as SLURM job %s", job["stage"], job["id"])


def _give_up(run: OpenRun, cause: BaseException) -> None:
    if run.is_new and isinstance(cause, InputError):
        run.folder.discard()
    elif run.retreat:
        run.retreat.take()
    else:
        record_failure(run.folder, cause)


def remaining_batch_jobs(run: OpenRun) -> list[BatchJobPlan]:
    """The last one also writes the report, so it is never left out."""

    def is_done(part: BatchJobPlan) -> bool:
        return all(is_job_finished(job, run.plan, run.folder) for job in part.jobs)

    *earlier, last = plan_batch_jobs(run.config, run.plan)
    return [*dropwhile(is_done, earlier), last]


def batch_scripts(config: Config, plan: Plan) -> Iterator[str]:
    """As they would be submitted, but for the folder's name and the hub's cache."""
    if config.compute.executor != "slurm":
        raise InputError('--script shows SLURM\'s scripts; set compute.executor = "slurm"')
    for part in plan_batch_jobs(config, plan):
        script = render_script(part.request, [config], [(RUNS / "RUN").absolute()], ())
        yield f"{script}# End of the script for {', '.join(job.name for job in part.jobs)}.\n"


MAX_TASKS = 1000  # within SLURM's default MaxArraySize
Member = tuple[OpenRun, list[BatchJobPlan]]


def submit_arrays(name: str, runs: Sequence[OpenRun], place: Path, at_once: int | None) -> None:
    """With `at_once`, the arrays run one after another, since a limit holds only within one."""
    downloads: dict[str, Path] = {}
    for run in runs:
        download_for_nodes(run.config, downloads)
    jobs: dict[Path, list[dict[str, Any]]] = defaultdict(list)
    saved = [run.folder.config for run in runs]
    with uninterrupted(), Submission(name, place, saved) as submission:
        for members in _group_by_request(runs):
            configs, folders = [r.config for r, _ in members], [r.folder.path for r, _ in members]
            tasks = SbatchOption("array", f"0-{len(members) - 1}" + f"%{at_once}" * bool(at_once))
            for number, parts in enumerate(zip(*(own for _, own in members), strict=True)):
                request = capped_to_nodes(
                    reduce(SlurmRequest.covering, (each.request for each in parts))
                )
                script = render_script(request, configs, folders, downloads.values(), is_array=True)
                waits = ["aftercorr"] * (number > 0) + ["afterany"] * bool(at_once)
                after = ",".join(f"{kind}:{job}" for kind in waits for job in submission.ids[-1:])
                placing = [tasks, SbatchOption("dependency", after)] if after else [tasks]
                submission.add(replace(parts[0], request=request), script, *placing)
                for task, ((run, _), part) in enumerate(zip(members, parts, strict=True)):
                    jobs[run.folder.path].append(submission.entry(part, run.folder, task))
                count = counted(len(members), "run")
                log.info("submitted %s as SLURM array %s", count, submission.ids[-1])
        for run in runs:
            record_jobs(run.folder, jobs[run.folder.path])


def _group_by_request(runs: Sequence[OpenRun]) -> Iterator[list[Member]]:
    """Those that ask for the same. A task goes on to the next stage, if that asks for no other."""
    kinds: dict[tuple[SlurmRequest, ...], list[Member]] = defaultdict(list)
    for run in runs:
        stretches = groupby(remaining_batch_jobs(run), lambda part: part.request)
        parts = [reduce(BatchJobPlan.joined, stretch) for _, stretch in stretches]
        kinds[tuple(part.request for part in parts)].append((run, parts))
    for members in kinds.values():
        yield from (members[n : n + MAX_TASKS] for n in range(0, len(members), MAX_TASKS))
