"""Turns each `stage:NAME` in a config into the path of that stage's output."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from orchestrator.config.keys import split_key
from orchestrator.config.kind import Needs, OutputReference
from orchestrator.config.run import Config
from orchestrator.config.section import STAGE_PREFIX, RowFile
from orchestrator.errors import InputError
from orchestrator.store.layout import run_that_made, run_that_saved

if TYPE_CHECKING:
    from orchestrator.store.run_folder import RunFolder

ConfigT = TypeVar("ConfigT", bound=Config)


def resolve_outputs(config: ConfigT, folders: Mapping[str, Path]) -> ConfigT:
    """Returns a copy with paths in place of the references to these stages, or the config itself
    if it has no reference. A run saves the references, so that its folder may move."""
    if not config.needs.outputs:
        return config
    config = copy.deepcopy(config)
    for view in config.views:
        for table, needs in (
            (view.settings, view.settings.table_needs),
            (view.spec, view.spec.needs),
        ):
            for key, reference in needs.outputs.items():
                if folder := folders.get(reference.stage):
                    file = folder / reference.rows.file_name if reference.rows else folder
                    _set(table, key, str(file))
    return config


def _set(node: Any, key: str, value: str) -> None:
    *tables, name = split_key(key)
    for part in tables:
        node = node[int(part)] if isinstance(node, list) else getattr(node, part)
    if isinstance(node, list):
        node[int(name)] = value
    else:
        setattr(node, name, value)


def saved_outputs(folder: "RunFolder", with_rows: bool = True) -> dict[str, Path]:
    """The folder of each stage that has finished in a run, unless it has been deleted since."""
    finished = folder.finished_jobs()
    return {
        job["name"]: place
        for job in folder.planned()["jobs"]
        if job.get("produces") and job["name"] in finished and (with_rows or job["trains"])
        if (place := folder.path.resolve() / job["output"]).is_dir()
    }


def output_hashes(folder: "RunFolder") -> dict[str, str]:
    """What each `stage:NAME` stood for in a run. Runs are compared only if those were the same."""
    hashes = {}
    for name, record in folder.finished_jobs().items():
        files = record["files"].items()
        own = [checksum for file, checksum in files if file.endswith((".safetensors", ".jsonl"))]
        hashes[name] = repr(own)
    return by_reference(hashes)


def by_reference(values: Mapping[str, str]) -> dict[str, str]:
    """Takes a value for each stage, and gives it to every way of naming that stage's output."""
    endings = ("", *(f"/{each}" for each in RowFile))
    return {STAGE_PREFIX + name + end: values[name] for name in values for end in endings}


def with_saved_outputs(config: ConfigT, path: Path) -> ConfigT:
    """For a command that runs no stages: takes the models that the config names from the run that
    saved the config at `path`, or else from the run that made `model.base`."""
    if not config.needs.outputs:
        return config
    from orchestrator.store.run_folder import RunFolder

    folders: dict[str, Path] = {}
    for run in (run_that_made(config.model.base)[0], run_that_saved(path)):
        folders |= saved_outputs(RunFolder.open(run), with_rows=False) if run else {}
    return resolve_outputs(config, folders)


def not_saved(reference: OutputReference) -> str:
    """Why such a command cannot use this output."""
    return (
        f"`{reference}` is made by a launch, and no run that has it was found; use the config.toml "
        f"of a run that has finished `{reference.stage}`, or set this key to a path"
    )


def require_resolved(needs: Needs) -> None:
    """Raises `InputError` if these needs still name a stage's output."""
    for key, reference in needs.outputs.items():
        raise InputError(f"{key}: {not_saved(reference)}")
