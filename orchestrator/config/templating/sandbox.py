"""The Jinja environment of configs."""

import os
from collections.abc import Callable, MutableMapping
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import BaseLoader, Environment, StrictUndefined, Template, meta, nodes
from jinja2.environment import TemplateModule
from jinja2.exceptions import TemplateSyntaxError
from jinja2.runtime import Context, LoopContext, TemplateReference, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from orchestrator.config.files import normalize_path
from orchestrator.config.templating import fragments
from orchestrator.config.templating.functions import (
    FILTERS,
    GLOBALS,
    METHODS,
    OPERATORS,
    TESTS,
    Metered,
    calculate,
)
from orchestrator.config.templating.rewriting import HOOKS, Rewriter
from orchestrator.errors import did_you_mean

WITH_ATTRIBUTES = (LoopContext, Namespace, TemplateModule, TemplateReference, Undefined)
FETCH = ContextVar[Callable[[str], Template]]("fetch")
"""Gives the files of the rendering that is under way."""


class Compiled(NamedTuple):
    template: Template
    reads: frozenset[str]
    """The names that it takes from outside."""
    sets: frozenset[str]
    """The names that it always sets."""
    includes: tuple[str, ...]
    """The files that it names outright, in any branch."""


class _Loader(BaseLoader):
    def load(
        self,
        environment: Environment,
        name: str,
        globals: MutableMapping[str, Any] | None = None,  # noqa: A002
    ) -> Template:
        return FETCH.get()(name)


class _ConfigJinja(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(OPERATORS)
    concat = staticmethod(fragments.concat)  # type: ignore[assignment]

    def join_path(self, template: str, parent: str) -> str:
        name = template + ""  # an undefined one says so
        return os.fspath(normalize_path(Path(parent).parent / name))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return calculate(operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        if any(isinstance(obj, kind) and attribute in names for kind, names in METHODS.items()):
            return Metered(attribute, super().getattr(obj, attribute), obj)
        if isinstance(obj, WITH_ATTRIBUTES):
            return super().getattr(obj, attribute)
        return self._missing(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if not isinstance(argument, str):
            return super().getitem(obj, argument)
        if isinstance(obj, dict) and argument not in obj:
            return self._missing(obj, argument)
        return self.getattr(obj, argument)

    def _missing(self, obj: Any, name: str) -> Any:
        if isinstance(obj, dict):
            return self.undefined(f"the table has no `{name}`, only {list(obj)[:20]}")
        return self.undefined(f"this value has no `{name}` that a template may use")


JINJA = _ConfigJinja(
    loader=_Loader(),
    undefined=StrictUndefined,
    keep_trailing_newline=True,
    optimized=False,
    cache_size=0,
)
JINJA.filters = FILTERS | HOOKS
JINJA.tests.update(TESTS)
JINJA.globals = dict(GLOBALS)


@lru_cache(maxsize=256)
def compile_source(file: str, source: str) -> Compiled:
    """The text is part of the cache's key, so a file that has changed is never stale."""
    tree = JINJA.parse(source, file, file)
    for used in tree.find_all(nodes.Filter):
        if used.name not in FILTERS:
            problem = f"there is no filter `{used.name}`{did_you_mean(used.name, FILTERS)}"
            raise TemplateSyntaxError(problem, used.lineno, file, file)
    named = filter(None, meta.find_referenced_templates(tree))
    includes = tuple(JINJA.join_path(name, file) for name in named)
    targets = (node.target for node in tree.body if isinstance(node, nodes.Assign))
    sets = frozenset(target.name for target in targets if isinstance(target, nodes.Name))
    Rewriter(file).visit(tree).set_environment(JINJA)
    template = Template.from_code(JINJA, JINJA.compile(tree, file, file), JINJA.globals)
    return Compiled(template, frozenset(meta.find_undeclared_variables(tree)), sets, includes)
