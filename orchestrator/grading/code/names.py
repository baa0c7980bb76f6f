"""Decides which of the names in a row's tests the reply may supply. Code that could supply `abs`,
`math` or a forgotten helper would judge itself."""

import ast
import builtins
import sys
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.errors import GraderError

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class Names(NamedTuple):
    own: tuple[str, ...]
    """The reply's."""
    modules: tuple[str, ...]
    """To import before the reply starts, so that a missing one is the tests' fault."""


def resolve(trees: Sequence[ast.Module], entry_point: str | None, reference: ast.Module) -> Names:
    nodes = [node for tree in trees for node in ast.walk(tree)]
    used = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
    bound = {name for node in nodes for name in _bound_by(node)}
    free = {name for name in used - bound if not name.startswith("__")}
    holders = {
        n.value.id for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.value, ast.Name)
    }
    defined = {node.name: node for node in reference.body if isinstance(node, Definition)}
    modules = (free & holders & sys.stdlib_module_names) - defined.keys() - {entry_point}
    unknown = free - modules - vars(builtins).keys()
    if entry_point:
        own = {entry_point, *(n for n in unknown if isinstance(defined.get(n), ast.ClassDef))}
    elif defined:  # a built-in's name is the reply's only if the tests are about nothing else
        own = unknown & defined.keys() or free & defined.keys()
    else:
        own = unknown - holders  # `np.allclose` lacks an import
    if (undefined := sorted(unknown - own)) and "*" not in bound:
        raise GraderError(f"the tests use `{undefined[0]}`, which they don't define or import")
    if not any(isinstance(node, ast.Try) for node in nodes):  # which may allow for a missing one
        modules |= {a.name for n in nodes if isinstance(n, ast.Import) for a in n.names}
    return Names(tuple(sorted(own)), tuple(sorted(modules)))


def _bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            return [name]
        case ast.alias(name=name, asname=other):
            return [other or name.partition(".")[0]]
    own = getattr(node, "name", None)  # a definition, an `except ... as` or a pattern
    return [own] if isinstance(own, str) else []
