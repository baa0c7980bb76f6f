"""What a run depended on, for `run.json`."""

import hashlib
import platform
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from orchestrator.config.environment import DatasetConfig
from orchestrator.config.graders import PythonGraderConfig
from orchestrator.config.run import Config

PACKAGES = ("rlrun", "torch", "transformers", "tokenizers", "peft", "math-verify")
GIT_DEADLINE_S = 10


def provenance(config: Config, config_path: Path) -> dict[str, Any]:
    files = sorted({Path(name) for name in _input_files(config) if name})
    return {
        "versions": _versions(),
        "git_commit": _git_commit(config_path.absolute().parent),
        "data_hashes": {str(file): _sha256(file) for file in files if file.is_file()},
    }


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _git_commit(folder: Path) -> str | None:
    try:
        return subprocess.check_output(
            ["git", "rev-parse", "HEAD"],
            cwd=folder,
            text=True,
            stderr=subprocess.DEVNULL,
            timeout=GIT_DEADLINE_S,
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _input_files(config: Config) -> Iterator[str | None]:
    """Data, and the user's code that decides rewards and losses."""
    import_paths = [config.algorithm.advantage, config.algorithm.loss]
    for owner in (*config.environment, *config.evaluation.sets):
        import_paths += [
            g.function for g in owner.graders or [] if isinstance(g, PythonGraderConfig)
        ]
        if isinstance(owner, DatasetConfig):
            yield from (owner.train, owner.eval)
    yield from (each.data for each in config.evaluation.sets)
    yield from (path.rpartition(":")[0] for path in import_paths)


def _sha256(file: Path) -> str | None:
    try:
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    except OSError:  # preflight will say why
        return None
