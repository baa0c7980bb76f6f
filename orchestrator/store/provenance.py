"""The software that a run was made with, for `run.json`."""

import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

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


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def git_commit(folder: Path) -> str | None:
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
