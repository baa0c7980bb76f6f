"""Lists, hashes and snapshots the files that a run depends on."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from orchestrator.config.requirements_file import read_requirements
from orchestrator.config.run import Config
from orchestrator.config.section import HubData
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.plugins.importing import is_installation
from orchestrator.redaction import redact
from orchestrator.store import files
from orchestrator.store.permissions import SHARED, allowed_readers, restrict_access
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.source_files import hash_of_files, plugin_files, plugin_hash

MAX_SNAPSHOT_BYTES = 256 * 2**20
MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt")
SAMPLES, SAMPLE_BYTES = 64, 2**16


@dataclass(frozen=True)
class ConfigAccess:
    """Who may read the config that a run was launched from."""

    file: Path = Path()
    mode: int = SHARED

    @classmethod
    def of_run(cls, run: Mapping[str, Any]) -> Self:
        return cls(Path(run["config_file"]), run.get("config_mode", SHARED))

    def is_private(self, file: Path) -> bool:
        """Whether `file` holds a secret, or is closed to someone who may read the config."""
        excluded = self.mode & SHARED & ~allowed_readers(file, beside=self.file)
        return bool(excluded) or _holds_secret(file)


def _holds_secret(file: Path) -> bool:
    with file.open(encoding="utf-8", errors="replace") as content:
        while text := "".join(content.readlines(2**22)):
            beat()
            if redact(text) != text:
                return True
    return False


def input_files(config: Config) -> list[Path]:
    """The data files, the user's code and the other files that the config names."""
    return _input_files(config, _code_files(config))


def data_files(config: Config) -> list[Path]:
    sources = config.needs.data.values()
    return sorted({Path(source) for source in sources if isinstance(source, str)})


def task_checksums(config: Config) -> dict[str, dict[str, str]]:
    """For each folder of tasks, the checksum of each task by its name. They get no snapshots."""
    found: dict[str, dict[str, str]] = {}
    environments = (each for view in config.views for each in view.settings.environment)
    for environment in {repr(each): each for each in environments}.values():
        for folder, own in environment.folder_checksums().items():
            found[folder] = found.get(folder, {}) | own
    return found


def hash_of_tasks(checksums: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()


def model_folders(config: Config) -> list[str]:
    """The folders of the models besides `model.base`, such as a teacher or a reward model."""
    return sorted({each for each in config.needs.models.values() if Path(each).is_absolute()})


def import_paths(config: Config) -> list[str]:
    """The import paths of the user's code that decides episodes, rewards and losses."""
    return sorted(set(config.needs.import_paths.values()))


def plugin_sources(config: Config) -> list[str]:
    """The files and modules that the import paths name, and the Python scripts of commands."""
    scripts = (each.path for each in config.needs.scripts if each.path.endswith(".py"))
    return sorted({*scripts, *(path.rpartition(":")[0] for path in import_paths(config))})


def plugin_hashes(config: Config) -> dict[str, str]:
    return {each: found for each in plugin_sources(config) if (found := plugin_hash(each))}


def hub_sources(config: Config) -> list[HubData]:
    sources = config.needs.data.values()
    return list({repr(each): each for each in sources if isinstance(each, HubData)}.values())


def record_inputs(
    config: Config,
    folder: RunFolder,
    earlier: dict[str, str],
    known: Mapping[str, str] = {},
    access: ConfigAccess = ConfigAccess(),
) -> dict[str, Any]:
    """Snapshots each input that is neither too large nor more private than the config, and returns
    the fields for `run.json`. `earlier` has the hashes from the last time that the run ran, and
    `known` those that were computed a moment ago."""
    hashes, snapshots, code = {}, folder.snapshots, _code_files(config)
    for file in _input_files(config, code):
        if not file.is_file() or not os.access(file, os.R_OK):
            continue  # preflight will say why
        name = str(file)
        hashes[name] = known.get(name) or files.sha256(file)
        if file.stat().st_size <= MAX_SNAPSHOT_BYTES and not access.is_private(file):
            snapshots.put_file(file, file.name, earlier.get(name), hashes[name])
        if (copy := snapshots.path(hashes[name])).exists():
            restrict_access(copy, [file])  # the file may have become private since
    tasks = task_checksums(config)
    return {
        "folder": os.path.realpath(folder.path),
        "data_hashes": hashes | {name: hash_of_tasks(own) for name, own in tasks.items()},
        "task_checksums": tasks,
        "plugin_files": {
            source: [str(file) for file in _own_files(source, found) if str(file) in hashes]
            for source, found in code.items()
        },
        "plugin_hashes": {
            source: checksum
            for source, found in code.items()
            if (checksum := hash_of_files(found, known=hashes))
        },
        "script_folders": dict(config.needs.scripts),
        "hub_data": [source.model_dump() for source in hub_sources(config)],
        "model": config.model.base,
        "model_hash": model_hash(config.model.base),
        "model_hashes": {folder: model_hash(folder) for folder in model_folders(config)},
    }


def folder_name(hashes: Mapping[str, str]) -> str:
    """Names a subfolder of `inputs/` after the paths and the hashes of its files."""
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()[:12]


def model_hash(base: str) -> str | None:
    """A hash of a model's folder, or None for a model on the hub. It reads only samples of a large
    file, since training changes such a file everywhere."""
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


def _input_files(config: Config, code: dict[str, list[Path]]) -> list[Path]:
    own = (file for source, found in code.items() for file in _own_files(source, found))
    named = [*config.needs.files.values(), *(each.path for each in config.needs.scripts)]
    return sorted({*data_files(config), *map(Path, named), *own, *_requirements_files(config)})


def _requirements_files(config: Config) -> list[Path]:
    """With those that they include. Reading them also makes their passwords known as secrets."""
    found = []
    for file in filter(None, {view.settings.sandbox.requirements for view in config.views}):
        with suppress(InputError):  # validation says why
            found += read_requirements(Path(file)).files
    return found


def _code_files(config: Config) -> dict[str, list[Path]]:
    return {source: plugin_files(source) for source in plugin_sources(config)}


def _own_files(source: str, found: list[Path]) -> list[Path]:
    """Leaves out installed packages, which are not the user's and which a sandbox may need."""
    return [file for file in found if source.endswith(".py") or not is_installation(file.parent)]
