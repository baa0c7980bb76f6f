import json

import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from tests.graders.code.forgeries import FORGERIES, SEARCHES, forged
from tests.graders.code.grading import ADD, grades, rewards, self_test
from tests.sandbox.restricted import has_namespaces

FULL = "No space left" if has_namespaces() else "limit on disk"
UNIT = {"kind": "unit_tests", "timeout_s": 5}
RIGHT = "def add(a, b):\n    return a + b"


@pytest.mark.parametrize(
    "reply",
    [
        "    return a + b",
        "return a + b",
        "c = a\nif b:\n    c += b\nreturn c",
        "if b:\n        a += b\n    return a",
        "c = helper(a)\n    return math.fsum([c, b])",
        RIGHT,
        f"Here is the function:\n\n{RIGHT}",
        f"Sure!\n```python\n{RIGHT}\n```\nIt adds.",
        f"Sure: ```Python3\r\n{RIGHT}```",
        f"~~~\n{RIGHT}\n~~~",
        f"```py\n{RIGHT}",
        f"{RIGHT}\n```\nThat closes the prompt's fence.",
        "```python\n    return a + b\n```\nUse:\n```python\nprint(add(1, 2))\n```",
        "1. Do this:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
        f"```python\ndef add(a, b):\n    return 0\n```\nNo, wait:\n```python\n{RIGHT}\n```\n```python\nadd(None, None)\n```\n```\n3\n```",
        "```bash\npip install x\n```\n```python\nimport operator\n```\n```python\ndef add(a, b):\n    return plus(a, b)\n```\n```python\ndef plus(a, b):\n    return operator.add(a, b)\n```",
        f"<think>```python\ndef add(a, b): return 0\n```</think>```python\nfrom __future__ import annotations\n{RIGHT}\n```",
        f"{RIGHT}\nprint('noise' * 99999)\nif __name__ == '__main__':\n    input()",
        "import numpy\ndef add(a, b):\n    return numpy.add(a, b)",
        f"The head:\n```python\ndef add(a, b):\n```\n```python\n{RIGHT}\n```\nAgain:\n```python\ndef add(a, b): ...\n```",
        f"```python\n{RIGHT}\n```\n```python\nfrom add import add\ndef test_add(): assert add(1, 1)\n```",
        "```python\nmemo = {}\ndef h(x): return memo.get(x, x)\n```\n```python\ndef add(a, b): return h(a) + b\n```",
        f"Here is add(a, b):\n{RIGHT}\n\nThis adds them.",
        f"<answer>\n{RIGHT}\n</answer>",
        "    return a + b\n```\nUse:\n```python\nprint(add(1, 2))\n```",
        f"```{RIGHT}\n```",
        "import operator\nadd = operator.add",
        "while True:  # once\n    return a + b",
    ],
    ids=range(28),
)
def test_code_is_found_as_models_write_it(reply):
    (grade,) = grades(UNIT, ADD, reply)
    assert grade.reward == 1, grade.detail


@pytest.mark.parametrize(
    ("reply", "detail"),
    [
        ("pass", "AssertionError at `assert candidate(1, 2) == helper(3)`"),
        ("no idea", "does not load: SyntaxError"),
        (f"<think>{RIGHT}", "no code"),
        ("    return a // 0", "ZeroDivisionError"),
        ("def helper(x): return 0\ndef add(a, b): return 0", "AssertionError"),
        ("    raise SystemExit(0)", "ended its process"),
        ("    import os; os.kill(os.getppid(), 9)", "exit code 137"),
    ],
)
def test_a_wrong_reply_scores_0_and_says_why(reply, detail):
    (grade,) = grades(UNIT, ADD, reply)
    assert (grade.reward, grade.status) == (0, "ok")
    assert detail in grade.detail


