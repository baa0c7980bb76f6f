import subprocess
import sys

import pytest

from orchestrator.errors import GraderError, InputError
from orchestrator.grading.math import grader as grader_module
from orchestrator.grading.math.grader import MathGrader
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
        *(None, "", "  ", [1], float("nan"), "Some working.\n####", r"\boxed{}", "$$", "???"),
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


def test_a_missing_column_is_named(math_grader):
    with pytest.raises(GraderError, match="no column `answer`"):
        math_grader.check(Task("t", {"solution": "1"}))


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setattr(grader_module, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="math_verify"):
        MathGrader("answer")


def test_the_main_process_never_imports_sympy(pytestconfig):
    program = (
        "import sys; from orchestrator.grading.math.grader import MathGrader, Task;"
        "MathGrader('a').check(Task('t', {'a': '1'})); assert 'sympy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=pytestconfig.rootpath)
