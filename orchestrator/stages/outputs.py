"""Writes a job's output folder, records that the job has finished, and checks that on a resume."""

import filecmp
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.heartbeat import writing_to
from orchestrator.planning.plan import Job, Plan
from orchestrator.store import files
from orchestrator.store.layout import superseded_path
from orchestrator.store.run_folder import RunFolder, utc_now

log = logging.getLogger(__name__)

_WEIGHTS = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_config\.json"
)


def output_folder(job: Job, folder: RunFolder) -> Path:
    return folder.path / job.output


def starting_step(job: Job, plan: Plan, folder: RunFolder) -> int:
    """The steps of all stages before a training job. For any other job, the step at which its
    weights were made, since an evaluation may have waited for a later stage."""
    if job.trains:
        earlier = plan.before(job)
    else:
        made_by = plan.job_named(job.weights)
        earlier = [*plan.before(made_by), made_by.name] if made_by else []
    return sum(line["stage"] in earlier for line in folder.results.metrics())


@contextmanager
def new_output(job: Job, plan: Plan, folder: RunFolder) -> Iterator[Path]:
    """Yields an empty folder, which atomically replaces the job's output when the block ends."""
    output = output_folder(job, folder)
    with files.atomically(output) as draft, writing_to(draft):
        yield draft
        if output.is_dir():
            _keep_users_files(output, draft, folder)


def _keep_users_files(output: Path, draft: Path, folder: RunFolder) -> None:
    """Copies the files that the user added to the old output into the new one. Two kinds go to
    `superseded/` instead: files that may have been edited, and added weights, which a loader might
    mistake for part of the new model."""
    shutil.copymode(output, draft)
    aside = None
    for old in sorted(output.iterdir()):
        new = draft / old.name
        if is_replaced := new.is_file() and old.is_file():
            shutil.copymode(old, new)
        if _WEIGHTS.fullmatch(old.name) or (is_replaced and filecmp.cmp(old, new, shallow=False)):
            continue
        if new.exists() or ".safetensors" in old.name:
            if aside is None:
                aside = superseded_path(folder.path, output)
                aside.mkdir(mode=output.stat().st_mode & 0o777)
            new = aside / old.name
            log.warning("%s is saved anew, so its earlier %s is kept as %s", output, old.name, new)
        (shutil.copytree if old.is_dir() else shutil.copy)(old, new)


def record_job_finished(job: Job, plan: Plan, folder: RunFolder, **notes: object) -> None:
    record: dict[str, Any] = {"finished_at": utc_now(), "files": {}, **notes}
    if job.output:
        output = output_folder(job, folder)
        # The user may edit a final output, such as its model card, so only its weights count.
        record["files"] = files.checksums(
            output, "*" if _is_interim(output, folder) else "*.safetensors"
        )
    if job.trains:
        record["steps"] = len(folder.results.metrics(job.name))
    elif job.produces and record["files"] != folder.finished_jobs().get(job.name, {}).get("files"):
        discard_later_work(job, plan, folder)
    folder.finish_job(job.name, **record)


def discard_later_work(job: Job, plan: Plan, folder: RunFolder) -> None:
    """Makes the jobs after this one start again, since its output is about to change. Their
    checkpoints are kept in `superseded/`. If it is cut short, the job is still unfinished, and so
    calls it again."""
    later, results = plan.after(job), folder.results
    names = [each.name for each in later]
    folder.forget_jobs(names)
    for each in later:
        if not each.trains and not {job.name, *names}.isdisjoint(each.inputs):
            results.drop_evaluations(each.sets.values(), starting_step(each, plan, folder))
        if (saved := folder.checkpoints(each.name)).steps():
            kept = shutil.move(saved.folder, superseded_path(folder.path, saved.folder))
            message = "%s starts again, since %s has changed; its checkpoints are kept in %s"
            log.warning(message, each.name, job.name, kept)
    results.rewind(job.name, len(results.metrics(job.name)), names)


def is_job_finished(job: Job, plan: Plan, folder: RunFolder) -> bool:
    """Whether a resume can skip the job: it has finished, and its output is intact or no longer
    needed."""
    finished = folder.finished_jobs()
    if (record := finished.get(job.name)) is None or not record["files"]:
        return record is not None
    if job.trains:
        was_adapter = any(name.startswith("adapter_") for name in record["files"])
        steps = len(folder.results.metrics(job.name))
        if (was_adapter, record["steps"]) != (job.saves_adapter, steps):
            return False
    output = output_folder(job, folder)
    dependents = [each.name for each in plan.jobs if job.name in (each.weights, *each.inputs)]
    if _is_interim(output, folder) and dependents and finished.keys() >= set(dependents):
        return True
    if job.name not in folder.checked_jobs and (
        damage := files.find_damage(output, record["files"])
    ):
        log.warning("%s is not as it was saved: %s", output, damage)
        return False
    folder.checked_jobs.add(job.name)
    return True


def _is_interim(output: Path, folder: RunFolder) -> bool:
    """Whether this output is made for later stages."""
    return output.parent == folder.stages
