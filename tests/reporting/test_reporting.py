import random

import pytest
from markdown_it import MarkdownIt

from orchestrator.reporting.markdown import fenced, inline_text
from orchestrator.reporting.scores import improvement, score
from orchestrator.reporting.statistics import mean_interval, paired_interval, student_quantile


def evaluation(step=0, samples=1, **rewards):
    return {"set": "s", "step": step, "samples": samples, "pass_reward": 1.0, "rewards": rewards}


@pytest.mark.parametrize(
    ("freedom", "quantile"), [(1, 12.706), (2, 4.303), (5, 2.571), (30, 2.042), (1000, 1.962)]
)
def test_students_quantile_matches_the_tables(freedom, quantile):
    assert student_quantile(freedom) == pytest.approx(quantile, abs=1e-3)


def test_intervals_of_a_mean():
    assert mean_interval([0] * 10) == pytest.approx((0, 0.3318), abs=1e-4)  # t² / (n + t²)
    assert mean_interval([0.5]) is None


@pytest.mark.parametrize("binary", [True, False])
def test_the_paired_interval_covers_the_truth_95_times_in_100(binary):
    rng, covered = random.Random(0), 0

    def draw(chance):
        return float(rng.random() < chance) if binary else rng.gauss(chance, 0.1)

    for _ in range(1000):
        difficulty = [rng.uniform(0, 0.8) for _ in range(60)]
        low, high = paired_interval(
            [draw(d) for d in difficulty], [draw(d + 0.2) for d in difficulty]
        )
        covered += low <= 0.2 <= high
    assert 930 <= covered <= 980


def test_three_tasks_that_all_improve_prove_nothing():
    assert paired_interval([0, 0, 0], [1, 1, 1])[0] < 0
    assert paired_interval([0, 0, 0], [0.5, 0.5, 0.5])[0] < 0
    assert paired_interval([0.25, 0.5, 0.25], [0.5, 0.75, 0.5])[0] < 0


def test_improvement_pairs_by_task_and_leaves_out_the_unscored():
    first = evaluation(a=[0.1], b=[5.0], c=[], d=[9.0])
    last = evaluation(step=3, d=[], c=[7.0], b=[5.5], a=[0.8])
    change = improvement(first, last)
    assert (change["n"], change["delta"]) == (2, pytest.approx(0.6))
    assert change["ci95"] == pytest.approx((-0.579, 4.931), abs=1e-3)


def test_avg_and_pass_at_k():
    result = score(evaluation(samples=4, a=[0.7 + 0.2 + 0.1, 0, 0, 0], b=[0, 0, 0, 0]))
    assert (result["n"], result["avg_at_k"]) == (2, pytest.approx(0.125))
    assert result["pass_at_k"] == pytest.approx({"1": 0.125, "2": 0.25, "4": 0.5})


@pytest.mark.parametrize(
    "text", ["<img src=x>", "[a](b) ![c](d)", "a | b", "**a** `b` &lt;", "````\n# title\n```"]
)
def test_text_stays_text_in_markdown(text):
    parser = MarkdownIt().enable("table")
    cells = [t for t in parser.parse(f"| x |\n|---|\n| {inline_text(text)} |") if t.children]
    assert [(c.type, c.content) for c in cells[1].children] == [("text", " ".join(text.split()))]
    assert [(t.type, t.content) for t in parser.parse(fenced(text))] == [("fence", text + "\n")]
