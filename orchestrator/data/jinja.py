"""Renders Jinja over a row, for prompts, observations and judges' rubrics."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateSyntaxError, UndefinedError, meta, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from orchestrator.data.rows import ABSENT, column_value, find_column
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


@dataclass(frozen=True)
class RowTemplate:
    """A compiled template, and the columns that it reads."""

    template: Template
    names: frozenset[str]
    columns: tuple[str, ...]
    """The columns that a row must have. A nested one is written `a.b`."""
    all_columns: tuple[str, ...]
    """The required and the optional columns, in the order in which the template names them."""
    pieces: tuple[tuple[str, bool], ...] | None
    """For a template of only text and `{{ name }}`: each piece, and whether it is a name."""

    def values(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The values that the template reads from the row, by column."""
        return {c: v for c in self.all_columns if (v := _nearest_value(row, c)) is not ABSENT}

    def render(self, row: Mapping[str, Any]) -> str:
        values = {
            n: _column(row, key) for n in self.names if (key := find_column(row, n)) is not None
        }
        if self.pieces:  # Jinja takes longer to set up than these take to fill in
            texts = [values.get(text) if is_name else text for text, is_name in self.pieces]
            with suppress(TypeError):  # a value is missing, or is not text
                return "".join(texts)  # type: ignore[arg-type]
        return self.template.render(values)


@lru_cache(maxsize=256)
def compile_template(source: str, key: str) -> RowTemplate:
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
    return RowTemplate(template, names, columns, all_columns, _pieces(tree, all_columns))


def _pieces(tree: nodes.Template, columns: tuple[str, ...]) -> tuple[tuple[str, bool], ...] | None:
    pieces = []
    for node in tree.find_all(nodes.Node):
        if isinstance(node, nodes.TemplateData):
            pieces.append((node.data, False))
        elif isinstance(node, nodes.Name) and node.name in columns:
            pieces.append((node.name, True))
        elif not isinstance(node, nodes.Output):
            return None
    return tuple(pieces)


def _nearest_value(row: Mapping[str, Any], column: str) -> Any:
    """The value of `a.b`, or that of `a` if `b` is an attribute of it, such as a string method."""
    if (value := column_value(row, column)) is not ABSENT or "." not in column:
        return value
    outer = _nearest_value(row, column.rpartition(".")[0])
    return ABSENT if isinstance(outer, dict) else outer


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
