import random
import tomllib

import pytest
import tomli_w

from orchestrator.config.keys import join_key, split_key
from orchestrator.config.toml_syntax import key_lines

TRICKY = '''\
# [not.a.table]
title = """
[fake]
key = "x" \\""" ""
"""
literal = \'\'\'a = 1
\'\'\'\'
"dotted.name" . 'b#' = 1979-05-27 07:32:00.5  # c = 2
[a.b]
[a]
list = [
  1.5, # 2,
  { x = 1, y.z = [[], ["]"]] },
]
[[e]]
[[e.g]]
[[e]]
[e.t]
k = 1
[[e.g]]
[[ e.g ]]
"" = 1
'''


@pytest.mark.parametrize(
    ("key", "line"),
    [
        ("title", 2), ("literal", 6), ('"dotted.name"."b#"', 8), ("a.b", 9), ("a", 10),
        ("a.list.0", 12), ("a.list.1.y.z.1.0", 13), ("e", 15), ("e.0.g.0", 16), ("e.1", 17),
        ("e.1.t.k", 19), ("e.1.g.0", 20), ('e.1.g.1.""', 22),
    ],
)  # fmt: skip
def test_a_key_is_found_on_its_line(key, line):
    assert key_lines(TRICKY)[split_key(key)] == line


def all_keys(node, parts=()):
    items = (
        node.items() if isinstance(node, dict) else enumerate(node) if type(node) is list else ()
    )
    for key, value in items:
        yield (*parts, str(key))
        yield from all_keys(value, (*parts, str(key)))


def test_the_keys_are_exactly_those_that_tomllib_reads():
    rng = random.Random(0)

    def text():
        return "".join(rng.choices("ab1 .#=[]{},\"'\\\n\té\xa0\u2028", k=rng.randrange(6)))

    def value(depth):
        kind = rng.randrange(6 if depth < 4 else 3)
        if kind < 3:
            return (text(), rng.random(), True)[kind]
        if kind == 3:
            return {text(): value(depth + 1) for _ in range(rng.randrange(4))}
        long = {"long": "x" * 99}  # makes tomli-w write an array of tables
        return [value(depth + 1) if kind == 4 else long | {text(): value(depth + 1)} for _ in "ab"]

    sources = [
        tomli_w.dumps({text(): value(0) for _ in range(4)}, multiline_strings=n % 2 == 0)
        for n in range(300)
    ]
    for source in (TRICKY, *sources):
        keys = set(all_keys(tomllib.loads(source)))
        assert key_lines(source).keys() == keys
        assert all(split_key(join_key(parts)) == parts for parts in keys)
