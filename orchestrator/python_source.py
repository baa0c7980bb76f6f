"""Reads what a Python module defines from its source, without running any of it."""

import ast
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import lru_cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from inspect import Parameter, Signature
from pathlib import Path
from typing import NamedTuple

MAX_SOURCE_BYTES = 10_000_000
UNREADABLE_SOURCE = (OSError, SyntaxError, ValueError, RecursionError, MemoryError)

Function = ast.FunctionDef | ast.AsyncFunctionDef


class ModuleSource(NamedTuple):
    bindings: Mapping[str, list[ast.AST]]
    """For each top-level name, the statements that may bind it. `*` stands for any name."""

    def may_define(self, name: str) -> bool:
        return any(each in self.bindings for each in (name, "*", "__getattr__"))

    @property
    def functions_and_classes(self) -> list[str]:
        return [
            name
            for name, nodes in self.bindings.items()
            if any(isinstance(node, Function | ast.ClassDef) for node in nodes)
        ]


def find_source_file(module: str) -> str | None:
    """Returns a module's file, "" if it has none, or None if the module is not installed."""
    if module.endswith(".py"):
        return module
    # `find_spec` imports the packages above a module, so it is given only the outermost one.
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


def read_source(file: str) -> ModuleSource:
    """Raises one of `UNREADABLE_SOURCE` if the file cannot be read or parsed."""
    if os.path.exists(file) and not os.path.isfile(file):  # noqa: PTH110, PTH113 (never raise)
        raise OSError(0, "is not a file")
    with Path(file).open("rb") as content:
        return _parse(content.read(MAX_SOURCE_BYTES))


def read_signature(import_path: str) -> Signature | None:
    """Returns a function's signature, if its source shows it. Every default is given as None."""
    module, _, name = import_path.rpartition(":")
    file = find_source_file(module)
    if not file or not file.endswith(".py"):
        return None
    try:
        nodes = read_source(file).bindings.get(name, [])
        # A decorator or a second binding may change the signature.
        if len(nodes) != 1 or not isinstance(nodes[0], Function) or nodes[0].decorator_list:
            return None
        return Signature(list(_parameters(nodes[0].args)))
    except UNREADABLE_SOURCE:
        return None


def _parameters(arguments: ast.arguments) -> Iterator[Parameter]:
    positional = [*arguments.posonlyargs, *arguments.args]
    for number, each in enumerate(positional):
        is_named = number >= len(arguments.posonlyargs)
        kind = Parameter.POSITIONAL_OR_KEYWORD if is_named else Parameter.POSITIONAL_ONLY
        has_default = number >= len(positional) - len(arguments.defaults)
        yield Parameter(each.arg, kind, default=None if has_default else Parameter.empty)
    for each, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        default = None if value else Parameter.empty
        yield Parameter(each.arg, Parameter.KEYWORD_ONLY, default=default)
    if arguments.kwarg:
        yield Parameter(arguments.kwarg.arg, Parameter.VAR_KEYWORD)


@lru_cache(maxsize=32)
def _parse(source: bytes) -> ModuleSource:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
    bindings: dict[str, list[ast.AST]] = {}
    for name, node in _bindings(tree):
        bindings.setdefault(name, []).append(node)
    return ModuleSource(bindings)


def _bindings(tree: ast.Module) -> Iterator[tuple[str, ast.AST]]:
    pending: list[ast.AST] = list(tree.body)
    while pending:
        node = pending.pop()
        if isinstance(node, Function | ast.ClassDef):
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
