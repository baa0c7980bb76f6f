"""What a run depended on, for `run.json`."""

import hashlib
import platform
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from orchestrator.config.data import HubData
from orchestrator.config.environment import DatasetConfig
from orchestrator.config.graders import PythonGraderConfig, ScriptGraderConfig
from orchestrator.config.run import Config, GradingConfig

PACKAGES = (
    "rlrun",
    "torch",
    "transformers",
    "tokenizers",
    "peft",
    "math-verify",
    "datasets",
    "pyarrow",
)
GIT_DEADLINE_S = 10


def input_files(config: GradingConfig) -> list[Path]:
    sources = [*_data_sources(config), *_code_files(config)]
    return sorted({Path(source) for source in sources if source and isinstance(source, str)})


def provenance(config: Config, config_path: Path) -> dict[str, Any]:
    files = input_files(config)
    on_hub = {repr(s): s.model_dump() for s in _data_sources(config) if isinstance(s, HubData)}
    return {
        "versions": _versions(),
        "git_commit": _git_commit(config_path.absolute().parent),
        "data_hashes": {str(file): _sha256(file) for file in files if file.is_file()},
        "hub_data": list(on_hub.values()),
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


def _data_sources(config: GradingConfig) -> Iterator[str | HubData | None]:
    for environment in config.environment:
        if isinstance(environment, DatasetConfig):
            yield from (environment.train, environment.eval)
    yield from (each.data for each in config.evaluation.sets)
    for stage in config.stages:
        yield from (stage.data, stage.validation_data)


def _code_files(config: GradingConfig) -> Iterator[str]:
    """The user's code that decides rewards and losses."""
    import_paths = [config.algorithm.advantage, config.algorithm.loss]
    for grader in (grader for _, graders in config.grader_lists() for grader in graders):
        if isinstance(grader, PythonGraderConfig):
            import_paths.append(grader.function)
        elif isinstance(grader, ScriptGraderConfig):
            yield from (grader.script, *grader.files)
    yield from (path.rpartition(":")[0] for path in import_paths)


def _sha256(file: Path) -> str | None:
    try:
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    except OSError:  # preflight will say why
        return None
