"""What a job leaves in the run folder, and whether it is still there."""

import logging
from pathlib import Path

from orchestrator.planning.plan import Job, Plan
from orchestrator.store import files
from orchestrator.store.run_folder import RunFolder, now

log = logging.getLogger(__name__)


def output_folder(job: Job, plan: Plan, folder: RunFolder) -> Path:
    if job.kind == "export":
        return folder.exports / job.name
    return folder.model if job == plan.training_jobs[-1] else folder.stages / job.name


def record_finished(job: Job, plan: Plan, folder: RunFolder, seconds: float) -> None:
    has_output = job.trains or job.kind == "export"
    checksums = files.checksums(output_folder(job, plan, folder)) if has_output else {}
    checksums.pop("README.md", None)  # a model card is there to be edited
    folder.finish_job(job.name, finished_at=now(), job_seconds=seconds, files=checksums)


def is_finished(job: Job, plan: Plan, folder: RunFolder) -> bool:
    finished = folder.finished_jobs()
    if job.name not in finished:
        return False
    if not (checksums := finished[job.name]["files"]):
        return True
    output = output_folder(job, plan, folder)
    users = [each.name for each in plan.jobs if each.weights == job.name]
    if output.parent == folder.stages and all(name in finished for name in users):
        return True
    if damage := files.damage(output, checksums):
        log.warning("%s is not as it was saved (%s), so it is made again", output, damage)
    return not damage
