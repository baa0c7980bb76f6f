"""The cases beside this file are model-written and model-labelled. GSM8K and MATH-500 are read
from outside the repository."""

import gzip
import json
import re
from pathlib import Path

import pytest

from orchestrator.errors import GraderError

HERE = Path(__file__).parent
GSM8K = HERE.parents[3] / "shared/data/gsm8k/test.jsonl"
MATH_500 = HERE.parents[3] / "shared/data/math500.jsonl.gz"


def rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("case", rows(HERE / "math-cases.jsonl"), ids=lambda case: case["id"])
def test_reference_case(grade, case):
    verdict = grade(case["gold"], case["completion"])
    assert verdict.reward == float(case["correct"]), f"{case['why']} ({verdict.detail})"


@pytest.mark.parametrize("case", rows(HERE / "grader-cases.jsonl"), ids=lambda case: case["kind"])
def test_ordinary_reply(grade, case):
    gold, reply = case["row"]["answer"], case["completion"]
    if case["expected"] is None:
        with pytest.raises(GraderError):
            grade(gold, reply)
    else:
        verdict = grade(gold, reply)
        assert verdict.reward == case["expected"], verdict.detail


@pytest.mark.slow
@pytest.mark.skipif(not MATH_500.exists(), reason="MATH-500 is not beside the repository")
def test_math_500_solutions_score_against_their_own_gold_only(grade):
    problems = [json.loads(line) for line in gzip.decompress(MATH_500.read_bytes()).splitlines()]
    assert len(problems) == 500
    for problem, neighbour in zip(problems, [problems[-1], *problems], strict=False):
        gold, solution = problem["answer"], problem["solution"]
        assert grade(gold, solution).reward == 1, solution
        raised = re.sub(r"\d+(?=\D*$)", lambda number: str(int(number[0]) + 1), gold)
        # One neighbour has the same value, and `\frac 59` would become a division by zero.
        for other in {raised, neighbour["answer"]} - {gold, gold.removeprefix("x="), r"\frac 60"}:
            assert grade(other, solution).reward == 0, (other, solution)


@pytest.mark.slow
@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not beside the repository")
def test_gsm8k_solutions_score_against_their_own_gold_only(grade):
    solutions = [row["answer"] for row in rows(GSM8K)]
    assert len(solutions) == 1319
    for solution in solutions:
        working, _, number = solution.rpartition("#### ")
        changed = f"{working}#### {int(number.replace(',', '')) + 1}"
        for gold in (solution, number):
            assert grade(gold, solution).reward == 1, solution
            assert grade(gold, changed).reward == 0, solution
