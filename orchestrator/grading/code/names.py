"""Decides which of the names in a row's tests the reply may supply. Code that could supply `abs`,
`math` or a forgotten helper would judge itself."""

import ast
import builtins
import re
import symtable
import sys
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.errors import GraderError

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
HOLDER = re.compile(r"\b([^\W\d]\w*+)\.[^\W\d]")
STAR_IMPORT = re.compile(r"\bimport +\*")


class Names(NamedTuple):
    own: tuple[str, ...]
    """The reply's."""
    modules: tuple[str, ...]
    """Standard ones that the tests use without importing them."""


def resolve(
    sources: Sequence[str], entry_point: str | None, reference: ast.Module, statement: str
) -> Names:
    """`statement` is what the row says apart from its tests."""
    used, bound = set[str](), set[str]()
    for source in filter(None, sources):
        _collect(_symbols(source), used, bound)
    free = {name for name in used - bound if not name.startswith("__")}
    text = "\n".join(sources)
    holders = set(HOLDER.findall(text))
    defined = {node.name: node for node in reference.body if isinstance(node, Definition)}
    modules = (free & holders & sys.stdlib_module_names) - defined.keys() - {entry_point}
    unknown = free - modules - vars(builtins).keys()
    if entry_point:
        own = {entry_point, *(n for n in unknown if isinstance(defined.get(n), ast.ClassDef))}
    elif defined:  # a built-in's name is the reply's only if the tests are about nothing else
        own = unknown & defined.keys() or free & defined.keys()
    else:
        own = unknown - holders  # `np.allclose` lacks an import
        # A name that the task never mentions, beside one that it does, is a forgotten helper.
        own = own & set(re.findall(r"\w+", statement)) or own
    if (undefined := sorted(unknown - own)) and not STAR_IMPORT.search(text):
        raise GraderError(f"the tests use `{undefined[0]}`, which they don't define or import")
    return Names(tuple(sorted(own)), tuple(sorted(modules)))


def _symbols(source: str) -> symtable.SymbolTable:
    try:
        with warnings.catch_warnings(action="ignore"):
            return symtable.symtable(source, "tests.py", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise GraderError(f"the tests are not valid Python: {error}") from None


def _collect(table: symtable.SymbolTable, used: set[str], bound: set[str]) -> None:
    """The globals that are read, and those that are set."""
    for symbol in table.get_symbols():
        is_global = table.get_type() == "module" or symbol.is_global()
        if is_global and (symbol.is_assigned() or symbol.is_imported()):
            bound.add(symbol.get_name())
        elif is_global and symbol.is_referenced():
            used.add(symbol.get_name())
    for inner in table.get_children():
        _collect(inner, used, bound)
