"""The code graders read the columns that the config names, and keep to its limits."""

import pytest

from orchestrator.errors import InputError
from tests.configs import write
from tests.graders.code.grading import grades, rewards, self_test

ROW = {
    "name": "double",
    "head": "def double(n):\n",
    "right": "    return 2 * n",
    "wrong": "    return n",
    "before": "four = 4",
    "checks": "def check(candidate):\n    assert candidate(2) == four",
    "inputs": "def generate(rng):\n    return rng.randint(1, 9)",
    "cases": [{"input": "2", "output": "4"}],
    "program": "print(2 * int(input()))",
}
FUNCTION = {"entry_point": "name", "starter": "head", "solution": "right"}
UNIT = {"kind": "unit_tests", "tests": "checks", "setup": "before", **FUNCTION}
PROPERTY = {"kind": "property", "generator": "inputs", **FUNCTION}
IO = {"kind": "io_tests", "tests": "cases", "solution": "program"}


@pytest.mark.parametrize(
    ("grader", "reply"),
    [(UNIT, "return n + n"), (PROPERTY, "return n + n"), (IO, "print(4)")],
    ids=["unit_tests", "property", "io_tests"],
)
def test_columns_may_have_any_names(grader, reply):
    assert rewards(grader, ROW, reply, reply.replace("+", "-").replace("4", "5")) == [1, 0]


@pytest.mark.parametrize("grader", [UNIT, IO], ids=["unit_tests", "io_tests"])
def test_preflight_tries_the_solution_that_is_named(grader):
    with pytest.raises(InputError, match="the solution"):
        self_test(grader | {"solution": "wrong"}, ROW)


@pytest.mark.parametrize("grader", [UNIT, PROPERTY, IO], ids=["unit_tests", "property", "io_tests"])
def test_a_slow_reply_fails_at_the_graders_own_limit(grader):
    (grade,) = grades(grader | {"timeout_s": 0.5}, ROW, "import time; time.sleep(5)")
    assert "timeout_s (0.5)" in grade.detail


def test_property_tries_so_many_cases_and_sees_changed_arguments_on_request():
    row = ROW | {"inputs": "def generate(rng): return [1]", "right": "    return n.pop()"}
    assert rewards(PROPERTY, row, "return 1") == [1]
    strict = PROPERTY | {"in_place": True, "cases": 3, "partial_credit": True}
    assert "passed 0 of 3" in grades(strict, row, "return 1")[0].detail


def test_a_slow_script_gives_no_reward(tmp_path):
    script = str(write(tmp_path / "slow.py", "import time; time.sleep(5); print(1)"))
    assert rewards({"kind": "script", "script": script, "timeout_s": 0.1}, {}, "x") == [None]
