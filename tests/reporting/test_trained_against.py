"""The verdict, where a set is scored by a reward model that was trained against."""

import pytest

from orchestrator.reporting.evaluations import evaluation_record
from orchestrator.reporting.text import verdict_lines
from orchestrator.reporting.verdict import improvement, training_verdict
from tests.reporting.synthetic import groups_of

N = 40
NONE, ALL, HALF = [0] * N, [1] * N, [0, 1] * (N // 2)
UP, DOWN, FLAT = (NONE, ALL), (ALL, NONE), (HALF, HALF)
SLIPS = ALL, [0] * 6 + [1] * (N - 6)
"""Its 95% interval excludes 0, and that corrected for three comparisons does not."""
ONLY, PARTLY = (f"(measured {extent} by the reward model that was trained against)" for extent in ("only", "partly"))  # fmt: skip


def lines(**sets):
    """Each set has each grader's scores before and after. `model` was trained against, and
    `watched` has no weight."""

    def evaluation(name, step):
        scores = {grader: both[step] for grader, both in sets[name].items()}
        weights = {grader: float(grader != "watched") for grader in scores}
        record = evaluation_record(name, step, groups_of(scores, weights), 1.0, weights)
        return record | {"trained_against": ["model"] * ("model" in scores)}

    histories = {name: [evaluation(name, 0), evaluation(name, 1)] for name in sets}
    changes = [improvement(*each) for each in histories.values()]
    return verdict_lines(training_verdict([histories]) | {"improvements": changes})


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    ("real", "own", "headline"),
    [
        (FLAT, {"model": UP}, "Unclear on"),
        (FLAT, {"model": UP, "watched": FLAT}, "Unclear on"),
        (DOWN, {"model": UP}, "Worse on real"),
        (UP, {"model": UP}, "Better on real"),
        (UP, {"model": DOWN}, "Better on real"),
        (UP, {"model": UP, "watched": DOWN}, "Mixed: real improved, but the grader watched on own got worse"),
        (FLAT, {"model": UP, "math": FLAT}, "Unclear on"),
    ],
)  # fmt: skip
def test_it_does_not_decide_where_another_set_can(real, own, headline, is_first):
    sets = [("real", {"math": real}), ("own", own)]
    said = lines(**dict(sets[::-1] if is_first else sets))
    assert said[0].removesuffix(" real and own").removesuffix(" own and real") == headline
    assert said[-1].endswith("(model), so it does not count towards the verdict")


def test_a_gain_that_another_of_the_rewards_graders_shares_counts():
    assert lines(real={"math": FLAT}, own={"model": UP, "math": UP})[0] == f"Better on own {PARTLY}"


def test_alone_its_gain_stands_and_the_headline_says_what_it_is():
    assert lines(own={"model": UP})[0].startswith(f"Better on own {ONLY}: 0.000 at step 0")


def test_alone_it_is_not_better_while_a_watched_grader_falls():
    assert lines(own={"math": UP, "watched": SLIPS})[0].startswith("Better")
    assert lines(own={"model": UP, "watched": SLIPS})[0].startswith("Mixed")
