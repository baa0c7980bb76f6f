"""The verdict on evaluations whose episodes have several seats."""

import pytest

from orchestrator.config.evaluation import Gate
from orchestrator.environments.python.config import PythonEnvironmentConfig
from orchestrator.records import Grade, Group, Rollout, settle_rollouts
from orchestrator.reporting.evaluations import evaluation_record, evaluation_score
from orchestrator.reporting.gates import check_gate
from orchestrator.reporting.seats import seats_record
from orchestrator.reporting.text import verdict_lines
from orchestrator.reporting.verdict import improvement, training_verdict

TASKS = 60


def evaluation(step, rewards, opponent=None):
    """`rewards` gives a task's reward as each seat. "failed" stands for a reply that failed."""
    seating = PythonEnvironmentConfig(
        kind="python", factory="game:Game", seats=["a", "b"], opponent=opponent
    )

    def rollout(task, seat):
        own = dict(zip("ab", rewards(task), strict=True))
        if own[seat] == "failed":
            grade, outcome = Grade.failed("it raised"), {}
        else:
            grade = Grade(own[seat])
            outcome = own if opponent else dict.fromkeys("ab", -own[seat]) | {seat: own[seat]}
        blank = str(task), "game", 0, 0, [], [], []
        return Rollout(*blank, grade, "done", 0, seat=seat, seat_rewards=outcome)

    groups = [Group([rollout(task, seat) for seat in "ab"]) for task in range(TASKS)]
    settle_rollouts([each for group in groups for each in group.rollouts])
    return evaluation_record("game", step, groups, 1.0) | seats_record(groups, seating)


def outcome(before, after, opponent=None):
    history = [evaluation(0, before, opponent), evaluation(1, after, opponent)]
    return training_verdict([{"game": history}]) | {"improvements": [improvement(*history)]}


def test_a_score_has_each_seat_and_the_win_rate_with_the_task_as_its_unit():
    score = evaluation_score(evaluation(0, lambda task: (1, -(task % 2))))
    values = {(each["seat"], each["metric"]): each["value"] for each in score["by_seat"]}
    assert values == {
        (None, "win_rate"): 0.5,
        ("a", "reward"): 1,
        ("a", "win_rate"): 1,
        ("b", "reward"): -0.5,
        ("b", "win_rate"): 0,
    }
    assert (score["n"], score["samples"], score.get("pass_at_k")) == (TASKS, 1, None)


def test_a_gain_that_costs_one_seat_is_mixed():
    result = outcome(lambda task: (-1, task % 2), lambda _: (1, 0))
    assert verdict_lines(result)[0] == "Mixed: game improved, but reward as b on game got worse"


def test_failing_wherever_it_would_lose_gains_nothing():
    def wins_half(other):
        return lambda task: (1, 1) if task % 2 else (other, other)

    assert outcome(wins_half(0), wins_half("failed"))["verdict"] == "worse"


@pytest.mark.parametrize(("after", "verdict"), [((1, 1), "better"), ((2, -1), "unclear")])
def test_play_against_itself_shows_a_gain_only_if_the_seats_share_their_reward(after, verdict):
    result = outcome(lambda _: (0, 0), lambda _: after, "self")
    assert result["verdict"] == verdict
    assert any("against itself" in line for line in verdict_lines(result)) == (verdict != "better")


@pytest.mark.parametrize(("after", "passed"), [((1, 1), True), ((2, -1), False)])
def test_a_gate_takes_no_gain_from_seats_that_compete_with_each_other(after, passed):
    history = [evaluation(0, lambda _: (0, 0), "self"), evaluation(1, lambda _: after, "self")]
    assert check_gate(Gate(min_improvement=0.01), history)["passed"] == passed


def test_a_gate_is_not_met_by_a_reward_that_measures_nothing():
    last = evaluation(0, lambda _: (0, 0))
    assert check_gate(Gate(min_reward=0), [last])["passed"]
    assert not check_gate(Gate(min_reward=0), [last | {"only_relative": True}])["passed"]
