"""No key is ever ignored. This goes by a key's name alone; other tests see each one's effect."""

import ast

from orchestrator.config.fields import all_keys
from tests.project import ROOT

PACKAGE = ROOT / "orchestrator"
SCHEMAS = PACKAGE / "config"
ONLY_JUDGE = {PACKAGE / "checks" / name for name in ("idle.py", "unheeded.py")}
READ_AS_WRITTEN = {"tags", "zip", "exclude"}
"""From a config's tables, by a string."""


def names_read(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            yield node.attr
        elif isinstance(node, ast.Constant) and node.value in READ_AS_WRITTEN:
            yield node.value


def test_the_package_reads_every_key_outside_its_schema():
    read, methods = set(), []
    for file in set(PACKAGE.rglob("*.py")) - ONLY_JUDGE:
        tree = ast.parse(file.read_bytes())
        if file.is_relative_to(SCHEMAS):
            classes = (node for node in tree.body if isinstance(node, ast.ClassDef))
            methods += (m for c in classes for m in c.body if isinstance(m, ast.FunctionDef))
        else:
            read.update(names_read(tree))
    # A schema's method reads a key on behalf of whoever calls it.
    read.update([name for each in methods if each.name in read for name in names_read(each)])
    assert [".".join(key) for key in all_keys() if key[-1] not in read] == []
