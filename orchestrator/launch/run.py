"""Creates a run's folder, executes the run, and records how it ended."""

import errno
import logging
import os
import shlex
import stat
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from orchestrator.config.run import Config, to_toml
from orchestrator.errors import InputError, RunError, describe_error, require_extra
from orchestrator.launch.rollback import Rollback
from orchestrator.planning.plan import Plan
from orchestrator.plugins import frozen_plugins
from orchestrator.plugins.importing import with_plain_names
from orchestrator.progress import Progress
from orchestrator.reporting.summary import summarize
from orchestrator.reporting.text import finding_line
from orchestrator.reporting.writer import write_reports
from orchestrator.runtime.hardware import gc_paused
from orchestrator.runtime.open_files import describe_out_of_files, is_out_of_files
from orchestrator.runtime.signals import run_async
from orchestrator.runtime.watchdog import supervised
from orchestrator.slurm_client import require_slurm
from orchestrator.stages.hub_push import HubPush, check_pushes, pending_pushes, push_exports
from orchestrator.stages.outputs import is_job_finished
from orchestrator.store import files
from orchestrator.store.files import DISK_FULL, explaining_write_errors
from orchestrator.store.inputs import ConfigAccess, data_files, record_inputs
from orchestrator.store.layout import RUN_CONTENTS
from orchestrator.store.log import append_to_log, logging_to
from orchestrator.store.permissions import SHARED, restrict_folder
from orchestrator.store.provenance import git_commit, versions
from orchestrator.store.run_folder import RunFolder, utc_now
from orchestrator.tracking.trackers import tracked

log = logging.getLogger(__name__)

MEMORY_ADVICE = {
    "training": "lower training.micro_batch_tokens or turn on training.gradient_checkpointing "
    "(a resume needs --force for that), or launch again with model.lora",
    "validating": "lower training.micro_batch_tokens",
    "loading weights": "choose a smaller model, model.lora, model.quantization, bfloat16 or "
    "training.offload_optimizer",
}

NO_MEMORY = (
    "can't allocate memory",
    "out of memory",
    "bad_alloc",
    "MemoryError",
    os.strerror(errno.ENOMEM),
)


@dataclass(frozen=True)
class OpenRun:
    """A run whose folder this process has locked."""

    config: Config
    plan: Plan
    folder: RunFolder
    is_new: bool = False
    is_done: bool = False
    assigned_jobs: tuple[str, ...] = ()
    """In a SLURM batch job, the jobs of the plan that it has the hardware for. Empty means all."""
    is_last_batch_job: bool = True
    rollback: Rollback | None = None
    """For a resume, what undoes it if preflight refuses it."""
    is_forced: bool = False
    """Whether a resume has changed it with `--force`."""

    @property
    def pushes(self) -> list[HubPush]:
        """The pushes to the hub that are still to be made."""
        return pending_pushes(self.config, self.plan, self.folder)

    @cached_property
    def has_only_pushes_left(self) -> bool:
        """Such a run needs neither torch nor its hardware, so SLURM is not asked for any."""
        finished = (is_job_finished(job, self.plan, self.folder) for job in self.plan.jobs)
        return bool(self.pushes) and all(finished)


def require_tools(config: Config) -> None:
    """Raises `InputError` if SLURM's commands or the training libraries are missing."""
    if config.compute.executor == "slurm":
        require_slurm()
    if not config.topology.is_remote:
        require_extra("train", "torch", "transformers", "peft")


@contextmanager
def new_run(
    config: Config,
    config_path: Path,
    plan: Plan,
    run_dir: Path | None,
    config_files: Sequence[Path] = (),
    **fields: Any,
) -> Iterator[OpenRun]:
    """Creates and locks a run folder, from which this process or a resume can execute the run.
    `config_files` are the files that the config extends or includes."""
    require_tools(config)
    folder = RunFolder.claim(config.name, run_dir)
    try:
        try:
            with explaining_write_errors(folder.path):
                _fill_new_folder(folder, config, [config_path, *config_files], plan, fields)
        except BaseException:
            folder.discard()
            raise
        yield OpenRun(config, plan, folder, is_new=True)
    finally:
        folder.lock.release()


def _fill_new_folder(
    folder: RunFolder, config: Config, sources: list[Path], plan: Plan, fields: dict[str, Any]
) -> None:
    config_path, sources = sources[0].absolute(), list(filter(Path.is_file, sources))
    mode = stat.S_IMODE(config_path.stat().st_mode) if config_path.is_file() else SHARED
    restrict_folder(folder.path, [*sources, *data_files(config)], RUN_CONTENTS)
    source = {"config_file_hash": files.sha256(config_path) if config_path.is_file() else None}
    folder.save_config(
        to_toml(config),
        sources,
        name=config.name,
        command="launch" if plan.stages else "eval",
        status="running",
        started_at=utc_now(),
        job=None,
        finished_jobs={},
        resumes=[],
        versions=versions(),
        git_commit=git_commit(config_path.parent),
        config_file=str(config_path),
        config_mode=mode,
        **source | fields,
        **record_inputs(config, folder, earlier={}, access=ConfigAccess(config_path, mode)),
    )
    files.write_json(folder.plan, plan.to_json())
    folder.log.parent.mkdir()


