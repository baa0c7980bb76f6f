"""Finds a run's input files after it was moved or copied, and points its config at them."""

import json
import logging
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from orchestrator.config.keys import join_key, leaves
from orchestrator.data.image_record import ImageRecord
from orchestrator.store import files
from orchestrator.store.inputs import folder_name
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.source_files import plugin_files

log = logging.getLogger(__name__)


def find_moved_inputs(folder: RunFolder, restore_to: Path | None = None) -> dict[str, str]:
    """Maps the recorded path of each input that has moved to its new path.

    That is at the same place relative to the run folder, or else a copy that is restored from the
    snapshots into `restore_to`, which is `inputs/` by default.
    """
    run, restore_to = folder.run(), (restore_to or folder.inputs).resolve()
    plugins = {file: own for file, own in folder.plugin_files().items() if file in own}
    scripts = run.get("script_folders", {})
    values = {*scripts, *(str(value) for _, value in leaves(folder.settings()))}
    others = [path for path in run["data_hashes"] if path in values and path not in plugins]
    models = [*run.get("model_hashes", ()), *[run["model"]] * bool(run["model_hash"])]
    data_sets = [each["hub"] for each in run.get("hub_data", ()) if Path(each["hub"]).is_absolute()]
    paths = (*others, *plugins, *models, *data_sets)
    places = {path: current_location(path, folder) for path in paths}
    for path in (each for each in others if not places[each]):
        places[path] = _restore([path], folder, restore_to).get(path)
    siblings = defaultdict[Path, dict[str, list[str]]](dict)
    for file, own in plugins.items():
        siblings[Path(file).parent][file] = own
    for group in siblings.values():
        places |= _restore_plugins(group, places, folder, restore_to)
    moves = {path: new for path, new in places.items() if new and new != path}
    for path, new in moves.items():
        if os.path.exists(path):  # noqa: PTH110 (never raises)
            log.info("using %s in place of %s", new, path)
        else:
            log.info("%s is gone; using %s", path, new)
    for file in plugins.keys() & moves.keys():
        moves = _moved_helpers(plugins[file], moves[file]) | moves
    for script in sorted(scripts.keys() & moves.keys()):
        # A command finds its script from its folder, which therefore moves with the script.
        relative = os.sep + os.path.relpath(script, scripts[script])
        if moves[script].endswith(relative):
            moves.setdefault(scripts[script], moves[script].removesuffix(relative))
    return moves


def current_location(path: str, folder: RunFolder) -> str | None:
    """Where a recorded file is now. A run that was copied with its project uses the copy's file,
    not the original's. An original that has reappeared is preferred to its copy in `inputs/`."""
    run, here = folder.run(), os.path.realpath(folder.path)

    def relative_to_run(file: Path) -> str:
        relative = os.path.relpath(file.parent.resolve() / file.name, run["folder"])
        new = Path(os.path.normpath(Path(here, relative)))
        return str(file if new.parent == file.parent.resolve() else new)

    original = run.get("restored", {}).get(path, path)
    places = (relative_to_run(Path(original)), original, relative_to_run(Path(path)), path)
    return next(filter(os.path.exists, places), None)


def restored_inputs(folder: RunFolder, moves: dict[str, str]) -> dict[str, str]:
    """Maps each file in `inputs/` to its original path, so that the original is used if it
    reappears."""
    earlier, inputs = folder.run().get("restored", {}), folder.inputs.resolve()
    sources = earlier | {new: earlier.get(old, old) for old, new in moves.items()}
    return {path: source for path, source in sources.items() if Path(path).is_relative_to(inputs)}


def moved_images(
    folder: RunFolder, moves: dict[str, str], restored_to: Path | None = None
) -> ImageRecord:
    """The run's record of its image files, with the places where they are now."""
    was, here = folder.run()["folder"], os.path.realpath(folder.path)

    def beside(old: Path) -> Path:
        return Path(os.path.normpath(Path(here, os.path.relpath(old, was))))

    copies = (restored_to or folder.inputs).resolve()
    return ImageRecord.of(folder.path).moved(moves, copies, beside)


def _restore_plugins(
    plugins: dict[str, list[str]], places: dict[str, str | None], folder: RunFolder, target: Path
) -> dict[str, str]:
    """The plug-ins of one folder share their helpers. So if one has lost a file, all that are
    unchanged are restored together. One that has been edited stays where it is."""
    hashes = folder.run()["data_hashes"]
    restorable, is_any_lost = [], False
    for file, own in plugins.items():
        found = plugin_files(place) if (place := places[file]) else []
        present = [files.sha256(each) for each in found if os.access(each, os.R_OK)]
        if {*present} <= {hashes[each] for each in own}:
            is_lost = len(present) < len(own)
            if _has_snapshots(own, folder, may_warn=is_lost):
                restorable.append(file)
                is_any_lost |= is_lost
    if not is_any_lost:
        return {}
    copies = _restore([each for file in restorable for each in plugins[file]], folder, target)
    return {file: copies[file] for file in restorable}


def _restore(paths: list[str], folder: RunFolder, target: Path) -> dict[str, str]:
    """Restores files from their snapshots, keeping their paths relative to each other."""
    if not _has_snapshots(paths, folder, may_warn=True):
        return {}
    hashes, root = folder.run()["data_hashes"], os.path.commonpath([Path(p).parent for p in paths])
    contents = {os.path.relpath(path, root): hashes[path] for path in paths}
    target /= folder_name(contents)
    for name, snapshot in contents.items():
        if not (target / name).exists():
            folder.snapshots.restore(snapshot, target / name)
    return {path: str(target / os.path.relpath(path, root)) for path in paths}


def _has_snapshots(paths: list[str], folder: RunFolder, may_warn: bool) -> bool:
    hashes = folder.run()["data_hashes"]
    missing = [path for path in paths if not folder.snapshots.has(hashes[path])]
    if missing and may_warn:
        log.warning(
            "%s is gone and cannot be restored, since the run has no copy of %s. A file that "
            "is very large, holds a secret or is more private than the config is only hashed",
            next((path for path in paths if not current_location(path, folder)), missing[0]),
            missing[0],
        )
    return not missing


def _moved_helpers(own: list[str], new: str) -> dict[str, str]:
    """The old and new paths of the helpers that have moved along with their plug-in."""
    (old, *helpers), found = own, set(map(str, plugin_files(new)))
    relative = {each: os.path.relpath(each, Path(old).parent) for each in helpers}
    moved = {each: os.path.normpath(Path(new).parent / path) for each, path in relative.items()}
    return {helper: place for helper, place in moved.items() if place in found}


def apply_moves(value: Any, moves: dict[str, str]) -> Any:
    """Replaces the moved paths in a config document, also within import paths."""
    if isinstance(value, dict):
        return {key: apply_moves(inner, moves) for key, inner in value.items()}
    if isinstance(value, list):
        return [apply_moves(inner, moves) for inner in value]
    if not isinstance(value, str):
        return value
    file, _, function = value.rpartition(":")
    return f"{moves[file]}:{function}" if file in moves else moves.get(value, value)


def overrides_for_moves(document: dict[str, Any], moves: dict[str, str]) -> list[str]:
    """The same replacements as `apply_moves`, as arguments for `--set`."""
    return [
        f"{join_key(parts)}={json.dumps(new, ensure_ascii=False)}"
        for parts, value in leaves(document)
        if isinstance(value, str) and (new := apply_moves(value, moves)) != value
    ]
