"""Makes a new run that goes on from one of another run's checkpoints, for `rlrun fork`.

The new folder gets the other run's record up to that step, and is then resumed. So the optimizer,
a critic, the place in the tasks and the held-out rows all carry over, and the verdict is still
against the model before any training. The other run is only read.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.launch.resume import reopened_run
from orchestrator.launch.run import OpenRun
from orchestrator.reporting.best_checkpoint import Checkpoint, choose_checkpoint
from orchestrator.reporting.history import stage_histories
from orchestrator.stages.export import own_repository
from orchestrator.store import files
from orchestrator.store.layout import (
    IMAGE_FILES_FILE,
    RUN_CONTENTS,
    RUN_FILE,
    SLICES_FILE,
    SPLITS_FILE,
)
from orchestrator.store.permissions import restrict_folder
from orchestrator.store.run_folder import RunFolder, utc_now


@contextmanager
def forked_run(
    path: Path, step: int | None, overrides: Sequence[str], run_dir: Path | None
) -> Iterator[OpenRun]:
    """Step 0 starts again from the model before training. If the overrides are refused, no folder
    is left."""
    source = RunFolder.open(path)
    checkpoint = None if step == 0 else choose_checkpoint(source, step)
    folder = RunFolder.claim(f"{source.run()['name'][:30]}-fork", run_dir)
    with ExitStack() as stack:
        try:
            try:
                with files.explaining_write_errors(folder.path):
                    _copy_start(source, folder, checkpoint)
            finally:
                folder.lock.release()
            changes = [*_own_repositories(source, folder), *overrides]
            reopening = reopened_run(folder.path, changes, force=True, forked_from=source)
            run = stack.enter_context(reopening)
        except BaseException:
            folder.discard()
            raise
        yield run


def _own_repositories(source: RunFolder, folder: RunFolder) -> Iterator[str]:
    """Yields the overrides that keep the fork from replacing the other run's model on the hub."""
    for number, stage in enumerate(source.settings().get("stages", ())):
        if shared := stage.get("push_to_hub"):
            yield f'stages.{number}.push_to_hub="{own_repository(shared, folder.path.name)}"'


def _copy_start(source: RunFolder, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
    record, step = source.run(), checkpoint.step if checkpoint else 0
    finished, jobs = record["finished_jobs"], source.planned()["jobs"]
    policies = [each for each in stage_histories(source).values() if each.trains_policy]
    if not policies:
        raise InputError(f"{source.path} trains no policy, so there is nothing to go on with")
    unfinished = (
        s for s in policies if s.name not in finished or s.first_step + len(s.metrics) > step
    )
    stage = next(unfinished, policies[-1])
    earlier = jobs[: [job["name"] for job in jobs].index(stage.name)]
    kept = {job["name"]: finished[job["name"]] for job in earlier if job["name"] in finished}

    restrict_folder(folder.path, [source.plan, source.path / "rollouts"], RUN_CONTENTS)
    for name in (source.plan.name, SPLITS_FILE, SLICES_FILE, IMAGE_FILES_FILE):
        if (source.path / name).exists():
            shutil.copy(source.path / name, folder.path / name)
    files.link_tree(source.snapshots.folder, folder.snapshots.folder)
    for job in (each for each in earlier if each["output"] and each["name"] in kept):
        places = (source.path / job["output"], source.results.samples / job["name"])
        rows = (file for place in places for file in place.glob("*.jsonl"))
        folder.results.images.copy_from(source.results.images, rows)
        files.link_tree(source.path / job["output"], folder.path / job["output"])
        files.link_tree(*(each.checkpoints(job["name"]).folder for each in (source, folder)))
        files.link_tree(*(each.results.samples / job["name"] for each in (source, folder)))
    saved, copies = source.checkpoints(stage.name), folder.checkpoints(stage.name)
    for own in (each for each in saved.steps() if stage.first_step + each <= step):
        files.link_tree(saved.path(own), copies.path(own))
    # Between the checkpoint's stage and this one, another model may have been trained.
    steps = sum(line["stage"] in kept for line in source.results.metrics())
    folder.results.copy_start(source.results, max(step, steps))

    origin = {"at": utc_now(), "changes": [f"forked from {source.path} at step {step}"]}
    own_fields: dict[str, Any] = {
        "status": "interrupted",
        "slurm": None,
        "config_is_pending": True,
        "finished_jobs": kept,
        "exports": {name: own for name, own in source.written_exports().items() if name in kept},
        "resumes": [*record["resumes"], origin],
    }
    record.pop("sweep", None)
    files.write_json(folder.path / RUN_FILE, record | own_fields)  # last, since it makes it a run
