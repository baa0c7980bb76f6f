"""The files that a run depends on, and what they held."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from orchestrator.config.run import Config
from orchestrator.config.section import HubData
from orchestrator.heartbeat import beat
from orchestrator.plugins.importing import is_installation
from orchestrator.redaction import redact
from orchestrator.store import files
from orchestrator.store.permissions import SHARED, allowed_readers, restrict_access
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.source_files import plugin_files, plugin_hash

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
        """Whether some who may read the config may not read `file`, or it holds a secret."""
        return bool(self.mode & SHARED & ~allowed_readers(file, beside=self.file)) or _holds_secret(
            file
        )


def _holds_secret(file: Path) -> bool:
    with file.open(encoding="utf-8", errors="replace") as content:
        while text := "".join(content.readlines(2**22)):
            beat()
            if redact(text) != text:
                return True
    return False


def input_files(config: Config) -> list[Path]:
    others = map(Path, config.needs.files.values())
    code = (file for source in plugin_sources(config) for file in _own_files(source))
    return sorted({*data_files(config), *others, *code})


def data_files(config: Config) -> list[Path]:
    sources = config.needs.data.values()
    return sorted({Path(source) for source in sources if isinstance(source, str)})


def import_paths(config: Config) -> list[str]:
    """Of the user's code that decides episodes, rewards and losses."""
    return sorted(set(config.needs.import_paths.values()))


def plugin_sources(config: Config) -> list[str]:
    """The files and modules that those name."""
    return sorted({path.rpartition(":")[0] for path in import_paths(config)})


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
    """Takes a snapshot of each file that is neither too large nor more private than the config.
    The result is for `run.json`. `known` has the hashes that were taken a moment ago."""
    hashes, snapshots = {}, folder.snapshots
    for file in input_files(config):
        if not file.is_file() or not os.access(file, os.R_OK):
            continue  # preflight will say why
        name = str(file)
        hashes[name] = known.get(name) or files.sha256(file)
        if file.stat().st_size <= MAX_SNAPSHOT_BYTES and not access.is_private(file):
            snapshots.put_file(file, file.name, earlier.get(name), hashes[name])
        if (copy := snapshots.path(hashes[name])).exists():  # it may be from before a `chmod`
            restrict_access(copy, [file])
    return {
        "folder": os.path.realpath(folder.path),
        "data_hashes": hashes,
        "plugin_files": {
            source: [str(file) for file in _own_files(source) if str(file) in hashes]
            for source in plugin_sources(config)
        },
        "plugin_hashes": plugin_hashes(config),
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


def _own_files(source: str) -> list[Path]:
    """An installed package is not the user's, and a sandbox may need it."""
    found = plugin_files(source)
    return [file for file in found if source.endswith(".py") or not is_installation(file.parent)]
