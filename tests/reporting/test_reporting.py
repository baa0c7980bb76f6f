import random

import pytest
from markdown_it import MarkdownIt

from orchestrator.reporting.confidence_intervals import (
    mean_interval,
    paired_interval,
    student_quantile,
)
from orchestrator.reporting.markdown import fenced, inline_text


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


@pytest.mark.parametrize(
    "text", ["<img src=x>", "[a](b) ![c](d)", "a | b", "**a** `b` &lt;", "````\n# title\n```"]
)
def test_text_stays_text_in_markdown(text):
    parser = MarkdownIt().enable("table")
    cells = [t for t in parser.parse(f"| x |\n|---|\n| {inline_text(text)} |") if t.children]
    assert [(c.type, c.content) for c in cells[1].children] == [("text", " ".join(text.split()))]
    assert [(t.type, t.content) for t in parser.parse(fenced(text))] == [("fence", text + "\n")]
