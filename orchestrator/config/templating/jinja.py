"""Jinja's sandbox as configs use it, and the loader of a template's files.

Templates are compiled to produce a `Fragment` instead of plain text. Jinja's own filters, tests and
functions are all available, except the random ones.
"""

import os
from collections.abc import Callable, Iterator, MappingView, MutableMapping
from contextlib import suppress
from functools import lru_cache, wraps
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from jinja2 import (
    BaseLoader,
    Environment,
    StrictUndefined,
    Template,
    TemplateError,
    TemplateNotFound,
    TemplateSyntaxError,
    meta,
    nodes,
    pass_context,
)
from jinja2.filters import FILTERS as JINJA_FILTERS
from jinja2.filters import do_indent, do_trim
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from orchestrator.config.files import MAX_CHARACTERS, normalize_path, read_config_text
from orchestrator.config.issues import Location
from orchestrator.config.templating.output import (
    Fragment,
    as_text,
    check_data,
    join_fragments,
    literal_fragment,
    value_fragment,
)
from orchestrator.errors import InputError, did_you_mean, did_you_mean_file
from orchestrator.text_files import open_text


class _Compiled(NamedTuple):
    code: CodeType
    reads: frozenset[str]
    """The variables that it takes from outside."""
    sets: frozenset[str]
    """The variables that it always sets."""
    includes: tuple[str, ...]
    """The files that it includes by a literal name, in any branch."""


class TemplateLoader(BaseLoader):
    """Loads one template and the files that it includes, which must lie in or below its folder."""

    def __init__(self, path: Path) -> None:
        self.main = str(path)
        self.texts = {self.main: read_config_text(path)}
        """The source of each file that has been loaded."""
        self.missed_a_file = False
        """Whether a file was not found, which `ignore missing` allows."""
        self._root = os.path.realpath(path.parent)
        self._lines: dict[str, list[str]] = {}

    def render(self, variables: dict[str, Any]) -> Fragment:
        output = _ConfigSandbox(self).get_template(self.main).render(variables)
        assert isinstance(output, Fragment)
        return output

    def load(
        self,
        environment: Environment,
        name: str,
        globals: MutableMapping[str, Any] | None = None,  # noqa: A002
    ) -> Template:
        return Template.from_code(environment, self._compiled(name).code, globals or {})

    def location(self, file: str, line: int) -> Location:
        if file not in self._lines:
            self._lines[file] = self.texts[file].split("\n")
        line = min(line, len(self._lines[file]))
        return Location(file, line, self._lines[file][line - 1])

    def reload(self, texts: dict[str, str]) -> bool:
        """Loads the files of an earlier rendering, but only if none of them has changed."""
        with suppress(InputError, TemplateNotFound):
            included = {file: self._read(Path(file)) for file in texts if file != self.main}
            if self.texts | included == texts:
                self.texts |= included
                return True
        return False

    def find_variables(self) -> frozenset[str]:
        """The variables that any branch reads. This also loads the files of branches not taken."""
        names, seen = set[str](), set[str]()
        pending = [(file, frozenset[str]()) for file in reversed(self.texts)]
        while pending:
            file, shadowed = pending.pop()
            if file not in seen:
                seen.add(file)
                with suppress(InputError, TemplateError):  # reported when that branch is taken
                    compiled = self._compiled(file)
                    names |= compiled.reads - shadowed
                    pending += [(each, shadowed | compiled.sets) for each in compiled.includes]
        return frozenset(names)

    def _compiled(self, file: str) -> _Compiled:
        if file not in self.texts:
            self.texts[file] = self._read(Path(file))
        try:
            return _compile(file, self.texts[file])
        except (RecursionError, SyntaxError, MemoryError):  # from Python's own compiler
            raise InputError(f"{file} nests too deeply") from None
        except ValueError:  # Python refuses to read a number of thousands of digits
            raise InputError(f"{file} has a number that is too long") from None

    def _read(self, path: Path) -> str:
        if "\0" in str(path) or not Path(os.path.realpath(path)).is_relative_to(self._root):
            raise InputError(
                f"{path} is outside the folder of {self.main}; move it there, or use `extends`"
            )
        if not os.path.isfile(path):  # noqa: PTH113 (never raises)
            self.missed_a_file = True
            raise TemplateNotFound(str(path), f"there is no file {path}{did_you_mean_file(path)}")
        with open_text(path) as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{path} has more than {MAX_CHARACTERS:,} characters")
        return text


