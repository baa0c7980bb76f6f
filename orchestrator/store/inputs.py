"""The files that a run depends on: what they held, and where they are after a move."""

import hashlib
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.config.data import HubData
from orchestrator.config.environments.base import RowsConfig
from orchestrator.config.graders import PythonGraderConfig, ScriptGraderConfig
from orchestrator.config.run import Config, GradingConfig
from orchestrator.store import files
from orchestrator.store.imports import with_local_imports
from orchestrator.store.run_folder import RunFolder

log = logging.getLogger(__name__)

MAX_SNAPSHOT_BYTES = 256 * 2**20
MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt")
SAMPLES, SAMPLE_BYTES = 64, 2**16


def input_files(config: GradingConfig) -> list[Path]:
    views = [view.config for view in config.views]
    sources = [source for view in views for source in (*_data_sources(view), *_code_files(view))]
    return sorted({Path(source) for source in sources if source and isinstance(source, str)})


def hub_sources(config: GradingConfig) -> list[HubData]:
    sources = (source for view in config.views for source in _data_sources(view.config))
    return list({repr(each): each for each in sources if isinstance(each, HubData)}.values())


def record_inputs(
    config: Config, folder: RunFolder, earlier: dict[str, str], known: Mapping[str, str] = {}
) -> dict[str, Any]:
    """Takes a snapshot of each file that is not too large. The result is for `run.json`.
    `known` has the hashes that were taken a moment ago."""
    hashes = {}
    for file in input_files(config):
        if not file.is_file() or not os.access(file, os.R_OK):
            continue  # preflight will say why
        name = str(file)
        hashes[name] = known.get(name) or files.sha256(file)
        if file.stat().st_size <= MAX_SNAPSHOT_BYTES:
            folder.snapshots.put_file(file, file.name, earlier.get(name), hashes[name])
    return {
        "folder": os.path.realpath(folder.path),
        "data_hashes": hashes,
        "hub_data": [source.model_dump() for source in hub_sources(config)],
        "model": config.model.base,
        "model_hash": model_hash(config.model.base),
    }


def model_hash(base: str) -> str | None:
    """Of a model's folder. A large file is sampled, since training changes it all over."""
    if not Path(base).is_absolute():
        return None
    digest = hashlib.sha256()
    for file in sorted(Path(base).glob("*")):
        if file.suffix in MODEL_FILES and file.is_file() and os.access(file, os.R_OK):
            size = file.stat().st_size
            digest.update(os.fsencode(f"{file.name} {size}"))
            with file.open("rb") as content:
                for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
                    digest.update(os.pread(content.fileno(), SAMPLE_BYTES, offset))
    return digest.hexdigest()


def find_moved(folder: RunFolder, restore_to: Path | None = None) -> dict[str, str]:
    """For each input that is gone from its place, where it is now: beside the run folder as it
    was before, or else brought back from its snapshot."""
    run, moves = folder.run(), dict[str, str]()
    model = {run["model"]: None} if run["model_hash"] else {}
    for path, snapshot in (run["data_hashes"] | model).items():
        if os.path.exists(original := run.get("restored", {}).get(path, path)):  # noqa: PTH110
            moves |= {path: original} if original != path else {}
            continue
        if os.path.exists(path):  # noqa: PTH110 (never raises)
            continue
        new = (folder.path / os.path.relpath(path, run["folder"])).resolve()
        if not new.exists() and snapshot and folder.snapshots.has(snapshot):
            new = ((restore_to or folder.inputs) / snapshot[:12] / Path(path).name).resolve()
            files.copy(folder.snapshots.path(snapshot), new)
        if new.exists():
            log.info("%s is gone; using %s", path, new)
            moves[path] = str(new)
    return moves


def restored_inputs(folder: RunFolder, moves: dict[str, str]) -> dict[str, str]:
    """Where each file in `inputs/` came from, so that the original is used once it is back."""
    earlier, inputs = folder.run().get("restored", {}), folder.inputs.resolve()
    sources = earlier | {new: earlier.get(old, old) for old, new in moves.items()}
    return {path: source for path, source in sources.items() if Path(path).is_relative_to(inputs)}


def _data_sources(config: GradingConfig) -> Iterator[str | HubData | None]:
    for environment in config.environment:
        if isinstance(environment, RowsConfig):
            yield from (environment.train, environment.eval)
    yield from (each.data for each in config.evaluation.sets)
    for _, stage in config.sft_stages:
        yield from (stage.data, stage.validation_data)


def _code_files(config: GradingConfig) -> Iterator[str]:
    """The user's code that decides episodes, rewards and losses, with the files that it reads."""
    import_paths = [config.algorithm.advantage, config.algorithm.loss]
    for environment in config.environment:
        import_paths += environment.import_paths.values()
        yield from environment.files.values()
    import_paths += [path for each in config.evaluation.sets for path in each.tools or ()]
    for grader in (grader for _, graders in config.grader_lists() for grader in graders):
        if isinstance(grader, PythonGraderConfig):
            import_paths.append(grader.function)
        elif isinstance(grader, ScriptGraderConfig):
            yield from (grader.script, *grader.files)
    modules = (path.rpartition(":")[0] for path in import_paths)
    for file in {module for module in modules if module.endswith(".py")}:
        yield from map(str, with_local_imports(Path(file)))
