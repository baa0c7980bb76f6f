"""Reopens a run folder so that the run can continue."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.config.document import read_config_file
from orchestrator.config.graders import graders_named_as_in
from orchestrator.config.run import to_toml
from orchestrator.data.image_record import ImageRecord, moved_source
from orchestrator.data.splits import first_inputs
from orchestrator.errors import InputError
from orchestrator.launch.relocation import (
    current_location,
    find_moved_inputs,
    moved_images,
    overrides_for_moves,
    restored_inputs,
)
from orchestrator.launch.resume_compatibility import check_resume_changes
from orchestrator.launch.rollback import Rollback
from orchestrator.launch.run import OpenRun, require_tools
from orchestrator.planning.planner import PREFLIGHT
from orchestrator.stages.hub_push import pending_pushes
from orchestrator.stages.outputs import is_job_finished
from orchestrator.store import files
from orchestrator.store.files import explaining_write_errors
from orchestrator.store.inputs import ConfigAccess, data_files, record_inputs
from orchestrator.store.permissions import restrict_folder
from orchestrator.store.provenance import versions
from orchestrator.store.run_folder import RunFolder, utc_now
from orchestrator.validation.runner import plan_or_raise, validate_config

log = logging.getLogger(__name__)


@contextmanager
def reopened_run(
    path: Path,
    overrides: Sequence[str],
    force: bool,
    until_preflight: bool = False,
    forked_from: RunFolder | None = None,
) -> Iterator[OpenRun]:
    """Locks the folder and applies the resume's changes. If it refuses, the folder is unchanged.

    With `until_preflight`, a refusal by preflight is rolled back too. Without it, such a refusal
    fails the run. A new fork takes the inputs that the run it was `forked_from` would, since that
    run may have moved with its project.
    """
    folder = RunFolder.open(path)
    try:
        with explaining_write_errors(folder.path):
            folder.require_no_jobs(force)
            folder.lock.acquire()
            rollback = Rollback.capture(folder)
            try:
                origin = forked_from or folder
                run = _reopen(folder, origin, overrides, force, rollback.superseded_folder)
                if until_preflight and not run.is_done:
                    rollback.save()
                    run = replace(run, rollback=rollback)
            except BaseException:
                rollback.restore()
                raise
        yield run
    finally:
        folder.lock.release()


@contextmanager
def inherited_run(path: Path, lock: int) -> Iterator[OpenRun]:
    """Opens a run in the background process, which inherits the `lock` descriptor from the command
    that launched or reopened it."""
    folder = RunFolder.open(path)
    try:
        rollback = Rollback.inherited(folder)
        try:
            with explaining_write_errors(folder.path):
                folder.lock.acquire(lock)
                config, plan = plan_or_raise(
                    validate_config(folder.config, (), folder.run()["command"])
                )
        except InputError as error:
            if rollback:
                raise rollback.refuse(error) from None
            folder.finish("failed", str(error))  # nobody sees this process's output
            raise
        yield OpenRun(config, plan, folder, rollback=rollback)
    finally:
        folder.lock.release()


def reopen_in_batch_job(folder: RunFolder) -> OpenRun:
    """Opens a run in a SLURM job that holds the lock. The inputs are checked again, since they may
    have changed while the job was queued."""
    with explaining_write_errors(folder.path):
        folder.remove_drafts()
        folder.complete_config()
        record = folder.run()
        config, plan = plan_or_raise(
            validate_config(folder.config, (), record["command"], is_on_node=True)
        )
        check_resume_changes(config, folder, moves={}, force=False)
        folder.update_run(status="running", error=None, finished_at=None)
        folder.remove_reports()
    return OpenRun(config, plan, folder, rollback=Rollback.inherited(folder))


def _reopen(
    folder: RunFolder, origin: RunFolder, overrides: Sequence[str], force: bool, superseded: Path
) -> OpenRun:
    folder.complete_config()
    record, moves = folder.run(), find_moved_inputs(origin, folder.inputs)
    moved = overrides_for_moves(read_config_file(folder.config).data, moves)
    images = ImageRecord.of(folder.path)
    if moves:  # validation looks for the images in the folder's record
        moved_images(origin, moves, folder.inputs).save(folder.path)
    with graders_named_as_in(folder.settings()):
        config, plan = plan_or_raise(
            validate_config(folder.config, [*moved, *overrides], record["command"])
        )
    config_file = current_location(record["config_file"], origin) or record["config_file"]
    _warn_of_differences(folder, Path(config_file))
    hashes = {moves.get(path, path): checksum for path, checksum in record["data_hashes"].items()}
    changes = check_resume_changes(config, folder, moves, force)
    jobs = [job for job in plan.jobs if job.name in record["finished_jobs"]]
    reopened_jobs = [
        j for j in jobs if j.name in changes.redone or not is_job_finished(j, plan, folder)
    ]
    for job in reopened_jobs:
        if job.trains and not folder.checkpoints(job.name).newest_intact().step:
            raise InputError(
                f"`{job.name}` has finished, but continuing it or saving its weights again "
                f"needs its checkpoint, and {folder.checkpoints(job.name).folder} has none "
                "that is intact; restore it, or launch a new run"
            )
    is_concluded = record["status"] == "succeeded" and folder.report.exists() and not changes.lines
    pushed_later = {push.export for push in pending_pushes(config, plan, folder)}
    if is_concluded and not (reopened_jobs or pushed_later):
        if moves:
            images.save(folder.path)  # the rest of the run's record still has the old paths
        if not _has_readable_plan(folder):
            files.write_json(folder.plan, plan.to_json())
        return OpenRun(config, plan, folder, is_done=True)

    require_tools(config)
    folder.remove_drafts()  # they may be what has filled the disk
    for stale in (folder.before_resume, folder.refusal):
        files.remove(stale)
    for line in changes.lines:
        log.info("changed: %s", line)
    if force and changes.lines:  # the change may affect evaluations and exports
        folder.forget_jobs(
            job.name for job in plan.jobs if not job.produces and job.kind != PREFLIGHT.kind
        )
    if changes.alters_sets and folder.results.evaluations():
        log.warning(
            "an evaluation set has changed, so all evaluations run again; the old are in %s",
            superseded,
        )
        folder.results.set_evaluations_aside(superseded)
    new_data = [file for file in data_files(config) if str(file) not in hashes]
    restrict_folder(folder.path, new_data, folder.own_names())
    access = ConfigAccess.of_run(record | {"config_file": config_file})
    finished = folder.finished_jobs().items()
    # An export from before rlrun listed its files cannot be told from what the user has added.
    redone = {*changes.redone, *pushed_later.difference(folder.written_exports())}
    folder.save_config(
        to_toml(config),
        name=config.name,
        status="running",
        error=None,
        finished_at=None,
        job=None,
        slurm=None,
        finished_jobs={name: job for name, job in finished if name not in redone},
        resumes=[*record["resumes"], {"at": utc_now(), "changes": changes.lines}],
        hub_hashes={} if force else _renamed(record.get("hub_hashes", {}), moves),
        computed_hashes={} if force else _renamed(record.get("computed_hashes", {}), moves),
        **first_inputs(record),
        restored=restored_inputs(folder, moves),
        config_file=config_file,
        **record_inputs(config, folder, hashes, changes.hashes, access),
    )
    folder.remove_reports()  # they describe how the run ended last time
    files.write_json(folder.plan, plan.to_json())
    return OpenRun(config, plan, folder, is_forced=force and bool(changes.lines))


def _renamed(hashes: dict[str, Any], moves: dict[str, str]) -> dict[str, Any]:
    """The rows of a data set in a folder are known by its path."""
    return {moved_source(name, moves): own for name, own in hashes.items()}


def _has_readable_plan(folder: RunFolder) -> bool:
    with suppress(InputError):
        return bool(folder.planned()["jobs"])
    return False


def _warn_of_differences(folder: RunFolder, source: Path) -> None:
    record = folder.run()
    with suppress(OSError, InputError):
        if (was := record["config_file_hash"]) and source.is_file() and files.sha256(source) != was:
            log.warning(
                "%s has changed since the launch, but a resume uses %s; edit that, or use --set",
                source,
                folder.config,
            )
    for package, version in versions().items():
        if (was := record["versions"].get(package, version)) != version:
            log.warning("the run began with %s %s, and this is %s", package, was, version)
