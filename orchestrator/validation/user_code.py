"""Looks for the user's functions in their source, which is read and never run."""

import ast
import os
import sys
import warnings
from collections.abc import Iterator
from functools import lru_cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from orchestrator.config.graders import (
    GRADER_KEYWORDS,
    PythonGraderConfig,
    ScriptGraderConfig,
    unknown_keyword,
)
from orchestrator.config.issues import Issue
from orchestrator.config.run import Config
from orchestrator.errors import did_you_mean, did_you_mean_file

MAX_SOURCE_BYTES = 10_000_000
Definition = ast.FunctionDef | ast.AsyncFunctionDef


def plugin_faults(config: Config) -> Iterator[Issue]:
    for name in ("advantage", "loss"):
        if ":" in (import_path := getattr(config.algorithm, name)):
            yield from _faults(f"algorithm.{name}", import_path, is_grader=False)
    for number, environment in enumerate(config.environment):
        for name, import_path in environment.needs.import_paths.items():
            yield from _faults(f"environment.{number}.{name}", import_path, is_grader=False)
        yield from _missing(f"environment.{number}", environment.needs.files)
    for number, each in enumerate(config.evaluation.sets):
        for index, path in enumerate(each.tools or ()):
            yield from _faults(f"evaluation.sets.{number}.tools.{index}", path, is_grader=False)
    for key, graders in config.grader_lists():
        for number, grader in enumerate(graders):
            if isinstance(grader, PythonGraderConfig):
                yield from _faults(f"{key}.{number}.function", grader.function, is_grader=True)
            elif isinstance(grader, ScriptGraderConfig):
                files = {f"files.{index}": file for index, file in enumerate(grader.files)}
                yield from _missing(f"{key}.{number}", {"script": grader.script} | files)


def _missing(key: str, files: dict[str, str]) -> Iterator[Issue]:
    for name, file in files.items():
        if not os.path.isfile(file):  # noqa: PTH113 (never raises)
            message = f"there is no file {file}{did_you_mean_file(Path(file))}"
            yield Issue(f"{key}.{name}", message)


def _faults(key: str, import_path: str, is_grader: bool) -> Iterator[Issue]:
    module, _, name = import_path.rpartition(":")
    file = module if module.endswith(".py") else _find_module(module)
    if file is None:
        message = (
            f'no module `{module}` is installed; install it, or name a file: "./file.py:{name}"'
        )
        yield Issue(key, message)
        return
    if not file.endswith(".py"):
        yield Issue(key, f"skipped looking for `{name}`: `{module}` has no source", "note")
        return
    try:
        tree = _parse(_source(file))
    except OSError as error:
        yield Issue(key, f"{file}: {str(error.strerror).lower()}{did_you_mean_file(Path(file))}")
    except SyntaxError as error:
        yield Issue(key, f"not valid Python: {error.msg}", file=file, line=error.lineno)
    except (ValueError, RecursionError, MemoryError) as error:
        yield Issue(key, f"{file} is not valid Python: {error}")
    else:
        if fault := _definition_fault(tree, name, is_grader):
            yield Issue(key, f"{module} {fault}")


def _find_module(module: str) -> str | None:
    """Its file. `find_spec` would import the packages above a module, so it gets only the first."""
    first, *rest = module.split(".")
    try:
        spec = find_spec(first)
    except (ImportError, ValueError):
        return None
    for part in rest:
        folders = spec.submodule_search_locations if spec else None
        spec = PathFinder.find_spec(part, list(folders)) if folders and part else None
    if spec is None:
        return "" if module in sys.modules else None
    return spec.origin or ""


def _source(file: str) -> bytes:
    if os.path.exists(file) and not os.path.isfile(file):  # noqa: PTH110, PTH113 (never raise)
        raise OSError(0, "is not a file")
    with Path(file).open("rb") as content:
        return content.read(MAX_SOURCE_BYTES)


@lru_cache(maxsize=32)
def _parse(source: bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


@lru_cache(maxsize=32)
def _definition_fault(tree: ast.Module, name: str, is_grader: bool) -> str | None:
    bindings = list(_bindings(tree))
    own = [node for bound, node in bindings if bound == name]
    if not own:
        if any(bound in ("*", "__getattr__") for bound, _ in bindings):
            return None
        functions = (
            bound for bound, node in bindings if isinstance(node, Definition | ast.ClassDef)
        )
        return f"has no function `{name}`{did_you_mean(name, functions)}"
    function = own[0]
    # A decorator or a second binding may change what the name takes.
    if is_grader and len(own) == 1 and isinstance(function, Definition):
        unknown = [each for each in _required(function.args) if each not in GRADER_KEYWORDS]
        if unknown and not function.decorator_list:
            return f"has a `{name}` that {unknown_keyword(unknown[0])}"
    return None


def _bindings(tree: ast.Module) -> Iterator[tuple[str, ast.AST]]:
    """The names that running the module may define."""
    pending: list[ast.AST] = list(tree.body)
    while pending:
        node = pending.pop()
        if isinstance(node, Definition | ast.ClassDef):
            yield node.name, node
            declared = (each for each in ast.walk(node) if isinstance(each, ast.Global))
            yield from ((name, each) for each in declared for name in each.names)
            continue
        if isinstance(node, ast.alias):
            yield node.asname or node.name, node
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, node
        elif isinstance(node, ast.Name) and node.id in ("globals", "exec", "setattr"):
            yield "*", node
        pending += ast.iter_child_nodes(node)


def _required(arguments: ast.arguments) -> list[str]:
    positional = [*arguments.posonlyargs, *arguments.args]
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return [each.arg for each in positional[: len(positional) - len(arguments.defaults)]] + [
        each.arg for each, default in keywords if default is None
    ]