class _ConfigSandbox(ImmutableSandboxedEnvironment):
    concat = staticmethod(join_fragments)  # type: ignore[assignment]

    def __init__(self, loader: TemplateLoader | None = None) -> None:
        # The optimizer would evaluate expressions while it compiles, outside the limits.
        super().__init__(
            loader=loader, undefined=StrictUndefined, keep_trailing_newline=True, optimized=False
        )
        self.filters = FILTERS | HOOKS
        del self.globals["lipsum"]  # it is random

    def join_path(self, template: str, parent: str) -> str:
        name = template + ""  # raises if it is undefined
        return os.fspath(normalize_path(Path(parent).parent / name))

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        return _materialized(super().call(context, function, *arguments, **named))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A table's key comes before a method of the same name, such as `items`."""
        if isinstance(obj, dict) and (attribute in obj or not hasattr(obj, attribute)):
            return self.getitem(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, dict) and isinstance(argument, str) and argument not in obj:
            return self.undefined(f"the table has no `{argument}`, only {list(obj)[:20]}")
        return super().getitem(obj, argument)


def _materialized(result: Any) -> Any:
    """Turns a lazy sequence into a list, which is a TOML value and can be read twice."""
    is_lazy = isinstance(result, Iterator | MappingView | range)
    return list(result) if is_lazy else result


def _on_data(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a filter so that it takes and returns only plain data."""
    own_arguments = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def checked(*arguments: Any, **named: Any) -> Any:
        check_data([arguments[own_arguments:], named])
        return _materialized(function(*arguments, **named))

    return checked


def _trim(text: Any, chars: str | None = None) -> str:
    return text.trimmed() if isinstance(text, Fragment) and not chars else do_trim(text, chars)


def _indent(text: Any, *arguments: Any, **named: Any) -> str:
    """A macro's output stays TOML, in which indentation means nothing."""
    return text if isinstance(text, Fragment) else do_indent(text, *arguments, **named)


def _string(value: Any) -> str:
    return "".join(as_text(value))  # the join makes a fragment plain text


_OWN_FILTERS: dict[str, Callable[..., Any]] = {"indent": _indent, "string": _string, "trim": _trim}
FILTERS = {
    name: function if name in ("default", "d") else _on_data(function)
    for name, function in (JINJA_FILTERS | _OWN_FILTERS).items()
    if name != "random"
}


def _as_hook(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jinja never evaluates a filter that takes the context while it compiles."""
    return pass_context(lambda _, *arguments: function(*arguments))


# Filters that only `_OutputTagger` inserts. A template cannot spell a name with a space.
HOOKS = {
    f" {function.__name__}": _as_hook(function)
    for function in (literal_fragment, value_fragment, as_text)
}


class _OutputTagger(NodeTransformer):
    """Rewrites a parsed template so that all it prints is a `Fragment` that knows its line."""

    def __init__(self, file: str) -> None:
        self._file = file

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        super().generic_visit(node)
        match node:
            case nodes.Output():
                node.nodes = [self._tagged(child) for child in node.nodes]
            case nodes.FilterBlock():
                node.filter = self._tagged(node.filter)
            case nodes.Concat():  # so that `~` spells values as TOML does: `true`, not `True`
                node.nodes = [_through(as_text, child) for child in node.nodes]
            case nodes.Include() | nodes.Import() | nodes.FromImport():
                node.with_context = True  # so that it sees the variables
            case nodes.EvalContextModifier():
                return getattr(node, "body", [])  # `autoescape` is for HTML
        return node

    def _tagged(self, node: nodes.Expr) -> nodes.Filter:
        if isinstance(node, nodes.TemplateData):
            text = nodes.Const(node.data, lineno=node.lineno)
            return _through(literal_fragment, text, self._file, node.lineno)
        return _through(value_fragment, node, self._file, node.lineno)


def _through(hook: Callable[..., Any], node: nodes.Expr, *constants: Any) -> nodes.Filter:
    arguments = [nodes.Const(each) for each in constants]
    return nodes.Filter(node, f" {hook.__name__}", arguments, [], None, None, lineno=node.lineno)


@lru_cache(maxsize=256)
def _compile(file: str, source: str) -> _Compiled:
    """Evaluates nothing. The source is part of the cache key, so an edited file is never stale."""
    jinja = _ConfigSandbox()
    tree = jinja.parse(source, file, file)
    for used in tree.find_all(nodes.Filter):
        if used.name not in FILTERS:
            problem = f"there is no filter `{used.name}`{did_you_mean(used.name, FILTERS)}"
            raise TemplateSyntaxError(problem, used.lineno, file, file)
    named = filter(None, meta.find_referenced_templates(tree))
    includes = tuple(jinja.join_path(name, file) for name in named)
    targets = (node.target for node in tree.body if isinstance(node, nodes.Assign))
    sets = frozenset(target.name for target in targets if isinstance(target, nodes.Name))
    _OutputTagger(file).visit(tree).set_environment(jinja)
    # This is `meta.find_undeclared_variables`, which always runs the optimizer.
    tracker = meta.TrackingCodeGenerator(jinja)
    tracker.optimizer = None
    tracker.visit(tree)
    reads = frozenset(tracker.undeclared_identifiers)
    return _Compiled(jinja.compile(tree, file, file), reads, sets, includes)
