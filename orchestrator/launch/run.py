"""Creates a run's folder, executes the run, and records how it ended."""

import logging
import shlex
import stat
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from orchestrator.config.run import Config, to_toml
from orchestrator.errors import InputError, RunError, describe_error, missing_extra
from orchestrator.launch.failures import explain_failure, explaining_write_errors
from orchestrator.launch.rollback import Rollback
from orchestrator.launch.slurm.sbatch import require_slurm
from orchestrator.planning.plan import Plan
from orchestrator.plugins import frozen_plugins
from orchestrator.progress import Progress
from orchestrator.reporting.summary import summarize
from orchestrator.reporting.text import finding_line
from orchestrator.reporting.writer import write_reports
from orchestrator.runtime.watchdog import supervised
from orchestrator.store import files
from orchestrator.store.inputs import ConfigAccess, data_files, record_inputs
from orchestrator.store.layout import RUN_CONTENTS
from orchestrator.store.log import append_to_log, logging_to
from orchestrator.store.permissions import SHARED, restrict_folder
from orchestrator.store.provenance import git_commit, versions
from orchestrator.store.run_folder import RunFolder, utc_now
from orchestrator.tracking.trackers import tracked

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenRun:
    config: Config
    plan: Plan
    folder: RunFolder
    is_new: bool = False
    is_done: bool = False
    share: tuple[str, ...] = ()
    """Of a batch job: the plan's jobs that it has the hardware for."""
    is_last_share: bool = True
    retreat: Rollback | None = None
    """Of a resume, for when preflight refuses it."""
    is_forced: bool = False
    """Whether a resume has changed it with `--force`."""


def require_tools(config: Config) -> None:
    if config.compute.executor == "slurm":
        require_slurm()
    for module in ("torch", "transformers", "peft"):
        if find_spec(module) is None:
            raise missing_extra(module)


@contextmanager
def new_run(
    config: Config,
    config_path: Path,
    plan: Plan,
    run_dir: Path | None,
    config_files: Sequence[Path] = (),
    **fields: Any,
) -> Iterator[OpenRun]:
    """Holds the lock of a folder from which the run can be carried out, here or by a resume.
    `config_files` are those that the config extends or includes."""
    require_tools(config)
    folder = RunFolder.claim(config.name, run_dir)
    try:
        try:
            with explaining_write_errors(folder.path):
                _set_up(folder, config, [config_path, *config_files], plan, fields)
        except BaseException:
            folder.discard()
            raise
        yield OpenRun(config, plan, folder, is_new=True)
    finally:
        folder.lock.release()


def _set_up(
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
    """The summary of a run that finished, or did its share."""
    folder = run.folder
    if run.is_done:
        log.info("the run has already finished; to extend it, raise its steps or epochs with --set")
        return summarize(folder)
    try:
        with logging_to(folder.log):
            log.info("run folder: %s", folder.path)
            for notice in run.plan.notices:
                log.warning("%s", notice)
            last_words = partial(record_failure, folder)
            with (
                supervised(run.config.compute, progress, last_words, [folder.published]),
                frozen_plugins(),
                ExitStack() as trackers,
            ):
                from orchestrator.launch.local import (
                    run_jobs_locally,  # imports torch, which is slow
                )

                run_jobs_locally(
                    run.config,
                    run.plan,
                    folder,
                    progress,
                    run.share,
                    partial(_begin, run, trackers),
                )
                if not run.is_last_share:
                    return summarize(folder)
                progress.begin_stage("the report")
                summary = _conclude(folder, None)
                for finding in summary["findings"]:
                    log.warning("%s", finding_line(finding))
                return summary
    except KeyboardInterrupt as stop:
        record_failure(folder, stop)
        log.info("to go on: %s", resume_command(folder))
        raise
    except BaseException as error:  # a user's code may raise SystemExit
        has_results = folder.results.evaluations() or folder.results.metrics()
        if isinstance(error, InputError) and run.is_new and not has_results:
            folder.discard()  # nothing was spent, and the corrected command needs the name
            raise
        if run.retreat and run.retreat.is_open:
            is_ours = isinstance(error, InputError | RunError)
            trace = "" if is_ours else traceback.format_exc()
            raise run.retreat.refuse(
                trace + explain_failure(error, progress, folder.path)
            ) from None
        said = f"error: {error}\n" if isinstance(error, InputError) else traceback.format_exc()
        append_to_log(folder.log, said)
        is_refused = isinstance(error, InputError) and progress.stage == "preflight"
        reason = explain_failure(error, progress, folder.path)
        record_failure(folder, RunError(reason))
        if is_refused:
            raise
        advice = f"see {folder.log}. Once that is mended: {resume_command(folder)}"
        raise RunError(f"{reason}\nThe run failed; {advice}") from error


def _begin(run: OpenRun, trackers: ExitStack) -> None:
    """Once preflight has passed. Until then nothing is done that a refusal could not undo."""
    files.remove(run.folder.before_resume)
    run.folder.results.drop_torn_lines()
    trackers.enter_context(tracked(run.config.tracking, run.folder))


def record_failure(folder: RunFolder, cause: BaseException) -> None:
    try:
        _conclude(folder, cause)
    except (OSError, InputError) as error:  # it must not hide the cause
        log.warning("the summary could not be written: %s", describe_error(error))


def _conclude(folder: RunFolder, cause: BaseException | None) -> dict[str, Any]:
    folder.remove_reports()  # or after a kill, those of `rlrun report` would pass for the last
    if cause is None:
        folder.finish("succeeded")
    else:
        folder.finish(
            "interrupted" if isinstance(cause, KeyboardInterrupt) else "failed", str(cause)
        )
    return write_reports(folder)


def resume_command(folder: RunFolder) -> str:
    return f"rlrun resume {shlex.quote(str(folder.path))}"
