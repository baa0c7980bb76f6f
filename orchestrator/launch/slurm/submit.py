"""Submits a run as a chain of batch jobs, or the runs of a sweep as job arrays."""

import logging
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import dropwhile, groupby
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from orchestrator.config.compute import SbatchOption
from orchestrator.config.run import Config
from orchestrator.errors import InputError
from orchestrator.launch.run import OpenRun, record_failure
from orchestrator.launch.slurm.downloads import download_for_nodes
from orchestrator.launch.slurm.gpu_types import find_gres_type
from orchestrator.launch.slurm.monitor import is_hang_up, stop_gracefully
from orchestrator.launch.slurm.node_sizes import room_on_nodes
from orchestrator.launch.slurm.script import (
    BatchJobPlan,
    SlurmRequest,
    log_file,
    log_pattern,
    plan_batch_jobs,
    render_script,
)
from orchestrator.planning.plan import Plan
from orchestrator.plugins import frozen_plugins
from orchestrator.progress import Progress
from orchestrator.runtime.signals import run_async, uninterrupted
from orchestrator.runtime.watchdog import supervised
from orchestrator.slurm_client import SlurmError, run_slurm_command
from orchestrator.stages.hub_push import check_pushes, planned_pushes
from orchestrator.stages.outputs import is_job_finished
from orchestrator.store import files
from orchestrator.store.files import explaining_write_errors
from orchestrator.store.layout import RUNS
from orchestrator.store.permissions import write_restricted
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import counted

log = logging.getLogger(__name__)

MAX_ARRAY_TASKS = 1000  # within SLURM's default MaxArraySize
ArrayMember = tuple[OpenRun, list[BatchJobPlan]]

JOB_ID = re.compile(r"^(?:Submitted batch job )?(\d+)(?:;\S*)?$", re.MULTILINE)


def submit_run(run: OpenRun) -> None:
    """Submits the stages that are left, each depending on the one before. The caller holds the
    folder's lock."""
    folder, downloads = run.folder, dict[str, Path]()
    log.info("run folder: %s", folder.path)
    try:
        download_for_nodes(run.config, downloads)
        batch_jobs = [
            replace(each, request=_capped_to_nodes(_with_gres_type(each.request)))
            for each in _remaining_batch_jobs(run)
        ]
        # With `setup`, a job has modules or variables that the user's code may need.
        if run.is_forced and not any(batch_job.request.setup for batch_job in batch_jobs):
            _check_on_login_node(run)
        _check_hub_access(run)
    except (Exception, KeyboardInterrupt) as error:
        _abandon(run, error)
        raise
    folder.require_no_jobs()  # another machine may have submitted it, unseen by our lock
    try:
        with uninterrupted(), explaining_write_errors(folder.path):
            _submit_chain(run, batch_jobs, list(downloads.values()))
    except Exception as error:
        _abandon(run, error)
        raise
    except KeyboardInterrupt as stop:
        if not is_hang_up(stop):
            stop_gracefully([folder])
        raise


def _check_on_login_node(run: OpenRun) -> None:
    """Runs the checks that need no compute node, since preflight may be hours away."""
    with supervised(run.config.compute, Progress()), frozen_plugins():
        from orchestrator.launch.local import check_before_submitting  # slow to import

        try:
            check_before_submitting(run.config, run.plan, run.folder)
        except InputError as error:
            raise InputError(
                f"{error}\nThis was checked on the login node. If only a compute node can run your "
                "code, give compute.slurm.setup a command, such as `true`"
            ) from None


def _check_hub_access(run: OpenRun) -> None:
    """Preflight leaves this to the login node, since a compute node may have no network."""
    if pushes := planned_pushes(run.config, run.plan):
        run_async(check_pushes(pushes))


def _submit_chain(run: OpenRun, batch_jobs: list[BatchJobPlan], downloads: list[Path]) -> None:
    folder, jobs = run.folder, []
    with _Submission(run.config.name, folder.batch_jobs, [folder.config]) as submission:
        for batch_job in batch_jobs:
            script = render_script(batch_job.request, [run.config], [folder.path], downloads)
            after = [SbatchOption("dependency", f"afterok:{job}") for job in submission.ids[-1:]]
            submission.add(batch_job, script, *after)
            jobs.append(submission.entry(batch_job, folder))
        _record_jobs(folder, jobs)
    for job in jobs:
        log.info("%s: submitted as SLURM job %s", job["stage"], job["id"])


