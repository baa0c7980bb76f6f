"""Lets the trials of a sweep run an identical job only once.

The first trial to reach the job runs it, and leaves an entry in the sweep's `shared/` folder. The
others copy the results from that trial.
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.planning.plan import Job, Plan
from orchestrator.stages.outputs import output_folder, record_job_finished, starting_step
from orchestrator.store import files
from orchestrator.store.lock import FileLock
from orchestrator.store.run_folder import RunFolder

log = logging.getLogger(__name__)

POLL_S = 0.1


@asynccontextmanager
async def shared_job(job: Job, plan: Plan, folder: RunFolder) -> AsyncIterator[bool]:
    """Yields True if the job's results were copied from another trial. Otherwise the caller runs
    the job, and its results are then made available to the others."""
    if (entry := _entry_file(job, folder)) is None:
        yield False
        return
    lock = FileLock(entry.with_suffix(".lock"))
    try:
        if not lock.try_acquire():
            log.info("%s: waiting for another trial, which is doing the same", job.name)
            while not lock.try_acquire():
                beat()  # that trial has its own stall timeout
                await asyncio.sleep(POLL_S)
        if is_copied := _copy(entry, job, plan, folder):
            lock.release()
        yield is_copied
        if not is_copied:
            recorded = {"trial": folder.path.name, "job": job.name, "output": job.output}
            # The lock may not reach a trial on another node.
            files.write_text(entry, files.json_text(recorded), is_shared=True)
    finally:
        lock.release()


def _entry_file(job: Job, folder: RunFolder) -> Path | None:
    """None for a run that shares nothing: it is no trial, was changed, or has left its sweep."""
    run = folder.run()
    if "sweep" not in run or any(resume["changes"] for resume in run["resumes"]):
        return None
    shared, key = folder.path / run["sweep"]["shared"], run["sweep"]["jobs"].get(job.name)
    return shared / f"{key}.json" if key and shared.is_dir() else None


def _copy(entry: Path, job: Job, plan: Plan, folder: RunFolder) -> bool:
    try:
        recorded = json.loads(entry.read_bytes())
        source = RunFolder.open(folder.path.parent / recorded["trial"])
        checksums = source.finished_jobs()[recorded["job"]]["files"]
    except (FileNotFoundError, ValueError, KeyError, InputError):
        return False
    output, run = source.path / recorded["output"], source.run()
    is_unchanged = not any(resume["changes"] for resume in run["resumes"])
    is_same = is_unchanged and run["sweep"]["jobs"][recorded["job"]] == entry.stem
    if source.path == folder.path or not is_same or files.find_damage(output, checksums):
        return False
    log.info("%s: copied from trial %s, which did the same", job.name, source.path.name)
    first = starting_step(job, plan, folder)
    steps = range(first, first + 1)
    if job.trains:
        own_steps = folder.results.copy_stage(source.results, job.name, plan.before(job))
        steps = range(first + 1, first + own_steps)
        files.link_tree(source.checkpoints(job.name).folder, folder.checkpoints(job.name).folder)
    if job.output:
        folder.results.images.copy_from(source.results.images, output.glob("*.jsonl"))
        files.link_tree(output, output_folder(job, folder))
    folder.results.copy_evaluations(source.results, job.sets.values(), steps)
    if job.weights and not job.trains:
        folder.results.copy_more_room(source.results, job.sets.values())
    record_job_finished(job, plan, folder, job_seconds=0.0, copied_from=source.path.name)
    return True
