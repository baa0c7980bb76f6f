"""Creates or reopens a trial's run folder, and checks that its inputs have not changed."""

import json
import os
from contextlib import AbstractContextManager
from functools import lru_cache
from pathlib import Path
from typing import Any

from orchestrator.config.keys import join_key, leaves
from orchestrator.config.run import Config
from orchestrator.errors import InputError
from orchestrator.launch.relocation import apply_moves
from orchestrator.launch.resume import reopened_run
from orchestrator.launch.run import OpenRun, new_run
from orchestrator.planning.job_keys import job_keys
from orchestrator.planning.plan import Plan
from orchestrator.store import files
from orchestrator.store.inputs import (
    hash_of_tasks,
    input_files,
    model_folders,
    model_hash,
    plugin_hashes,
    task_checksums,
)
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.sweep_folder import SweepFolder
from orchestrator.validation.row_scan import file_identity

MAX_SHOWN = 10


def open_trial(
    folder: RunFolder, sweep: SweepFolder, sources: list[Path], config: Config, plan: Plan
) -> AbstractContextManager[OpenRun]:
    """`sources` are the sweep's file, and then those that it extends or includes."""
    if folder.exists():
        return reopened_run(folder.path, (), force=False)
    membership = {
        "shared": os.path.relpath(sweep.shared, folder.path),
        "jobs": job_keys(config, plan),
        "settings": _settings(config),
    }
    # Without a hash, a resume won't mind that the file has gained a value or a seed.
    fields: dict[str, Any] = {"sweep": membership, "config_file_hash": None}
    return new_run(config, sources[0], plan, folder.path, sources[1:], **fields)


def first_trial_settings(path: Path) -> dict[str, Any]:
    """The saved config of a trial of the sweep at `path`. It is empty for a new sweep."""
    sweep = SweepFolder.find(path.absolute())
    trials = [sweep.trial(each["name"]) for each in sweep.record()["trials"]] if sweep else []
    return next((each.settings() for each in trials if each.exists()), {})


def record_inputs(config: Config, known: dict[str, str]) -> None:
    """Adds the hash of each input file to `known`. Raises `InputError` if one has changed."""
    modules = {
        source: f"{source} (SHA-256 {checksum[:12]})"
        for source, checksum in plugin_hashes(config).items()
        if not source.endswith(".py")
    }
    for path, content in (_contents(config) | modules).items():
        if (was := known.setdefault(path, content)) != content:
            raise InputError(
                f"{path} has changed since the sweep began, from {was} to {content}, so its trials "
                "could not be compared. Undo that, or choose another --run-dir"
            )


def require_unchanged(folder: RunFolder, config: Config) -> None:
    """Results of different configs or data must not be ranked as one sweep's."""
    if not folder.exists():
        return
    run = RunFolder.open(folder.path).run()
    old, new = run.get("sweep", {}).get("settings", {}), _settings(config)
    # A value that was the default when the trial began is only in its saved config.
    saved = {join_key(parts): value for parts, value in leaves(folder.settings())}
    old = {key: value for key, value in new.items() if saved.get(key) == value} | old
    lines = [
        f"\n  {key}: {json.dumps(old.get(key))} -> {json.dumps(new.get(key))}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    if not lines and "plugin_hashes" in run:  # by content alone, since the project may have moved
        known, now = run["plugin_hashes"].values(), plugin_hashes(config)
        lines = [f"\n  {each}, or a helper of it" for each in now if now[each] not in known]
    if lines:
        raise InputError(
            f"the config or the data has changed since trial {folder.path.name} was run:"
            f"{''.join(lines[:MAX_SHOWN])}\nUndo that, or choose another --run-dir. A sweep can "
            "only gain values and seeds"
        )


def _settings(config: Config) -> dict[str, Any]:
    """Replaces each file with its hash, so that a project may move. Defaults are left out, so that
    a later version of rlrun may add keys."""
    document = apply_moves(config.model_dump(exclude_defaults=True), _contents(config))
    return {join_key(parts): value for parts, value in leaves(document) if parts != ("name",)}


def _contents(config: Config) -> dict[str, str]:
    present = (file for file in input_files(config) if file.is_file())
    contents = {str(file): _content(file_identity(file), file) for file in present}
    for folder, tasks in task_checksums(config).items():
        contents[folder] = f"{Path(folder).name} (hash {hash_of_tasks(tasks)[:12]})"
    for base in filter(Path.is_absolute, map(Path, (config.model.base, *model_folders(config)))):
        identities = tuple(file_identity(file) for file in sorted(base.glob("*")) if file.is_file())
        contents[str(base)] = _model_content(identities, base)
    return contents


@lru_cache(maxsize=16)
def _model_content(identities: object, folder: Path) -> str:
    return f"{folder.name} (hash {str(model_hash(str(folder)))[:12]})"


@lru_cache(maxsize=256)
def _content(identity: object, file: Path) -> str:
    return f"{file.name} (SHA-256 {files.sha256(file)[:12]})"
