"""Compiles a `RowTemplate` with Jinja, in a sandbox, and finds the columns that it reads."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jinja2 import StrictUndefined, Template, TemplateSyntaxError, UndefinedError, meta, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from orchestrator.data.rows import find_column
from orchestrator.errors import InputError, describe_error
from orchestrator.records import Image

NUMERAL = re.compile(r"\s*[-+]?\d+(\.\d+)?\s*")
NULL_FIX = "fill it in, or test it with `{% if ... %}`"


class NullError(UndefinedError):
    """A template uses a value that is null."""


class _Null(StrictUndefined):
    """A null column. It can be tested like None, but never renders as the text `None`."""

    __slots__ = ()

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return other is None or isinstance(other, _Null)

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return not self == other


def _column(row: Mapping[str, Any], key: str) -> Any:
    if (value := row[key]) is None:
        return _Null(f"the column `{key}` is null or an empty cell; {NULL_FIX}", exc=NullError)
    return value


def _require_printable(value: Any) -> Any:
    if value is None:
        raise NullError(f"a value that it uses is null; {NULL_FIX}")
    if isinstance(value[0] if isinstance(value, list) and value else value, Image):
        raise InputError("an image cannot be written as text; put <image> where it is to be shown")
    return value


class _RowEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset("+*")

    def getattr(self, obj: Any, attribute: str) -> Any:
        """`order.items` means the column, not the method that every dict has."""
        if isinstance(obj, dict) and (key := find_column(obj, attribute)) is not None:
            return _column(obj, key)
        return super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Rejects arithmetic on text. Every CSV cell is text, and "2" + "3" would give "23"."""
        numerals = [isinstance(side, str) and NUMERAL.fullmatch(side) for side in (left, right)]
        if all(numerals) if operator == "+" else any(numerals):
            raise InputError(
                f"{left!r:.40} {operator} {right!r:.40} has a number that is text; write "
                "`column | int` or `column | float` to calculate, or `~` to join"
            )
        return super().call_binop(context, operator, left, right)


JINJA = _RowEnvironment(
    undefined=StrictUndefined, finalize=_require_printable, keep_trailing_newline=True
)
del JINJA.filters["random"], JINJA.globals["lipsum"]  # their output would not depend on the seed
JINJA.tests["none"] = lambda value: value is None or isinstance(value, _Null)


class CompiledTemplate(NamedTuple):
    template: Template
    names: frozenset[str]
    columns: tuple[str, ...]
    all_columns: tuple[str, ...]

    def render(self, row: Mapping[str, Any]) -> str:
        return self.template.render(
            {n: _column(row, key) for n in self.names if (key := find_column(row, n)) is not None}
        )


def compile_template(source: str, key: str) -> CompiledTemplate:
    """`key` is the config key that holds the template, for error messages."""
    try:
        tree = JINJA.parse(source)
        names = frozenset(node.name for node in tree.find_all(nodes.Name))
        (columns, all_columns), template = _columns(tree), JINJA.from_string(source)
    except Exception as error:  # a deeply nested one fails in Python's own compiler
        reason = error.message if isinstance(error, TemplateSyntaxError) else describe_error(error)
        raise InputError(
            f"`{key}` is not valid Jinja ({str(reason).rstrip('.')}); write a column as "
            "{{ name }}, with `_` for its spaces, and put other braces between {% raw %} and "
            "{% endraw %}"
        ) from None
    template.globals = dict(template.globals)  # a ChainMap, which is slow to copy for each row
    return CompiledTemplate(template, names, columns, all_columns)


def _columns(tree: nodes.Template) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The required columns, and all columns."""
    guards = ("defined", "undefined", "default", "d")
    optional = {
        _path(node.node)
        for node in tree.find_all((nodes.Test, nodes.Filter))
        if isinstance(node, nodes.Test | nodes.Filter) and node.name in guards
    }
    from_row = meta.find_undeclared_variables(tree)
    paths = [path for path in dict.fromkeys(_paths(tree)) if path[0] in from_row]
    required = (p for p in paths if not any(p[: n + 1] in optional for n in range(len(p))))
    return tuple(map(".".join, required)), tuple(map(".".join, paths))


def _paths(node: nodes.Node) -> Iterator[tuple[str, ...]]:
    if path := _path(node):
        yield path
        return
    for child in node.iter_child_nodes():
        is_method = isinstance(node, nodes.Call) and child is node.node
        yield from _paths(child.node if is_method and isinstance(child, nodes.Getattr) else child)


def _path(node: nodes.Node | None) -> tuple[str, ...]:
    """The names in `a`, `a.b` or `a["b"]`. Empty for any other node."""
    match node:
        case nodes.Name(name=name):
            return (name,)
        case (
            nodes.Getattr(node=outer, attr=key)
            | nodes.Getitem(node=outer, arg=nodes.Const(value=str(key)))
        ):
            return (*path, key) if (path := _path(outer)) else ()
    return ()