def execute_run(run: OpenRun, progress: Progress) -> dict[str, Any]:
    """Runs the jobs in this process and returns the summary. The folder records any failure."""
    folder = run.folder
    if run.is_done:
        log.info("the run has already finished; to extend it, raise its steps or epochs with --set")
        return summarize(folder)
    try:
        with logging_to(folder.log):
            return _execute(run, progress)
    except KeyboardInterrupt as stop:
        record_failure(folder, stop)
        log.info("to continue: %s", resume_command(folder))
        raise
    except BaseException as error:  # a user's code may raise SystemExit
        is_input_error = isinstance(error, InputError)
        if is_input_error and discard_if_unused(run):
            raise
        reason = explain_failure(error, progress, folder.path)
        if run.rollback and run.rollback.is_pending:
            trace = "" if isinstance(error, InputError | RunError) else traceback.format_exc()
            raise run.rollback.refuse(trace + reason) from None
        append_to_log(folder.log, f"error: {error}\n" if is_input_error else traceback.format_exc())
        record_failure(folder, RunError(reason))
        if is_input_error and progress.stage == "preflight":
            raise
        raise run_failed(reason, folder, folder.log) from error


def _execute(run: OpenRun, progress: Progress) -> dict[str, Any]:
    folder = run.folder
    log.info("run folder: %s", folder.path)
    for notice in run.plan.notices:
        log.warning("%s", notice)
    on_abort = partial(record_failure, folder)
    with (
        supervised(run.config.compute, progress, on_abort, scratch=[folder.published]),
        frozen_plugins(),
        ExitStack() as trackers,
    ):
        _run_jobs(run, progress, partial(_after_preflight, run, trackers))
        if not run.is_last_batch_job:
            return summarize(folder)
        if pushes := run.pushes:
            progress.begin_stage("the push to the hub")
            run_async(push_exports(pushes, folder, is_batch_job=bool(run.assigned_jobs)))
        progress.begin_stage("the report")
        summary = _record_end(folder, None)
        for finding in summary["findings"]:
            log.warning("%s", finding_line(finding))
        return summary


def _run_jobs(run: OpenRun, progress: Progress, after_preflight: Callable[[], None]) -> None:
    if run.has_only_pushes_left:
        progress.begin_stage("preflight")
        run_async(check_pushes([] if run.assigned_jobs else run.pushes))
        after_preflight()
        return
    with gc_paused():  # this imports most of rlrun
        from orchestrator.launch.local import run_jobs_locally

    run_jobs_locally(run.config, run.plan, run.folder, progress, run.assigned_jobs, after_preflight)


def _after_preflight(run: OpenRun, trackers: ExitStack) -> None:
    """Makes the first changes to the folder that a rollback could not undo."""
    files.remove(run.folder.before_resume)
    run.folder.results.drop_torn_lines()
    trackers.enter_context(tracked(run.config.tracking, run.folder))


def record_failure(folder: RunFolder, cause: BaseException) -> None:
    try:
        _record_end(folder, cause)
    except (OSError, InputError) as error:  # it must not hide the cause
        log.warning("the summary could not be written: %s", describe_error(error))


def _record_end(folder: RunFolder, cause: BaseException | None) -> dict[str, Any]:
    folder.remove_reports()  # stale ones must not survive a kill before the new are written
    if cause is None:
        folder.finish("succeeded")
    else:
        folder.finish(
            "interrupted" if isinstance(cause, KeyboardInterrupt) else "failed", str(cause)
        )
    return write_reports(folder)


def discard_if_unused(run: OpenRun) -> bool:
    """Removes the folder of a new run that was refused before it had any results, so that the
    corrected command can use the same name. Returns whether it did."""
    results = run.folder.results
    has_outputs = run.folder.stages.exists() or results.sample_chunks()
    if is_unused := run.is_new and not (has_outputs or results.evaluations() or results.metrics()):
        run.folder.discard()
    return is_unused


def run_failed(reason: str, folder: RunFolder, logs: Path) -> RunError:
    advice = f"see {logs}. Once that is fixed: {resume_command(folder)}"
    return RunError(f"{reason}\nThe run failed; {advice}")


def resume_command(folder: RunFolder) -> str:
    return f"rlrun resume {shlex.quote(str(folder.path))}"


def explain_failure(error: BaseException, progress: Progress, folder: Path) -> str:
    """Describes an error. A full disk or a lack of memory gets the job's name and advice."""
    where = f"in {progress.stage}" + f" while {progress.activity}" * bool(progress.activity)
    causes = list(_causes(error))
    if cause := next((words for words in DISK_FULL for e in causes if words in str(e)), None):
        return (
            f"the disk is full {where} ({cause}); what was saved before is intact. Free some space "
            f"or move {folder} to a larger disk"
        )
    if any(map(is_out_of_files, causes)):
        return f"{where}, {describe_out_of_files()}"
    if is_out_of_memory(error):
        advice = MEMORY_ADVICE.get(progress.activity, "lower rollout.concurrency")
        return f"out of memory {where}; {advice}"
    return describe_error(error)


def is_out_of_memory(error: BaseException) -> bool:
    causes = _causes(error)
    return any(isinstance(e, MemoryError) or any(w in str(e) for w in NO_MEMORY) for e in causes)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and its causes, without rlrun's own errors, which may quote a grader's."""
    while error:
        if not with_plain_names(type(error).__module__).startswith("orchestrator."):
            yield error
        error = error.__cause__
