"""Changes a parsed template so that it pays for its work, and its output knows its origin."""

from collections.abc import Callable
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.visitor import NodeTransformer

from orchestrator.config.templating.fragments import inserted, written
from orchestrator.config.templating.limits import descend, spend, weigh
from orchestrator.config.templating.values import as_text

BODIES = (nodes.Template, nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)
LOADS = (nodes.Include, nodes.Import, nodes.FromImport)
NO_VALUES = (nodes.Slice, nodes.NSRef, nodes.TemplateData)


def _weighed(value: Any) -> Any:
    weigh(value)
    return value


def _hook(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jinja never works out a filter that takes the context while it compiles."""
    return pass_context(lambda _, *arguments: function(*arguments))


# Filters, since a call costs far more in the sandbox. The space keeps them out of templates.
HOOKS = {
    f" {function.__name__}": _hook(function)
    for function in (written, inserted, as_text, descend, spend, _weighed)
}


def _through(function: Callable[..., Any], node: nodes.Expr, *constants: Any) -> nodes.Filter:
    arguments = [nodes.Const(each) for each in constants]
    name = f" {function.__name__}"
    return nodes.Filter(node, name, arguments, [], None, None, lineno=node.lineno)


def _statement(function: Callable[[int], None], number: int, line: int) -> nodes.ExprStmt:
    return nodes.ExprStmt(_through(function, nodes.Const(number, lineno=line)), lineno=line)


class Rewriter(NodeTransformer):
    def __init__(self, file: str) -> None:
        self._file = file

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        statements = sum(1 for _ in node.find_all(nodes.Stmt)) if isinstance(node, BODIES) else 0
        super().generic_visit(node)
        match node:
            case nodes.Output():
                node.nodes = [self._printed(child) for child in node.nodes]
            case nodes.FilterBlock():
                node.filter = self._printed(node.filter)
            case nodes.CallBlock(call=nodes.Filter(node=nodes.Call() as call)):
                node.call = call  # the compiler takes nothing else here
            case nodes.Concat():
                node.nodes = [_through(as_text, child) for child in node.nodes]
            case nodes.EvalContextModifier():
                return getattr(node, "body", [])  # `autoescape` is for HTML
        if isinstance(node, BODIES):
            node.body.insert(0, _statement(spend, 1 + statements, node.lineno))
        if isinstance(node, LOADS):
            node.with_context = True  # or else Jinja keeps the result for the next rendering
            return [_statement(descend, 1, node.lineno), node, _statement(descend, -1, node.lineno)]
        is_read = getattr(node, "ctx", "load") == "load"
        if is_read and isinstance(node, nodes.Expr) and not isinstance(node, NO_VALUES):
            return _through(_weighed, node)
        return node

    def _printed(self, node: nodes.Expr) -> nodes.Filter:
        if isinstance(node, nodes.TemplateData):
            text = _through(_weighed, nodes.Const(node.data, lineno=node.lineno))
            return _through(written, text, self._file, node.lineno)
        return _through(inserted, node, self._file, node.lineno)
