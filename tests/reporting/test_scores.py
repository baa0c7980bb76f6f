"""The score of an evaluation, and its change, where replies failed or went unscored."""

import random
from statistics import fmean

import pytest

from orchestrator.reporting.confidence_intervals import mean_interval, paired_interval
from orchestrator.reporting.evaluations import evaluation_record, evaluation_score
from orchestrator.reporting.verdict import improvement
from tests.reporting.synthetic import CAUSE, FAILS, OUTAGE, groups_of


def evaluation(scores, step=0, pass_reward=1.0, weights=None):
    scores = scores if isinstance(scores, dict) else {"math": scores}
    return evaluation_record("sums", step, groups_of(scores, weights), pass_reward, weights)


def test_with_nothing_unscored_the_figures_are_the_plain_ones():
    before, after = [0.1, 5.0, 0.3], [0.8, 5.5, 0.2]
    assert evaluation_score(evaluation(after))["ci95"] == mean_interval(after)
    change = improvement(evaluation(before), evaluation(after, 3))
    assert (change["n"], change["ci95"]) == (3, paired_interval(before, after))


def test_avg_and_pass_at_k():
    result = evaluation_score(evaluation([[0.7 + 0.2 + 0.1, 0, 0, 0], [0, 0, 0, 0]]))
    assert (result["n"], result["avg_at_k"]) == (2, pytest.approx(0.125))
    assert result["pass_at_k"] == pytest.approx({"1": 0.125, "2": 0.25, "4": 0.5})


def test_an_unscored_task_stays_in_the_count_and_widens_the_interval_but_is_no_zero():
    result = evaluation_score(evaluation([1] * 30 + [OUTAGE] * 70))
    assert (result["mean_reward"], result["n"], result["unscored_tasks"]) == (1, 100, 70)
    assert result["ci95"] == (mean_interval([1] * 30 + [0] * 70)[0], 1)


def test_an_unscored_sample_widens_the_interval_by_its_share_of_the_task():
    result = evaluation_score(evaluation([[1, OUTAGE]] * 50))
    assert (result["mean_reward"], result["unscored_tasks"], result["errors"]) == (1, 0, 50)
    assert result["ci95"] == (mean_interval([0.5] * 50)[0], 1)


def test_the_worst_case_reaches_as_far_as_the_weights_allow():
    scores = {"right": [0] * 10 + [OUTAGE] * 90, "rude": [0] * 100}
    low, high = evaluation_score(evaluation(scores, weights={"right": 3, "rude": -2}))["ci95"]
    assert low < -1.8 < 2.7 < high


def test_an_evaluation_with_no_score_has_no_mean_and_no_change():
    nothing = evaluation([OUTAGE] * 9, 2)
    assert (evaluation_score(nothing)["mean_reward"], evaluation_score(nothing)["ci95"]) == (
        None,
        (0, 1),
    )
    assert improvement(evaluation([1] * 9), nothing) is None


def test_whatever_the_unscored_would_have_scored_their_means_lie_within_the_intervals():
    rng = random.Random(0)
    for _ in range(100):
        truth = [[[rng.choice((0, 0.5, 1)) for _ in range(2)] for _ in range(30)] for _ in range(2)]
        lost = rng.choice((0, 1)), rng.choice((0, 1))  # outages that pick on one kind of reply
        before, after = (
            evaluation([[OUTAGE if r == bad else r for r in task] for task in own], step)
            for step, (own, bad) in enumerate(zip(truth, lost, strict=True))
        )
        early, late = (fmean(map(fmean, own)) for own in truth)
        (low, high), change = evaluation_score(after)["ci95"], improvement(before, after)
        assert low <= late <= high
        assert change["ci95"][0] <= late - early <= change["ci95"][1]
        assert change["n"] == 30


def test_the_record_has_each_graders_scores_and_the_replies_that_failed():
    record = evaluation({"format": [[1, 1], [1, 0]], "correct": [[OUTAGE, FAILS], [1, 0]]})
    assert record["grader_scores"] == {
        "format": {"task-0": [1], "task-1": [1, 0]},
        "correct": {"task-0": [None], "task-1": [1, 0]},
    }
    assert (record["failed"], record["failures"], record["failure_cause"]) == (
        {"task-0": [0]},
        1,
        CAUSE,
    )
    assert not {"grader_scores", "failed", "rewards"} & evaluation_score(record).keys()


def test_failed_replies_count_as_the_lowest_of_both_evaluations_and_never_pass():
    before, after = evaluation([-1, -3] * 20), evaluation([FAILS] * 40, 5)
    change = improvement(before, after)
    assert (change["before"], change["after"], change["failures"]) == (-2, -3, [0, 40])
    assert improvement(after, before)["delta"] == pytest.approx(1)
    assert evaluation_score(evaluation([[FAILS, 0]] * 4, pass_reward=0))["pass_at_k"]["1"] == 0.5
