import asyncio
import subprocess
import sys

import pytest

from orchestrator.errors import GraderError, InputError
from orchestrator.graders.math import grader as grader_module
from orchestrator.graders.math.grader import MathGrader
from orchestrator.records import Task


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        (7, "7"),
        (1e22, "10^{22}"),
        ("Half of 10 is 5.\n#### 1,005\n", "1005"),
        ("It falls by 3.\n#### -3", "-3"),
        ("#### yes", "Yes"),
        (r"We have $2x = 1$, so $x = \boxed{\frac{1}{2}}$.", "0.5"),
        ("The answer is 12.", "12"),
        (r"$\sqrt{8}$", r"2\sqrt{2}"),
        (r"\text{east}", "East"),
    ],
)
def test_the_answer_is_read_out_of_a_gold(math_grader, grade, gold, answer):
    math_grader.check(Task("t", {"answer": gold}))
    assert grade(gold, rf"\boxed{{{answer}}}").reward == 1


@pytest.mark.parametrize(
    "gold",
    [
        *(
            None,
            "",
            "  ",
            [],
            [""],
            [None],
            {"a": 1},
            "[]",
            "['']",
            ["3 +"],
            float("nan"),
            "Some working.\n####",
            r"\boxed{}",
            "$$",
            "???",
        ),
        *(r"\frac{1}{", "3 +", "1/0", "(1, 2 +)", "9" * 2000, "(" * 30 + "1" + ")" * 30),
        "She has three bags with 4 apples in each, which makes for 12 apples",
    ],
    ids=lambda gold: repr(gold)[:30],
)
def test_an_unusable_gold_is_an_error_and_never_a_score(math_grader, grade, gold):
    with pytest.raises(GraderError, match="`answer`"):
        math_grader.check(Task("t", {"answer": gold}))
    for reply in ("", str(gold)):
        with pytest.raises(GraderError):
            grade(gold, reply)


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (["14"], ["14"], ["15", "14, 15"]),
        ([14], ["14"], ["15"]),
        ([["14"]], ["14"], ["15"]),
        ([r"$\frac{1}{2}$"], ["0.5"], ["2"]),
        (["$(1,8), (2,7)$"], ["(2,7), (1,8)"], ["(1,8)"]),
        (["$90^{\\circ}$,$60^{\\circ}$"], ["60, 90"], ["90"]),
        (["B"], ["B"], ["C"]),
        # Several items are the parts of one answer, unless they say the same.
        (["2", "3"], ["3, 2", "x = 2 or x = 3"], ["2", "3", "2, 3, 4"]),
        ([1, 100], ["100, 1", "[1, 100]", "(1, 100)"], ["1100", "1", "(100, 1)"]),
        ([[1, 2], [3, 4]], ["(3, 4), (1, 2)"], ["1, 2, 3, 4", "(2, 1), (3, 4)"]),
        (["0.5", r"\frac{1}{2}"], ["1/2"], ["2"]),
        ([r"\sqrt{8}", r"2\sqrt{2}"], [r"\sqrt{8}"], ["2"]),
        # A list that was saved as text, as in a CSV file
        ("['14']", ["14"], ["15"]),
        ('["14"]', ["14"], ["15"]),
        ("[14]", ["14"], ["15"]),
        (r"['$\\frac{1}{2}$']", ["0.5"], ["2"]),
        (r"['$\frac{1}{2}$']", ["0.5"], ["2"]),
        (r'["\\boxed{6}"]', ["6"], ["7"]),
        ("['2', '3']", ["3, 2"], ["2"]),
        ("['2' '3']", ["3, 2"], ["23"]),
        ("[2, 3]", ["[2, 3]", r"2 \le x \le 3"], ["2, 3", "2"]),
    ],
    ids=str,
)
def test_a_gold_may_be_a_list(math_grader, grade, gold, right, wrong):
    task = Task("t", {"answer": gold})
    math_grader.check(task)
    asyncio.run(math_grader.self_test(task))
    rewards = [grade(gold, rf"\boxed{{{answer}}}").reward for answer in right + wrong]
    assert rewards == [1] * len(right) + [0] * len(wrong)


def test_a_missing_column_is_named(math_grader):
    with pytest.raises(GraderError, match="no column `answer`"):
        math_grader.check(Task("t", {"solution": "1"}))


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setattr(grader_module, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="math_verify"):
        MathGrader("answer")


def test_the_main_process_never_imports_sympy(pytestconfig):
    program = (
        "import sys; from orchestrator.graders.math.grader import MathGrader, Task;"
        "MathGrader('a').check(Task('t', {'a': '1'})); assert 'sympy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=pytestconfig.rootpath)
