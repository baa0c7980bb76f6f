"""Reward-to-go over turns and tokens, from the rewards to the gradient."""

import random
from statistics import fmean

import pytest
import torch

from orchestrator.algorithms.turn_credit import TurnCredit
from orchestrator.config.algorithm import AlgorithmConfig, OverlongPenalty
from orchestrator.records import Grade, Group, settle_rollouts
from orchestrator.rollout.overlong_penalty import penalize_overlong
from tests import tiny
from tests.algorithms.test_policy_gradient import assert_same, gradients
from tests.configs import MINIMAL, faults, only_fault, write
from tests.tiny import episode
from tests.trainers import advantages, flat, in_groups


def by_token(group, kl=None, **algorithm):
    found = advantages([group], {"credit": "turn", "advantage": "centered"} | algorithm, kl)
    return [
        own if isinstance(own, list) else [own] * rollout.token_count
        for rollout, own in zip(group, found, strict=True)
    ]


def assert_rows(found, expected):
    assert found == [pytest.approx(row) for row in expected]


def test_each_token_has_its_reward_across_observations_and_segments():
    rollout = episode(1.0, [0.5, -2.0, 0.25], 3.0, final=10.0)
    penalize_overlong(rollout, OverlongPenalty(buffer_tokens=1, factor=4), max_new_tokens=3)
    assert len(rollout.segments) == 2
    assert rollout.turn_spans == [range(2), range(2, 5), range(5, 7)]
    assert rollout.token_rewards == [0, 1, 0.5, -2, 0.25 - 4, 0, 13]
    rollout.grade = Grade(-1.0, "failed")
    assert rollout.token_rewards == [0] * 6 + [-1]


def test_a_token_answers_only_for_the_rewards_from_itself_on():
    group = [episode([1.0, 0.0, 2.0], 4.0), episode(0.0, 0.0)]
    assert_rows(by_token(group, discount=0.5)[:1], [[2.5, 2, 2, 2, 2]])
    assert_rows(by_token(group, discount=0)[:1], [[1.5, 1, 1, 2, 2]])


def test_a_kl_penalty_in_the_reward_falls_on_its_own_turn_and_those_before():
    group, kl = [episode(0.0, 0.0), episode(0.0, 0.0)], [[1.0, 1.0, 2.0, 2.0], [0.0] * 4]
    assert_rows(by_token(group, kl)[:1], [[-3, -3, -2, -2]])


@pytest.mark.parametrize("advantage", ["standardized", "centered", "leave_one_out"])
def test_with_only_a_final_reward_it_is_episode_credit_at_any_length(advantage):
    group = [episode(*[0.0] * (1 + n), final=reward) for n, reward in enumerate([3, -1, 0.5, 2])]
    settings = {"advantage": advantage}
    assert advantages([group], settings | {"credit": "turn"}) == advantages([group], settings)


@pytest.mark.parametrize("preset", ["grpo", "gspo", "rloo"])
def test_with_one_turn_the_update_is_that_of_episode_credit(preset):
    groups = in_groups(tiny.sampled_rollouts(tiny.model()))[:2]
    groups[0].rollouts[1].grade = Grade.failed("crashed")
    algorithm = {"name": preset, "kl_coef": 0.1}
    by_turn = gradients(groups, algorithm=algorithm | {"credit": "turn", "discount": 0.5})[0]
    assert_same(by_turn, gradients(groups, algorithm=algorithm)[0])


@pytest.mark.parametrize("discount", [0, 0.5, 1])
@pytest.mark.parametrize("score", [0.0, -2.0])
def test_a_failed_episode_is_lowest_at_every_turn_whatever_it_had_earned(discount, score):
    group = [episode(1.0, -0.5, 1.0), episode(0.5, 0.5, 0.5), episode(9.0, 9.0, 9.0)]
    group[2].grade = Grade.failed("crashed")
    settle_rollouts([*group, episode(score)])
    for first, second, failed in zip(*by_token(group, discount=discount), strict=True):
        assert failed <= min(first, second)
        assert failed < 0
    if score:  # in full, though it came two turns later
        rows = by_token(group, discount=0)
        assert rows[1][0] - rows[2][0] == pytest.approx(0.5 - score)


def test_signal_is_a_difference_at_any_turn_beyond_rounding():
    source = TurnCredit(AlgorithmConfig(credit="turn"))
    assert source.has_signal(Group([episode(1.0, 0.0), episode(0.0, 1.0)]))
    assert not source.has_signal(Group([episode(1.0, 0.0), episode(1.0, 0.0)]))
    assert not source.has_signal(Group([episode(0.1, 0.2, 0.3, 0.0) for _ in "ab"]))
    rounded = [episode(0.1, 0.2, 0.0), episode(0.1, 0.2, 0.0)]
    rounded[0].grade = Grade(0.3)
    assert not source.has_signal(Group(rounded))
    assert not source.has_signal(Group([]))


@pytest.mark.parametrize("ratio", ["token", "sequence_mean", "sequence"])
def test_the_gradient_follows_the_formula_in_any_split(ratio):
    rng, discount = random.Random(0), 0.7
    rewards = [[rng.random() for _ in range(length)] for length in (1, 4, 2, 3, 1, 1, 1, 1)]
    finals = [rng.random() for _ in rewards]
    rollouts = [episode(*own, final=finals[n], salt=n) for n, own in enumerate(rewards)]

    def to_go(n, turn):
        own = [*rewards[n][:-1], rewards[n][-1] + finals[n]]
        return sum(discount**k * each for k, each in enumerate(own[min(turn, len(own) - 1) :]))

    model, objective = tiny.model(), 0
    for n, rollout in enumerate(rollouts):
        logprobs = [
            tiny.plain_logprobs(model, s.prompt_token_ids, s.response_token_ids)[
                torch.tensor(s.loss_mask) == 1
            ]
            for s in rollout.segments
        ]
        for turn, own in enumerate(torch.cat(logprobs).split(2)):
            baseline = fmean(to_go(other, turn) for other in range(n // 4 * 4, n // 4 * 4 + 4))
            divisor = 1 if ratio == "sequence" else rollout.token_count
            objective += (to_go(n, turn) - baseline) * own.sum() / divisor / len(rollouts)
    expected = flat(torch.autograd.grad(-objective, list(model.parameters())))
    algorithm = {"credit": "turn", "discount": discount, "advantage": "centered", "ratio": ratio}
    for budget in (1, 4096):
        (found,), _ = gradients(
            in_groups(rollouts), drift=False, algorithm=algorithm, micro_batch_tokens=budget
        )
        assert_same(found, expected)


def test_settings_that_would_do_nothing_are_reported(tmp_path):
    config, turn = write(tmp_path / "config.toml", MINIMAL), "algorithm.credit=turn"
    assert only_fault(config, "algorithm.discount=0.9").startswith("error: algorithm.discount")
    assert only_fault(config, turn).startswith("warning: algorithm.credit: has no effect")
    game = "environment={kind='wordle'}"
    assert not faults(config, game, turn, "algorithm.discount=0.9")
    assert "whole episodes" in only_fault(config, game, turn, "algorithm.normalize_graders=true")
