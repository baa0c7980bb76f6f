"""Lets the trials of a sweep do identical jobs once: the first does it, and the others copy."""

import asyncio
import json
import logging
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.planning.plan import Job, Plan
from orchestrator.stages.outputs import output_folder, record_job_finished
from orchestrator.store import files
from orchestrator.store.lock import FileLock
from orchestrator.store.run_folder import RunFolder

log = logging.getLogger(__name__)

POLL_S = 0.1


@asynccontextmanager
async def shared_job(job: Job, plan: Plan, folder: RunFolder) -> AsyncIterator[bool]:
    """Gives whether the job's results have been copied. If not, they are offered afterwards."""
    if (offer := _offer_file(job, folder)) is None:
        yield False
        return
    lock = FileLock(offer.with_suffix(".lock"))
    try:
        if not lock.try_acquire():
            log.info("%s: waiting for another trial, which is doing the same", job.name)
            while not lock.try_acquire():
                beat()  # that trial has a deadline of its own
                await asyncio.sleep(POLL_S)
        if is_copied := _copy(offer, job, plan, folder):
            lock.release()
        yield is_copied
        if not is_copied:
            output = output_folder(job, plan, folder) if job.trains else folder.path
            place = str(output.relative_to(folder.path))
            offered = {"trial": folder.path.name, "job": job.name, "output": place}
            # The lock may not reach a trial on another node.
            files.write_text(offer, files.json_text(offered), is_shared=True)
    finally:
        lock.release()


def _offer_file(job: Job, folder: RunFolder) -> Path | None:
    """A trial that has been changed, or moved out of its sweep, is on its own."""
    run = folder.run()
    if "sweep" not in run or any(resume["changes"] for resume in run["resumes"]):
        return None
    shared, key = folder.path / run["sweep"]["shared"], run["sweep"]["jobs"].get(job.name)
    return shared / f"{key}.json" if key and shared.is_dir() else None


def _copy(offer: Path, job: Job, plan: Plan, folder: RunFolder) -> bool:
    try:
        offered = json.loads(offer.read_bytes())
        donor = RunFolder.open(folder.path.parent / offered["trial"])
        checksums = donor.finished_jobs()[offered["job"]]["files"]
    except (FileNotFoundError, ValueError, KeyError, InputError):
        return False
    output, run = donor.path / offered["output"], donor.run()
    is_unchanged = not any(resume["changes"] for resume in run["resumes"])
    is_same = is_unchanged and run["sweep"]["jobs"][offered["job"]] == offer.stem
    if donor.path == folder.path or not is_same or files.find_damage(output, checksums):
        return False
    log.info("%s: copied from trial %s, which did the same", job.name, donor.path.name)
    first = sum(line["stage"] in plan.before(job) for line in folder.results.metrics())
    steps = range(first, first + 1)
    if job.trains:
        own_steps = folder.results.copy_stage(donor.results, job.name, plan.before(job))
        steps = range(first + 1, first + own_steps)
        _link(donor.checkpoints(job.name).folder, folder.checkpoints(job.name).folder)
        _link(output, output_folder(job, plan, folder))
    folder.results.copy_evaluations(donor.results, job.sets.values(), steps)
    record_job_finished(job, plan, folder, job_seconds=0.0, copied_from=donor.path.name)
    return True


def _link(source: Path, target: Path) -> None:
    """Weights are never written in place, so two trials can hold the same file."""

    def link_or_copy(file: str, copy: str) -> None:
        beat()
        with suppress(OSError):
            if file.endswith(".safetensors"):
                os.link(file, copy)
                return
        shutil.copy(file, copy)

    if source.is_dir():
        with files.atomically(target) as draft:
            shutil.copytree(source, draft, copy_function=link_or_copy)