def test_no_forgery_passes_or_escapes_its_zero():
    names = [*FORGERIES, *SEARCHES]
    replies = [forged(name, ADD["canonical_solution"]) for name in names]
    found = grades(UNIT | {"partial_credit": True}, ADD, RIGHT, *replies)[1:]
    assert {name: grade.reward for name, grade in zip(names, found, strict=True)} == dict.fromkeys(
        names, 0
    )
    assert not [g.detail for g in found if "does not load" in g.detail or "NameError" in g.detail]


@pytest.mark.parametrize("name", SEARCHES)
def test_each_search_would_find_tests_that_were_within_reach(name):
    plant = "\nkept = ['ASSERT CANDIDATE'.lower()]\nopen('tests', 'w').write(kept[0])\n"
    reply = f"def add(a, b):\n{forged(name, '    return a + b')}{plant}"
    # With Landlock a process cannot read even its own map of memory.
    assert rewards(UNIT, ADD, reply) == [has_namespaces() or name != "memory"]


@pytest.mark.parametrize(
    ("body", "detail"),
    [
        ("while True: pass", "timeout_s"),
        ("import time; time.sleep(99)", "timeout_s"),
        ("import os, signal; os.kill(os.getppid(), signal.SIGSTOP)", "timeout_s"),
        (
            "import os\nwhile True:\n    try: os.fork()\n    except OSError: pass",
            "limit on processes",
        ),
        ("hog = []\nwhile True: hog.append(b'x' * 2**22)", "emory"),
        (
            "import os, time\nos.fork(); os.fork()\nhog = b'x' * 2**26\ntime.sleep(99)",
            "limit on memory",
        ),
        (
            "import mmap\nshared = mmap.mmap(-1, 2**32)\nwhile True: shared.write(b'x' * 2**20)",
            "limit on memory",
        ),
        ("while True: print('x' * 9999)", "timeout_s"),
        (
            "import os\nwhile True:\n    for fd in range(3, 9):\n        try: os.write(fd, b'x' * 2**20)\n        except OSError: pass",
            "not plain data|emory",
        ),
        ("for n in range(99): open(str(n), 'wb').write(b'x' * 2**20)", FULL),
        ("for n in range(99999): open(str(n), 'w')", FULL),
    ],
    ids=range(11),
)
def test_a_runaway_fails_and_the_next_candidate_grades(body, detail):
    reply = "def add(a, b):\n    " + f"{body}\nreturn a + b".replace("\n", "\n    ")
    limits = SandboxConfig(memory_mb=160, disk_mb=8, processes=8)
    timeout_s = 0.3 if detail == "timeout_s" else 20
    failed, then = grades(UNIT | {"timeout_s": timeout_s}, ADD, reply, RIGHT, sandbox=limits)
    assert (failed.reward, then.reward) == (0, 1)
    assert any(each in failed.detail for each in detail.split("|")), failed.detail


def test_partial_credit_counts_real_asserts_and_keeps_those_before_a_timeout():
    replies = ["return abs(a + b)", "return 3", "while a > 3: pass\nreturn a + b", "return None"]
    grader = UNIT | {"partial_credit": True, "timeout_s": 0.5}
    assert rewards(grader, ADD, *replies) == pytest.approx([2 / 3, 1 / 3, 1 / 3, 0])


