"""Loads the user's code by import path."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from orchestrator.alarms import give_threads_alarms
from orchestrator.errors import InputError, describe_error, did_you_mean, indented, user_traceback
from orchestrator.plugins.importing import (
    forget_if_edited,
    import_by_name,
    import_file,
    with_plain_names,
)

_frozen: dict[str, Callable[..., Any]] | None = None
"""Inside `frozen_plugins`, the functions that have been loaded, by import path."""


def load_function(import_path: str) -> Callable[..., Any]:
    """Loads the function or class that `/path/file.py:name` or `package.module:name` names."""
    if _frozen is None:
        forget_if_edited()
        return _import_function(import_path)
    if import_path not in _frozen:
        _frozen[import_path] = _import_function(import_path)
    return _frozen[import_path]


def load_object(import_path: str) -> object:
    """Like `load_function`, but it may also name a variable."""
    if _frozen is None:
        forget_if_edited()
    source, _, name = import_path.rpartition(":")
    if not hasattr(module := _import_module(source), name):
        names = [each for each in vars(module) if not each.startswith("_")]
        raise InputError(f"{source} does not define `{name}`{did_you_mean(name, names)}")
    return getattr(module, name)


def _import_module(source: str) -> ModuleType:
    give_threads_alarms()  # first, since the module may import those functions by name
    try:
        is_file = source.endswith(".py")
        return import_file(Path(source)) if is_file else import_by_name(source)
    except (Exception, SystemExit) as error:
        reason = describe_error(error) + indented(user_traceback(error))
        raise InputError(f"cannot load {source}: {with_plain_names(reason)}") from error


def _import_function(import_path: str) -> Callable[..., Any]:
    source, _, name = import_path.rpartition(":")
    module = _import_module(source)
    function: object = getattr(module, name, None)
    if not callable(function):
        names = [n for n, value in vars(module).items() if callable(value)]
        raise InputError(f"{source} has no function or class `{name}`{did_you_mean(name, names)}")
    return function


@contextmanager
def frozen_plugins() -> Iterator[None]:
    """Uses the files as they are now for the whole block, so an edit cannot affect later stages."""
    global _frozen
    forget_if_edited()
    _frozen = {}
    try:
        yield
    finally:
        _frozen = None
