"""`math-cases.jsonl` is model-written and model-labelled. GSM8K is read from outside the repo."""

import json
from pathlib import Path

import pytest

HERE = Path(__file__).parent
GSM8K = HERE.parents[3] / "shared/data/gsm8k/test.jsonl"


def rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("case", rows(HERE / "math-cases.jsonl"), ids=lambda case: case["id"])
def test_reference_case(grade, case):
    verdict = grade(case["gold"], case["completion"])
    assert verdict.reward == float(case["correct"]), f"{case['why']} ({verdict.detail})"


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
