"""Each grader's scores, standardized apart."""

import pytest
import torch

from orchestrator.algorithms.gdpo import Gdpo
from orchestrator.records import Grade, Group, settle_rollouts
from tests import tiny
from tests.configs import MINIMAL, only_fault, write
from tests.trainers import advantages

EVEN = {"a": 1.0, "b": 1.0}


def graded(weights, *scores):
    rollout = tiny.rollout([0], [7])
    own = {name: each for name, each in zip(weights, scores, strict=True) if each is not None}
    total = sum(weights[name] * each for name, each in own.items())
    rollout.environment, rollout.grade = (
        "arithmetic",
        Grade(total, "ok", "", own, is_skipped=not own),
    )
    return rollout


def environment(weights):
    graders = [{"kind": "math", "name": name, "weight": each} for name, each in weights.items()]
    return {"kind": "arithmetic", "graders": graders}


def gdpo(weights, *groups, **algorithm):
    settle_rollouts([rollout for group in groups for rollout in group])
    algorithm["normalize_graders"] = True
    return advantages(groups, algorithm, environment=environment(weights))


def standardize(values, dim):
    return (values - values.mean(dim, keepdim=True)) / (values.std(dim, keepdim=True) + 1e-4)


def test_advantages_follow_the_formula():
    torch.manual_seed(0)
    weights = {"a": 1.0, "b": -0.5, "watched": 0.0}
    table = torch.randn(3, 4, 3).double() * torch.tensor([1, 100, 5])
    sums = standardize(table, 1) @ torch.tensor([*weights.values()]).double()
    groups = [[graded(weights, *row) for row in group] for group in table.tolist()]
    assert gdpo(weights, *groups) == pytest.approx(standardize(sums.flatten(), 0).tolist())


def test_a_missing_score_is_neither_good_nor_bad():
    group = [graded(EVEN, 1, 5), graded(EVEN, 1, None), graded(EVEN, 1, 7)]
    assert gdpo(EVEN, group) == pytest.approx([-1, 0, 1], abs=1e-3)


@pytest.mark.parametrize("weights", [EVEN, {"a": 1.0, "b": -1.0}])
@pytest.mark.parametrize(("failed", "kept"), [("a", "b"), ("b", "a")])
@pytest.mark.parametrize("score", [-100, 100])
def test_a_failed_reply_scores_lowest_whatever_its_other_graders_say(weights, failed, kept, score):
    group = [graded(weights, *scores) for scores in [(1, 1), (2, 3), (1, 3), (0, 0)]]
    group[3].grade = Grade(0.0, "failed", components={kept: score}, failed_components=[failed])
    found = gdpo(weights, group)
    assert found[3] == min(found) < 0


def test_a_reply_whose_thinking_never_ends_gains_nothing():
    group = [graded(EVEN, 1, 1), graded(EVEN, 0, 0), graded(EVEN, 1, 1)]
    group[2].turns[0].text, group[2].grade = "<think>so", group[2].grade.without_gain()
    best, worst, unfinished = gdpo(EVEN, group)
    assert unfinished == worst < best


def test_the_overlong_penalty_is_a_part_whose_weight_is_its_factor():
    group = [graded(EVEN, 1, 0), graded(EVEN, 0, 0)]
    group[0].grade = group[0].grade.plus("overlong_penalty", -0.1)
    for factor, sign in ((0.5, 1), (2, -1)):
        found = gdpo(EVEN, group, overlong_penalty={"buffer_tokens": 4, "factor": factor})
        assert sign * found[0] > 0


def test_signal_goes_by_the_standardized_scores_and_not_by_the_totals():
    source = Gdpo(tiny.config(environment=environment(EVEN | {"c": 1.0})))
    weights = EVEN | {"c": 1.0}
    same_totals = Group([graded(weights, 2, 0, 0), graded(weights, 0, 1, 1)])
    assert source.has_signal(same_totals)
    assert not same_totals.has_signal
    assert not source.has_signal(Group([graded(weights, 1, 0, 3), graded(weights, 0, 1, 3)]))
    assert not source.has_signal(Group([]))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("algorithm.name=dr_grpo", 'set `advantage = "standardized"`'),
        ("algorithm={normalize_graders=true, kl_coef=0.1, kl_in='reward'}", 'set `kl_in = "loss"`'),
        ("environment={kind='wordle'}", "needs graders"),
    ],
)
def test_what_does_not_go_with_it_is_refused(tmp_path, setting, message):
    config = write(tmp_path / "config.toml", MINIMAL, "[algorithm]\nnormalize_graders = true\n")
    fault = only_fault(config, setting)
    assert fault.startswith("error: algorithm.normalize_graders")
    assert message in fault