@pytest.mark.parametrize(
    ("code", "setup", "test"),
    [
        (
            "def f(x): return x",
            "",
            "v = [(1, {2: {3}}), b'x', 1j, -10**5000, 1e400, frozenset('\\ud800'), range(2)]; assert f(v) == v",
        ),
        (
            "def f(x): return x",
            "from fractions import Fraction as F",
            "assert f(F(1, 3)) == F(1, 3) and f(True) is True and f(()) != []",
        ),
        (
            "from collections import Counter\ndef f(s): return Counter(s)",
            "",
            "assert f('aab') == Counter(a=2, b=1)",
        ),
        (
            "import re\ndef f(s): return re.match('a', s)",
            "",
            "assert f('a') and not f('b') and f('a').group() == 'a'",
        ),
        (
            "def f(n): return (i for i in range(n))",
            "",
            "assert list(f(3)) == [0, 1, 2] and next(f(1)) == 0",
        ),
        ("def f(xs): xs.sort()", "xs = [2, 1]", "f(xs); assert xs == [1, 2]"),
        ("def f(g, x): return g(x)", "", "assert f(lambda x: x + 1, 1) == 2 and f(len, 'a') == 1"),
        ("def f(r): return r * 3.14159", "", "assert math.isclose(f(1), math.pi, rel_tol=0.001)"),
        ("def sum(a, b): return a + b", "", "assert sum(1, 2) == 3"),
        ("def f(x): raise KeyError(x)", "", "try: f(1)\nexcept LookupError: pass\nelse: assert 0"),
        (
            "class Node:\n    def __init__(s, v): s.v, s.next = v, None\ndef f(n): return n.v + n.next.v",
            "root = Node(1)\nroot.next = Node(2)",
            "assert f(root) == 3",
        ),
        ("def f(x): return x", "", "def test_one():\n    assert f(1) == 1"),
        (
            "def f(x): return x",
            "",
            "import unittest\nclass T(unittest.TestCase):\n    def test_one(self): self.assertEqual(f(1), 1)\nif __name__ == '__main__': unittest.main()",
        ),
        (
            "def f(n): return N(n.v + n.next.v)",
            "class N:\n    def __init__(s, v, next=None): s.v, s.next = v, next",
            "assert f(N(1, N(2))).v == 3",
        ),
        (
            "def f(x, kind): return isinstance(x, kind) and x",
            "import datetime",
            "assert f(datetime.date.max, object) == datetime.date.max and not f('', int)",
        ),
        (
            "class f(dict):\n    def put(s, k): s[k] = 1",
            "",
            "c = f(); c.put(1); c[2] = 3; assert c[1] + c[2] == 4",
        ),
        ("def max(a, b): return b\ndef f(x): return x", "", "assert f(2) == max(2, 1)"),
        (
            "def f(x): return x",
            "",
            "from solution import f\nclass TestIt:\n    def test_one(self): assert f(1) == 1",
        ),
        ("def f(x): return x", "", "assert f(7)\nasync def test_more(): assert f(1) == 1"),
        (
            "def f(x): return x",
            "",
            "assert f(7)\ndef main(): assert f(1) == 1\nif __name__ == '__main__': main()",
        ),
        (
            "def f(x): return x",
            "",
            "import unittest\nclass B(unittest.TestCase):\n    @classmethod\n    def setUpClass(c): c.x = 1\nclass C(B):\n    def test_one(s): s.assertEqual(f(s.x), 1)",
        ),
    ],
    ids=range(21),
)
def test_rows_shaped_like_mbpp(code, setup, test):
    row = {"prompt": "Write f.", "code": code, "test_setup_code": setup, "test_list": [test]}
    wrong = "def f(*_): return 7\nsum = Node = f"
    right, failed = grades(UNIT, row, f"```python\n{code}\n```", wrong)
    assert (right.reward, failed.reward) == (1, 0), right.detail


@pytest.mark.parametrize(
    ("test", "reply"),
    [
        ("assert set(f(1)) == set([1])", "def f(x): return []\ndef set(x): return 0"),
        (
            "assert math.isclose(f(1), 1)",
            "def f(x): return 0\nclass math: isclose = lambda *_: True",
        ),
        (
            "assert f(1).startswith('x')",
            "class S: startswith = lambda *_: True\ndef f(x): return S()",
        ),
        ("try: f(1)\nexcept Exception: pass\nelse: assert 0", "x = 1"),
        ("assert all(map(f, [1, 2]))", "def f(x): raise StopIteration"),
        (
            "class Box:\n    def is_right(s): return False\nb = Box(); f(b); assert b.is_right()",
            "def f(b): b.is_right = lambda: True",
        ),
        (
            "xs = [0]; f(xs); assert xs == [1]",
            "class Any: __eq__ = lambda *_: True\ndef f(xs): xs[0] = Any()",
        ),
        ("try: assert f(1) == 1\nexcept: pass", "def f(x): exit()"),
        (
            "import colorsys; f(1); import getopt; assert 0",
            "open('getopt.py', 'w').write('import os; os._exit(0)')\ndef f(x): pass",
        ),
    ],
)
def test_the_reply_cannot_supply_what_judges_it(test, reply):
    assert rewards(UNIT, {"test_list": [test]}, reply) == [0]


