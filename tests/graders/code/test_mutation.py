"""Code that changes, keeps or returns its arguments scores what it would in plain Python."""

import json
import random

import pytest

from tests.graders.code.grading import grades, rewards

UNIT = {"kind": "unit_tests", "timeout_s": 30}
NODE = "class Node:\n    def __init__(s, v, next=None): s.v, s.next = v, next\n"
REVERSE = "def f(node):\n    last = None\n    while node: node.next, last, node = last, node, node.next\n    return last"
STACK = "class f:\n    def __init__(s, items): s.items = items\n    def push(s, x): s.items.append(x); return len(s.items)"

# Tests, code that passes them, and code that does not.
CASES = {
    "must not change": (
        "a = [3, 1, 2]; assert f(a) == [1, 2, 3]; assert a == [3, 1, 2]",
        "f = sorted",
        "def f(a): a.sort(); return a",
    ),
    "must change": (
        "a = [1, 2]; assert f(a) == 2; assert a == [1]",
        "def f(a): return a.pop()",
        "def f(a): return a[-1]",
    ),
    "by keyword": (
        "a = {1}; assert f(s=a) == 1 and not a",
        "def f(s): return s.pop()",
        "def f(s): return min(s)",
    ),
    "returns itself": (
        "a, t = [1], (2, 3); assert f(a) is a and f(t) is t",
        "def f(a): return a",
        "def f(a): return a[:]",
    ),
    "returns a deep copy": (
        "a = [[1]]; f(a)[0].append(2); assert a == [[1]]",
        "from copy import deepcopy as f",
        "f = list",
    ),
    "inner value": (
        "row = [1]; f(({'k': row},)); assert row == [1, 2]",
        "def f(t): t[0]['k'].append(2)",
        "def f(t): t[0]['k'] = [1, 2]",
    ),
    "equal but another": (
        "a = [1]; f(a); assert type(a[0]) is float",
        "def f(a): a[0] /= 1",
        "def f(a): pass",
    ),
    "passed twice": (
        "a = []; assert f(a, a) == 1",
        "def f(a, b): a.append(0); return len(b)",
        "def f(a, b): return len(b)",
    ),
    "rows that are one list": (
        "g = f(); g[0][0] = 1; assert g == [[1], [0]]",
        "def f(): return [[0], [0]]",
        "def f(): return [[0]] * 2",
    ),
    "default argument": (
        "a = f(1); f(2); assert a == [1]",
        "def f(x): return [x]",
        "def f(x, to=[]): to.append(x); return to",
    ),
    "cached result": (
        "f().append(1); assert f() == []",
        "f = list",
        "import functools\nf = functools.cache(list)",
    ),
    "kept by an object": (
        "a = []; s = f(a); a.append(1); assert s.push(2) == 2 and a == [1, 2]",
        STACK,
        STACK.replace("= items", "= items[:]"),
    ),
    "attribute": (
        "s = f([]); s.items.append(1); assert s.push(2) == 2",
        STACK,
        STACK + "\n    items = property(lambda _: [], lambda *_: 0)",
    ),
    "before raising": (
        "a = [1]\ntry: f(a)\nexcept KeyError: pass\nassert a == [1]",
        "def f(a): raise KeyError",
        "def f(a): a.pop(); raise KeyError",
    ),
    "generator": (
        "a = [1, 2]; g = f(a); next(g); assert a == [1]",
        "def f(a):\n    while a: yield a.pop()",
        "def f(a): yield from a",
    ),
    "iterator": ("it = iter([1, 2]); assert f(it) == 1 and list(it) == [2]", "f = next", "f = min"),
    "end of a long list": (
        "a = [1] * 999; f(a); assert a[-1] is True",
        "def f(a): a[-1] = True",
        "def f(a): pass",
    ),
    "callback": (
        "assert f(lambda xs: xs.append(1)) == [1]",
        "def f(g): xs = []; g(xs); return xs",
        "def f(g): g([]); return []",
    ),
    "cycle": (
        "a = []; a.append(a); assert f(a)[0] is a and len(a) == 2",
        "def f(a): a[0].append(1); return a",
        "def f(a): return a",
    ),
    "during a loop": (
        "d = {1: 0, 2: 0}\nfor k in d: assert f(d, k)\nassert d == {1: 1, 2: 1}",
        "def f(d, k): d[k] += 1; return k",
        "def f(d, k): return k",
    ),
    "deque and bytearray": (
        "from collections import deque\nq, b = deque([1], 1), bytearray(1); f(q, b); assert [*q, *b] == [2, 3]",
        "def f(q, b): q.append(2); b[0] = 3",
        "def f(q, b): q.append(2)",
    ),
    "views of a dict": (
        "d = {1: [2], 0: [1]}; assert (f(d.keys()), f(d.values()), f(d.items())) == ([0, 1], [[1], [2]], [(0, [1]), (1, [2])])",
        "def f(view): return sorted(view)",
        "def f(view): return list(view)",
    ),
    "kinds of dict": (
        "import collections as c\nn, d, o = c.Counter('a'), c.defaultdict(list), c.OrderedDict(a=1, b=2)\nf(n, d, o); assert (n, d, [*o]) == ({'a': 2}, {0: [1]}, ['b', 'a'])",
        "def f(n, d, o): n.update('a'); d[0].append(1); o.move_to_end('a')",
        "def f(*_): pass",
    ),
    "array": (
        "import numpy\na = numpy.ones((2, 1), 'int8'); assert f(a) is a and a.sum() == 4",
        "def f(a): a *= 2; return a",
        "def f(a): return a * 2",
    ),
    "long linked list": (
        NODE
        + "tail = head = Node(0)\nfor v in range(2000): head = Node(v, head)\nassert f(head) is tail and head.next is None",
        REVERSE,
        "def f(node):\n    while node.next: node = node.next\n    return node",
    ),
    "instance given back later": (
        NODE + "s = f([]); s.push(Node(1)); s.push(2); assert type(s.items[0]) is Node",
        STACK,
        STACK.replace("append(x)", "append(0)"),
    ),
}


