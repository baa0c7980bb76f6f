"""Where Python would find a module, worked out without importing anything."""

import os
import sys
import sysconfig
from collections.abc import Sequence
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES, FrozenImporter
from pathlib import Path

import orchestrator


def folder_of(name: str, folders: Sequence[Path]) -> Path | None:
    """The one of `folders` that the top-level module `name` comes from. As in Python, a
    subfolder without `__init__.py` counts only if none of them has a module of that name."""
    if not name or _is_part_of_the_interpreter(name):
        return None
    with_module = (folder for folder in folders if module_file(folder / name))
    with_subfolder = (folder for folder in folders if os.path.isdir(folder / name))  # noqa: PTH112
    return next(with_module, None) or next(with_subfolder, None)


def module_file(stem: Path) -> Path | None:
    """The file of the package or module at `stem`."""
    files = (f"{stem}/__init__.py", *(f"{stem}{end}" for end in (*EXTENSION_SUFFIXES, ".py")))
    return next((Path(file) for file in files if os.path.isfile(file)), None)  # noqa: PTH113


def python_path() -> list[Path]:
    return [Path(os.path.abspath(entry)) for entry in sys.path]  # noqa: PTH100


@cache
def is_installation(folder: Path) -> bool:
    """Whether a folder on `sys.path` holds Python's library or installed packages."""
    return bool({"site-packages", "dist-packages"} & {*folder.parts}) or any(
        folder.resolve().is_relative_to(Path(library).resolve())
        for library in (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))
    )


@cache
def _is_part_of_the_interpreter(name: str) -> bool:
    """No file takes the place of these. Modules written in C, such as `math`, are built into some
    Pythons and not into others, so they all count."""
    compiled = Path(sysconfig.get_config_var("DESTSHARED") or "lib-dynload").name
    folders = (folder for folder in python_path() if folder.name == compiled)
    return (
        name in (*sys.builtin_module_names, "__main__", orchestrator.__name__)
        or FrozenImporter.find_spec(name) is not None
        or any(module_file(folder / name) for folder in folders)
    )