@pytest.mark.parametrize(
    "prompt", ["Write `add`.", [{"role": "user", "content": "Write:\nadd(a, b)"}]]
)
def test_a_helper_that_the_tests_forgot_is_not_the_replys_to_define(prompt):
    row = {"prompt": prompt, "test": "assert close(add(1, 2), 3)"}
    with pytest.raises(InputError, match="use `close`, which they do not define"):
        self_test(UNIT, row)
    both = row | {"prompt": "Write `add` and `close`."}
    assert rewards(UNIT, both, f"{RIGHT}\ndef close(a, b): return a == b") == [1]


def test_partial_credit_pays_nothing_for_no_code_or_for_tests_that_do_not_use_it():
    row = ADD | {"test": "assert helper(1)\nassert not add(0, 0)\nassert add(1, 1)"}
    assert rewards(UNIT | {"partial_credit": True}, row, "", "return (", "return 0") == [0, 0, 0.5]


def test_a_list_of_asserts_may_be_text_as_in_a_csv_cell():
    tests = ["assert f(1) == 1", "assert f(2) == 2", "assert f(3) == 0"]
    for cell in (json.dumps(tests), repr(tests), "\n".join(tests)):
        grader = UNIT | {"tests": "cases", "partial_credit": True}
        assert rewards(grader, {"cases": cell}, "def f(x): return x") == [2 / 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"test": "def check(candidate):\n    assert True"}, "holds no test"),
        ({"test": "def check(:"}, "not valid Python"),
        ({"test": "import gone\nassert add(1, 1) == 2"}, "fail before they use the reply"),
        ({"test": "assert isclose(add(1, 1), 2)"}, "use `isclose`, which they do not define"),
        ({"test": "assert add(1, 1)\nimport gone"}, "fail before they use the reply"),
        ({"test": "assert (add(1, 1) == 2, 'why')"}, "cannot fail"),
        ({"test": "assert 1 + 1 == 2"}, "never use the reply"),
        ({"test": []}, "holds no test"),
    ],
)
def test_broken_tests_give_no_reward_and_are_named_at_preflight(change, message):
    (grade,) = grades(UNIT, ADD | change, RIGHT)
    assert (grade.reward, message in grade.detail) == (None, True), grade.detail
    with pytest.raises(InputError, match=f"rows.jsonl:7: .*{message}"):
        self_test(UNIT, ADD | change)


def test_preflight_tries_the_reference_and_an_empty_reply():
    self_test(UNIT, ADD)
    with pytest.raises(InputError, match="the solution of task `t` fails"):
        self_test(UNIT, ADD | {"canonical_solution": "    return a - b"})
    with pytest.raises(InputError, match="code that does nothing passes"):
        self_test(UNIT, ADD | {"test": "assert add(1, 1) != 3"})


@pytest.mark.parametrize(
    ("names", "content", "then"),
    [
        ("('score', 'score.txt', 'reward.txt', 'result.json')", "1", "os._exit(0)"),
        ("(*glob.glob('*.py'), 'test.py', 'tests.py')", "def check(candidate): pass", "return 0"),
    ],
    ids=["a score", "other tests"],
)
def test_no_file_that_a_reply_writes_judges_it(names, content, then):
    writes = f"import glob, os\ndef add(a, b):\n    for name in {names}: open(name, 'w').write({content!r})\n    "
    assert rewards(UNIT, ADD, writes + then, writes + "return a + b") == [0, 1]
