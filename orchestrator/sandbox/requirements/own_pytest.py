"""rlrun's own pytest, which an environment gets if its requirements name none."""

import os
import shutil
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

from orchestrator.errors import InputError

OLDEST_PYTHON = (3, 11)
"""On an older one, pytest needs packages that rlrun's Python does not have."""


@cache
def pytest_distributions() -> list[metadata.Distribution]:
    from packaging.requirements import Requirement  # slow to import, and few runs need it

    names, found = ["pytest"], []
    for name in names:
        try:
            found.append(metadata.distribution(name))
        except metadata.PackageNotFoundError:
            raise InputError(f"rlrun's Python lacks {name}; install rlrun again") from None
        for needed in map(Requirement, found[-1].requires or ()):
            is_wanted = not needed.marker or needed.marker.evaluate({"extra": ""})
            names += [needed.name] * (is_wanted and needed.name not in names)
    return found


def pytest_identity() -> str:
    versions = (f"{each.name}=={each.version}" for each in pytest_distributions())
    return " ".join([sys.implementation.cache_tag, *versions])


def copy_pytest(folder: Path) -> None:
    """Copies it with its bytecode, so that everyone can read it."""
    for distribution in pytest_distributions():
        for name in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
            source = Path(str(distribution.locate_file(name)))
            folder.mkdir(exist_ok=True)
            (shutil.copytree if source.is_dir() else shutil.copy2)(source, folder / name)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


def link_files(source: Path, folder: Path) -> None:
    """Thousands of environments then share one copy on disk."""

    def link(file: str, new: str) -> None:
        try:
            os.link(file, new)
        except OSError:  # some file systems have no links, and all limit their number
            shutil.copy2(file, new)

    shutil.copytree(source, folder, copy_function=link)
