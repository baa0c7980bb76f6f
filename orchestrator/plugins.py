"""Loads users' code by import path."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from orchestrator.errors import InputError, describe, did_you_mean
from orchestrator.seeding import derive_seed


def load_function(import_path: str) -> Callable[..., Any]:
    """The function that `/path/file.py:name` or `package.module:name` names."""
    source, _, name = import_path.rpartition(":")
    try:
        module = (
            _run_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
        )
    except (Exception, SystemExit) as error:
        raise InputError(f"can't load {source}: {describe(error)}") from error
    function: object = getattr(module, name, None)
    if not callable(function):
        names = [n for n, value in vars(module).items() if callable(value)]
        raise InputError(f"{source} has no function `{name}`{did_you_mean(name, names)}")
    return function


@cache
def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError("no such file")
    # Two files may share a name, and neither may shadow an installed module.
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{derive_seed(str(path)):x}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import the files beside it
    spec.loader.exec_module(module)
    return module