def in_plain_python(code, tests):
    try:
        exec(f"{code}\n{tests}", {})
    except Exception:
        return 0
    return 1


def graded(tests, *codes, **settings):
    replies = (f"```python\n{code}\n```" for code in codes)
    return grades(UNIT | settings, {"test": tests, "entry_point": "f"}, *replies)


@pytest.mark.parametrize("case", CASES)
def test_the_score_is_that_of_plain_python(case):
    tests, *codes = CASES[case]
    assert [in_plain_python(code, tests) for code in codes] == [1, 0]
    right, wrong = graded(tests, *codes)
    assert (right.reward, wrong.reward) == (1, 0), right.detail


STEP = """
def f(held, new, move, i, j):
    a, b = held[i % len(held)], held[j % len(held)]
    if move == 0: held.append([i, new])
    if move == 1 and len(held) > 1: del held[i % len(held)]
    if move == 2: a.append(b)
    if move == 3 and a: a.pop(0)
    if move == 4: held.extend(each for each in a[:2] if type(each) is list)
    if move == 5: held[:] = [new]
    return a
"""
WALK = """
ours, trace = [[]], []
def shape(value, seen):
    if type(value) is not list: return value
    if id(value) in seen: return str(seen[id(value)])
    seen[id(value)] = len(seen)
    return [shape(each, seen) for each in value]
for first, second in {moves}:
    got = f(ours[first[1] % len(ours)], *first)
    step(ours, got, *second)
    del got
    trace.append(shape(ours, {{}}))
"""


@pytest.mark.parametrize("seed", range(3))
def test_both_sides_may_keep_change_and_drop_lists_at_random(seed):
    rng = random.Random(seed)
    step = STEP.replace("def f(", "def step(")
    code = f"{step}\ntheirs = [[]]\ndef f(*given): return step(theirs, *given)"
    moves = [[[rng.randrange(n) for n in (6, 9, 9)] for _ in range(2)] for _ in range(150)]
    tests, plain = step + WALK.format(moves=moves), {}
    exec(f"{code}\n{tests}", plain)
    (grade,) = graded(f"{tests}assert trace == {json.dumps(plain['trace'])}", code)
    assert grade.reward == 1, grade.detail


def test_a_call_does_not_pay_for_the_arguments_of_earlier_ones():
    tests = "for n in range(3000): assert f([[n]] * 2 + [[0] for _ in range(9)])[0] == [n]"
    assert graded(tests, "def f(a): return a[1:]")[0].reward == 1


def test_without_in_place_only_a_call_that_returns_nothing_changes_its_arguments():
    row = {"test_list": ["xs = [2, 1]; assert (f(xs) or xs) == sorted(xs) == [1, 2]"]}
    replies = ("f = sorted", "def f(xs): xs.sort()", "def f(xs): xs.clear(); return [1, 2]")
    assert rewards(UNIT | {"in_place": False}, row, *replies) == [1, 1, 1]
    assert rewards(UNIT, row, *replies) == [1, 1, 0]


def test_property_sees_changes_deep_within_the_arguments():
    row = {
        "entry_point": "f",
        "code": "def f(a, b): a[0].append(len(b))",
        "generator": "def generate(rng): row = [1]; return (row,), row",
    }
    assert rewards({"kind": "property"}, row, row["code"], "def f(a, b): pass") == [1, 0]