def _abandon(run: OpenRun, cause: BaseException) -> None:
    if run.is_new and isinstance(cause, InputError):
        run.folder.discard()
    elif run.rollback:
        run.rollback.restore()
    else:
        record_failure(run.folder, cause)


def submit_arrays(name: str, runs: Sequence[OpenRun], folder: Path, at_once: int | None) -> None:
    """Submits many runs as job arrays, with their scripts and logs in `folder`. `at_once` limits
    how many run at a time. SLURM applies that to each array, so the arrays then run one after
    another."""
    downloads: dict[str, Path] = {}
    for run in runs:
        download_for_nodes(run.config, downloads)
        _check_hub_access(run)
    jobs: dict[Path, list[dict[str, Any]]] = defaultdict(list)
    saved = [run.folder.config for run in runs]
    with uninterrupted(), _Submission(name, folder, saved) as submission:
        for members in _group_by_request(runs):
            configs, folders = [r.config for r, _ in members], [r.folder.path for r, _ in members]
            tasks = SbatchOption("array", f"0-{len(members) - 1}" + f"%{at_once}" * bool(at_once))
            for number, batch_jobs in enumerate(zip(*(own for _, own in members), strict=True)):
                request = _capped_to_nodes(
                    _with_gres_type(
                        reduce(SlurmRequest.covering, (each.request for each in batch_jobs))
                    )
                )
                script = render_script(request, configs, folders, downloads.values(), is_array=True)
                conditions = ["aftercorr"] * (number > 0) + ["afterany"] * bool(at_once)
                after = ",".join(
                    f"{kind}:{job}" for kind in conditions for job in submission.ids[-1:]
                )
                scheduling = [tasks, SbatchOption("dependency", after)] if after else [tasks]
                submission.add(replace(batch_jobs[0], request=request), script, *scheduling)
                for task, ((run, _), batch_job) in enumerate(zip(members, batch_jobs, strict=True)):
                    jobs[run.folder.path].append(submission.entry(batch_job, run.folder, task))
                count = counted(len(members), "run")
                log.info("submitted %s as SLURM array %s", count, submission.ids[-1])
        for run in runs:
            _record_jobs(run.folder, jobs[run.folder.path])


def _group_by_request(runs: Sequence[OpenRun]) -> Iterator[list[ArrayMember]]:
    """Groups the runs that request the same resources. Consecutive stages of a run that request the
    same share one array task."""
    groups: dict[tuple[SlurmRequest, ...], list[ArrayMember]] = defaultdict(list)
    for run in runs:
        stretches = groupby(_remaining_batch_jobs(run), lambda batch_job: batch_job.request)
        batch_jobs = [reduce(BatchJobPlan.joined, stretch) for _, stretch in stretches]
        groups[tuple(batch_job.request for batch_job in batch_jobs)].append((run, batch_jobs))
    for members in groups.values():
        yield from (
            members[n : n + MAX_ARRAY_TASKS] for n in range(0, len(members), MAX_ARRAY_TASKS)
        )


def batch_scripts(config: Config, plan: Plan) -> Iterator[str]:
    """The scripts that would be submitted, with a placeholder for the run folder and without the
    paths of the hub's cache."""
    if config.compute.executor != "slurm":
        raise InputError('--script shows SLURM\'s scripts; set compute.executor = "slurm"')
    for batch_job in plan_batch_jobs(config, plan):
        request = _with_gres_type(batch_job.request)
        script = render_script(request, [config], [(RUNS / "RUN").absolute()], ())
        yield f"{script}# End of the script for {', '.join(job.name for job in batch_job.jobs)}.\n"


def _remaining_batch_jobs(run: OpenRun) -> list[BatchJobPlan]:
    """The last batch job also writes the report, so it is never left out."""

    def is_done(batch_job: BatchJobPlan) -> bool:
        return all(is_job_finished(job, run.plan, run.folder) for job in batch_job.jobs)

    *earlier, last = plan_batch_jobs(run.config, run.plan)
    return [*dropwhile(is_done, earlier), last]


