"""Templates that are filled in from a row, for prompts, observations and judges' rubrics.

Most are only text and `{{ name }}`. Those are filled in here, since importing Jinja would take a
tenth of a `validate`, and setting it up for a row takes longer than the filling in.
"""

import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from orchestrator.data.rows import ABSENT, column_value

if TYPE_CHECKING:
    from orchestrator.data.jinja import CompiledTemplate

NAME_IN_BRACES = re.compile(r"\{\{ *([A-Za-z_]\w*) *\}\}", re.ASCII)
OTHER_SYNTAX = re.compile(r"\{([{%#]|\Z)|\r")  # Jinja rewrites line endings
JINJA_NAMES = frozenset({
    "true", "True", "false", "False", "none", "None", "not", "self",
    "range", "dict", "cycler", "joiner", "namespace",
})  # fmt: skip


class RowTemplate:
    columns: tuple[str, ...]
    """The columns that a row must have. A nested one is written `a.b`."""
    all_columns: tuple[str, ...]
    """The required and the optional columns, in the order in which the template names them."""

    def __init__(self, source: str, key: str) -> None:
        self._source, self._key = source, key
        self._pieces = NAME_IN_BRACES.split(source)
        texts, names = self._pieces[::2], self._pieces[1::2]
        self._is_plain = JINJA_NAMES.isdisjoint(names) and not any(map(OTHER_SYNTAX.search, texts))
        if self._is_plain:
            self.columns = self.all_columns = tuple(dict.fromkeys(names))
        else:
            self.columns, self.all_columns = self._compiled.columns, self._compiled.all_columns

    def values(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The values that the template reads from the row, by column."""
        return {c: v for c in self.all_columns if (v := _nearest_value(row, c)) is not ABSENT}

    def render(self, row: Mapping[str, Any]) -> str:
        if self._is_plain:
            pieces = self._pieces.copy()
            for n in range(1, len(pieces), 2):
                pieces[n] = column_value(row, pieces[n])
            try:
                return "".join(pieces)
            except TypeError:  # a value is missing, or is not text
                pass
        return self._compiled.render(row)

    @cached_property
    def _compiled(self) -> "CompiledTemplate":
        from orchestrator.data.jinja import compile_template

        return compile_template(self._source, self._key)


@lru_cache(maxsize=256)
def row_template(source: str, key: str) -> RowTemplate:
    """Raises `InputError` if it is not valid Jinja. `key` is the config key that holds it."""
    return RowTemplate(source, key)


def _nearest_value(row: Mapping[str, Any], column: str) -> Any:
    """The value of `a.b`, or that of `a` if `b` is an attribute of it, such as a string method."""
    if (value := column_value(row, column)) is not ABSENT or "." not in column:
        return value
    outer = _nearest_value(row, column.rpartition(".")[0])
    return ABSENT if isinstance(outer, dict) else outer
