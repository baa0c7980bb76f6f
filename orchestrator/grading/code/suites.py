"""Turns a row's tests into steps for the checker."""

import ast
import builtins
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from orchestrator.errors import GraderError
from orchestrator.grading.code.checking import Step, Suite
from orchestrator.grading.code.rows import Problem, parse

Function = ast.FunctionDef | ast.AsyncFunctionDef
UNITTEST = """
import unittest
__result__ = unittest.TestResult()
{}({!r}).run(__result__)
assert __result__.wasSuccessful(), (__result__.errors + __result__.failures)[0][1][-150:]
"""


@lru_cache(maxsize=1024)
def unit_suite(
    problem: Problem, setup: tuple[str, ...], tests: tuple[str, ...], column: str, split: bool
) -> tuple[Suite, tuple[str, ...]]:
    """The suite, and the names that the reply is expected to define. With `split`, each assert
    of a `check` function is a test of its own."""
    trees = [parse(source, column) for source in tests]
    imports, defined = _outline(problem.reference or "")
    steps: list[Step] = [(problem.given, "given"), (imports, "given")]
    steps += [(source, "setup") for source in setup]
    for source, tree in zip(tests, trees, strict=True):
        steps += _steps(source, tree, problem.entry_point, split)
    own = (problem.entry_point,) if problem.entry_point else defined
    suite = Suite(tuple(step for step in steps if step[0]), own)
    if not suite.size:
        raise GraderError(f"`{column}` holds no test; write asserts, or a `check(candidate)`")
    called = (
        node.func.id
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    )
    return suite, own or tuple({name for name in called if not hasattr(builtins, name)})


def _steps(source: str, tree: ast.Module, entry_point: str | None, split: bool) -> Iterator[Step]:
    check = next((n for n in tree.body if isinstance(n, Function) and n.name == "check"), None)
    if check and entry_point and check.args.args and _tests_something(tree):
        candidate = f"__solution__({entry_point!r})"
        returns = any(isinstance(node, ast.Return) for node in ast.walk(check))
        statements = list(_statements(check.body))
        if split and not returns and any(role == "test" for _, role in statements):
            yield f"{source}\n{check.args.args[0].arg} = {candidate}", "setup"
            yield from statements
        else:
            yield f"{source}\ncheck({candidate})", "test"
        return
    yield from _statements([node for node in tree.body if not _is_main_guard(node)], tree)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and _is_test_function(node):
            yield f"{node.name}()", "test"
        elif isinstance(node, ast.ClassDef) and "TestCase" in "".join(map(ast.unparse, node.bases)):
            methods = (each for each in node.body if isinstance(each, ast.FunctionDef))
            names = (method.name for method in methods if method.name.startswith("test"))
            yield from ((UNITTEST.format(node.name, name), "test") for name in names)


def _statements(body: list[ast.stmt], module: ast.Module | None = None) -> Iterator[Step]:
    checkers = {
        node.name
        for node in (module.body if module else body)
        if isinstance(node, Function) and _tests_something(node)
    }
    for node in body:
        is_definition = isinstance(node, Function | ast.ClassDef)
        uses_one = any(isinstance(n, ast.Name) and n.id in checkers for n in ast.walk(node))
        is_test = not is_definition and (uses_one or _tests_something(node))
        yield ast.unparse(node), "test" if is_test else "setup"


def _tests_something(tree: ast.AST) -> bool:
    """`assert True` does not."""
    return any(
        isinstance(node, ast.Raise)
        or (isinstance(node, ast.Assert) and not _is_always_true(node.test))
        or (isinstance(node, ast.Attribute) and node.attr.startswith(("assert", "raises")))
        for node in ast.walk(tree)
    )


def _is_always_true(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and bool(node.value)


def _is_test_function(node: ast.FunctionDef) -> bool:
    if node.name.startswith("test") and len(node.args.args) > len(node.args.defaults):
        raise GraderError(f"`{node.name}` takes arguments, and there are no fixtures; remove them")
    return node.name.startswith("test")


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)


def _outline(reference: str) -> tuple[str, tuple[str, ...]]:
    """A whole solution's imports, which tests may rely on, and the names that it defines."""
    with suppress(GraderError):  # a bare body has neither
        body = parse(reference, "").body
        imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
        names = (node.name for node in body if isinstance(node, Function | ast.ClassDef))
        return "\n".join(map(ast.unparse, imports)), tuple(names)
    return "", ()