def _partition(request: SlurmRequest) -> list[str]:
    """The option that limits `sinfo` to the job's partition, if it names one."""
    return [str(each) for each in request.directives if each.name == "partition"]


def _with_gres_type(request: SlurmRequest) -> SlurmRequest:
    if not (request.gpu_type and (name := find_gres_type(request.gpu_type, *_partition(request)))):
        return request
    directives = (
        each._replace(value=str(each.value).replace(":", f":{name}:"))
        if each.name == "gres"
        else each
        for each in request.directives
    )
    return replace(request, directives=tuple(directives), gpu_type=None)


def _capped_to_nodes(request: SlurmRequest) -> SlurmRequest:
    """Lowers the estimated CPUs and memory to what some node has, or the job would never start."""
    with suppress(SlurmError, ValueError):
        memory, cpus = max(  # memory first, since too few CPUs only slow a job down
            (min(request.memory_mib, node.memory_mib), min(request.cpus, node.cpus))
            for node in room_on_nodes(*_partition(request))
        )
        capped = replace(request, cpus=cpus, memory_mib=memory)
        for wanted, asked in zip(request.options, capped.options, strict=True):
            if wanted != asked:
                log.warning("no node has room for %s, so the job asks for %s", wanted, asked)
        return capped
    return request


class _Submission:
    """Submits all of its jobs or none. They are held until the block ends, so that none starts
    before its run folder lists it."""

    def __init__(self, name: str, folder: Path, configs: list[Path]) -> None:
        self._name, self._folder = re.sub(r"[^A-Za-z\d_.]+", "-", name).strip("-")[:24], folder
        self._configs = configs
        self._token = secrets.token_hex(4)
        self._names: list[str] = []
        self.ids: list[str] = []

    def add(self, batch_job: BatchJobPlan, script: str, *scheduling: SbatchOption) -> None:
        """The script's options are also given on the command line, where they override `SBATCH_`
        variables."""
        stage = re.sub(r"[^A-Za-z\d_.]+", "-", batch_job.stage)
        stem = f"{self._token}-{len(self.ids) + 1}-{stage}"
        file = self._folder / f"{stem}.sh"
        write_restricted(file, script, self._configs)  # it quotes `setup`
        is_array = any(each.name == "array" for each in scheduling)
        self._log_name = f"{stem}{'-%a' * is_array}.log"
        self._names.append(f"{self._name or 'run'}-{stage}-{self._token}")
        options = (
            *("--parsable", "--hold", "--ignore-pbs", f"--job-name={self._names[-1]}"),
            f"--output={log_pattern(self._folder, self._log_name)}",
            *map(str, (*scheduling, *batch_job.request.options)),
        )
        try:
            answer = run_slurm_command("sbatch", *options, str(file))
        except SlurmError as error:
            raise InputError(f"SLURM rejected the job for `{batch_job.stage}`:\n{error}") from None
        if not (match := JOB_ID.search(answer)):
            raise InputError(f"`sbatch` printed no job id: {answer.strip():.500}")
        self.ids.append(match[1])

    def entry(
        self, batch_job: BatchJobPlan, folder: RunFolder, task: int | None = None
    ) -> dict[str, Any]:
        """What `run.json` records about the job that was added last."""
        output = log_file(self._folder, self._log_name, task or 0)
        return {
            "id": self.ids[-1] if task is None else f"{self.ids[-1]}_{task}",
            "name": self._names[-1],
            "stage": batch_job.stage,
            "jobs": [job.name for job in batch_job.jobs],
            "log": os.path.relpath(output, folder.path),
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        is_released = False
        try:
            if error is None:
                run_slurm_command("scontrol", "release", ",".join(self.ids))
                is_released = True
        finally:
            # Cancel by name, since an sbatch that timed out may still have queued its job.
            for name in () if is_released else reversed(self._names):
                with suppress(SlurmError):
                    run_slurm_command("scancel", f"--name={name}")


def _record_jobs(folder: RunFolder, jobs: list[dict[str, Any]]) -> None:
    files.remove(folder.stop_request)
    record = {"folder": os.path.realpath(folder.path), "jobs": jobs, "has_ended": False}
    folder.update_run(slurm=record)
