"""What a job leaves in the run folder, and whether it is still there."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.heartbeat import writing_to
from orchestrator.planning.plan import Job, Plan
from orchestrator.store import files
from orchestrator.store.run_folder import RunFolder, now

log = logging.getLogger(__name__)


def output_folder(job: Job, plan: Plan, folder: RunFolder) -> Path:
    if job.kind == "export":
        return folder.exports / job.name
    return folder.model if job == plan.training_jobs[-1] else folder.stages / job.name


@contextmanager
def new_output(job: Job, plan: Plan, folder: RunFolder) -> Iterator[Path]:
    """A folder to fill. What a user has added to the one that it replaces is kept."""
    output = output_folder(job, plan, folder)
    with files.atomically(output) as draft, writing_to(draft):
        yield draft
        for old in output.glob("*"):
            is_ours = ".safetensors" in old.name or old.name == "adapter_config.json"
            if not is_ours and not (draft / old.name).exists():
                (shutil.copytree if old.is_dir() else shutil.copy)(old, draft / old.name)


def record_finished(job: Job, plan: Plan, folder: RunFolder, **notes: object) -> None:
    record: dict[str, Any] = {"finished_at": now(), "files": {}, **notes}
    if job.trains or job.kind == "export":
        output = output_folder(job, plan, folder)
        # Of what is handed to the user, all but the weights are there to be edited.
        record["files"] = files.checksums(
            output, "*" if _is_interim(output, folder) else "*.safetensors"
        )
    if job.trains:
        record["steps"] = len(folder.results.metrics(job.name))
    folder.finish_job(job.name, **record)


def is_finished(job: Job, plan: Plan, folder: RunFolder) -> bool:
    finished = folder.finished_jobs()
    if (record := finished.get(job.name)) is None or not record["files"]:
        return record is not None
    if job.trains:
        was_adapter = any(name.startswith("adapter_") for name in record["files"])
        steps = len(folder.results.metrics(job.name))
        if (was_adapter, record["steps"]) != (job.saves_adapter, steps):
            return False
    output = output_folder(job, plan, folder)
    users = [each.name for each in plan.jobs if each.weights == job.name]
    if _is_interim(output, folder) and all(name in finished for name in users):
        return True
    if job.name not in folder.checked_jobs and (damage := files.damage(output, record["files"])):
        log.warning("%s is not as it was saved: %s", output, damage)
        return False
    folder.checked_jobs.add(job.name)
    return True


def _is_interim(output: Path, folder: RunFolder) -> bool:
    return output.parent == folder.stages
