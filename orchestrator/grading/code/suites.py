"""Turns a row's tests into steps for the checker."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import TypeGuard

from orchestrator.errors import GraderError
from orchestrator.grading.code.checking import Step, Suite
from orchestrator.grading.code.names import Definition, resolve
from orchestrator.grading.code.rows import Problem, parse

Function = ast.FunctionDef | ast.AsyncFunctionDef
# Called on an object of the reply's, these would let it say whether it is what is expected.
COMPARISONS = (
    "startswith", "endswith", "count", "find", "index", "issubset", "issuperset", "isdisjoint",
    "equals",
)  # fmt: skip


@lru_cache(maxsize=1024)
def unit_suite(
    problem: Problem, setup: tuple[str, ...], tests: tuple[str, ...], column: str, split: bool
) -> Suite:
    """With `split`, each assert of a `check` function is a test of its own."""
    reference = ast.Module([], [])
    with suppress(GraderError):  # a bare body is no module
        reference = parse(problem.reference or "", "")
    imports = [node for node in reference.body if isinstance(node, ast.Import | ast.ImportFrom)]
    given = [problem.given, *map(ast.unparse, imports)]
    prepared = [parse(source, column) for source in setup]
    trees = [parse(source, column) for source in tests]
    own, modules = resolve(
        [*given, *setup, *tests], problem.entry_point, reference, problem.statement
    )
    # Imported before the reply starts, so that a missing one is the tests' fault.
    modules += tuple(name for tree in trees for name in _imported(tree.body))
    steps: list[Step] = [(source, "given") for source in given]
    steps += [(f"import {module}", "given") for module in modules]
    steps += [(source, "setup") for source in setup]
    for source, tree in zip(tests, trees, strict=True):
        steps += _steps(source, tree, problem.entry_point, split)
    known = f"{problem.starter}\n{problem.reference}"
    suite = Suite(
        steps=tuple(step for step in steps if step[0]),
        own=own,
        classes=tuple(ast.unparse(n) for t in prepared for n in t.body if type(n) is ast.ClassDef),
        refused=tuple(name for name in COMPARISONS if f"def {name}(" not in known),
    )
    if not suite.size:
        raise GraderError(f"`{column}` holds no test; write asserts, or a `check(candidate)`")
    return suite


def _steps(source: str, tree: ast.Module, entry_point: str | None, split: bool) -> Iterator[Step]:
    body = [inner for node in tree.body for inner in _unguarded(node)]
    check = next((n for n in body if isinstance(n, Function) and n.name == "check"), None)
    if (
        check
        and entry_point
        and check.args.args
        and any(map(_tests_something, [*check.body, tree]))
    ):
        candidate = f"__solution__({entry_point!r})"
        can_split = split and not any(isinstance(node, ast.Return) for node in ast.walk(check))
        statements = list(_statements(check.body)) if can_split else []
        if any(role == "test" for _, role in statements):
            yield f"{source}\n{check.args.args[0].arg} = {candidate}", "setup"
            yield from statements
        else:
            yield f"{source}\ncheck({candidate})", "test"
    else:
        yield from _statements(body)
    for node in body:
        if isinstance(node, ast.ClassDef):
            methods = (each.name for each in node.body if _is_test(each, free_parameters=1))
            yield from ((f"__method__({node.name}, {name!r})", "test") for name in methods)
        elif _is_test(node, free_parameters=0) and not _is_called(node.name, body):
            yield f"__finish__({node.name}())", "test"


def _statements(body: list[ast.stmt]) -> Iterator[Step]:
    checkers = {n.name for n in body if isinstance(n, Function) and _tests_something(n)}
    for node in body:
        uses_one = any(isinstance(n, ast.Name) and n.id in checkers for n in ast.walk(node))
        is_test = not isinstance(node, Definition) and (uses_one or _tests_something(node))
        yield ast.unparse(node), "test" if is_test else "setup"


def _tests_something(tree: ast.AST) -> bool:
    return any(
        isinstance(node, ast.Raise)
        or (isinstance(node, ast.Assert) and not _is_always_true(node.test))
        or (isinstance(node, ast.Attribute) and node.attr.startswith(("assert", "raises")))
        for node in ast.walk(tree)
    )


def _is_always_true(node: ast.expr) -> bool:
    if isinstance(node, ast.Tuple) and node.elts:
        raise GraderError(f"`assert {ast.unparse(node):.80}` can't fail; remove the brackets")
    return isinstance(node, ast.Constant) and bool(node.value)


def _is_test(node: ast.stmt, free_parameters: int) -> TypeGuard[Function]:
    """One that takes more is a helper, as there are no fixtures."""
    if not (isinstance(node, Function) and node.name.startswith("test")):
        return False
    needs_more = len(node.args.args) - len(node.args.defaults) > free_parameters
    if needs_more and (node.decorator_list or node.name.startswith("test_")):
        raise GraderError(f"`{node.name}` takes arguments, and there are no fixtures; remove them")
    return not needs_more


def _is_called(name: str, body: list[ast.stmt]) -> bool:
    return any(ast.unparse(node) == f"{name}()" for node in body if isinstance(node, ast.Expr))


def _imported(body: list[ast.stmt]) -> Iterator[str]:
    for node in body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, Function):
            yield from _imported(node.body)


def _unguarded(node: ast.stmt) -> list[ast.stmt]:
    """What is under `if __name__ == "__main__"` counts, but for starting a test runner."""
    if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test):
        return [inner for inner in node.body if "test.main(" not in ast.unparse(inner)]
    return [node]
