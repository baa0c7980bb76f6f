"""A control's update must not depend on which rollout earned which reward."""

import asyncio
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import pytest

from orchestrator.algorithms.advantage_source import StepBatch
from orchestrator.algorithms.policy_gradient import group_comparison
from orchestrator.config.settings import Settings
from orchestrator.progress import Progress
from orchestrator.records import Grade, Group
from orchestrator.rollout.collector import RolloutCollector
from orchestrator.rollout.shuffled_rewards import shuffle_rewards, with_true_rewards
from orchestrator.store.files import fields_of
from tests import tiny

pytestmark = pytest.mark.extras


def group_of(rollouts, seed=0):
    return Group([replace(each, seed=seed, sample=n) for n, each in enumerate(rollouts)])


def earning(*rewards):
    return [tiny.rollout([0], [7], reward=reward) for reward in rewards]


def settings_with(algorithm, **tables):
    graders = [{"kind": "exact", "name": name} for name in "ab"]
    environment = {"kind": "arithmetic", "name": "test", "graders": graders}
    given = {"model": {"base": "org/model"}, "environment": environment, "algorithm": algorithm}
    return Settings.model_validate(given | tables)


def mean_advantages(rollouts, algorithm, is_shuffled):
    """Of each rollout's first token, over many groups."""
    settings, seeds = settings_with(algorithm), range(1000 if is_shuffled else 1)
    groups = [group_of(rollouts, seed) for seed in seeds]
    groups = [shuffle_rewards(each, has_critic=False) for each in groups] if is_shuffled else groups
    found = asyncio.run(group_comparison(settings).estimate(StepBatch(settings, {}, groups, 1)))
    firsts = [(r.sample, own[0] if isinstance(own, list) else own) for r, own in found.by_rollout]
    return [fmean(value for sample, value in firsts if sample == n) for n in range(len(rollouts))]


def graded(a, b, text=""):
    (rollout,) = earning(0)
    rollout.grade = Grade(a + b, components={"a": a, "b": b})
    rollout.turns[0].text = text
    return rollout


def failed():
    return replace(*earning(0), grade=Grade.failed("it raised"))


@pytest.mark.parametrize(
    ("rollouts", "algorithm"),
    [
        (earning(1, 0, 0, 0), {}),
        ([*earning(1, 1, 1), failed()], {}),
        ([graded(1, 0), graded(1, 1), graded(0, 0)], {"normalize_graders": True}),
        ([graded(1, 1), graded(1, 0), graded(1, 1, "<think>and")], {"normalize_graders": True}),
        ([tiny.episode(1, 1, 1), tiny.episode(0), tiny.episode(0, 1, final=1)], {"credit": "turn"}),
        ([tiny.episode([1, 0, 1], 1), tiny.episode([0]), tiny.episode(0, [1, 0])], {"credit": "turn"}),
    ],
    ids=["episode", "failure", "components", "unfinished thinking", "turns", "tokens"],
)  # fmt: skip
def test_no_rollout_can_expect_an_advantage(rollouts, algorithm):
    assert max(map(abs, mean_advantages(rollouts, algorithm, is_shuffled=False))) > 0.7
    assert max(map(abs, mean_advantages(rollouts, algorithm, is_shuffled=True))) < 0.1


def test_under_a_critic_no_rollout_keeps_its_own_reward():
    found = [shuffle_rewards(group_of(earning(0, 1, 2, 3), seed), True) for seed in range(60)]
    for own in range(4):
        assert {group.rewards[own] for group in found} == {0, 1, 2, 3} - {own}
    assert shuffle_rewards(group_of(earning(1, None)), has_critic=True).trainable == []


def test_turn_and_token_rewards_keep_their_places_and_their_sum():
    long, short = tiny.episode([1, 2, 4], 8, 16, final=32), tiny.episode([64, 128])
    got_short, got_long = shuffle_rewards(group_of([long, short]), has_critic=True).rollouts
    assert got_short.token_rewards == [64, 128, 0, 0, 0, 0, 0]
    assert got_long.token_rewards == [1, 62]
    assert [turn.reward for turn in got_long.turns] == [31]


def test_rewards_stay_within_a_seat_and_an_outage_stays_where_it_was():
    seats = zip(earning(1, -1, 2, -2, None, -3), "xoxoxo", strict=True)
    group = group_of([replace(each, seat=seat) for each, seat in seats])
    shuffled = [each.grade.reward for each in shuffle_rewards(group, has_critic=True).rollouts]
    assert shuffled[::2] == [2, 1, None]
    assert sorted(shuffled[1::2]) == [-3, -2, -1]


def test_the_order_follows_from_the_seed_and_the_true_rewards_come_back():
    def shuffled(seed):
        return shuffle_rewards(group_of([tiny.episode(n, [n, 1]) for n in range(9)], seed), False)

    assert shuffled(1).rewards == shuffled(1).rewards != shuffled(2).rewards
    trained = shuffled(1)
    trained.rollouts[0].advantage = trained.rollouts[0].turns[1].advantage = 0.5
    expected = group_of([tiny.episode(n, [n, 1]) for n in range(9)], 1).rollouts
    expected[0].advantage = expected[0].turns[1].advantage = 0.5
    (restored,) = with_true_rewards([trained])
    assert list(map(fields_of, restored.rollouts)) == list(map(fields_of, expected))


def test_filters_and_the_curriculum_see_shuffled_rewards_and_the_penalty_moves_too():
    async def run(requests, *_):
        pair = [tiny.rollout([0], [7], reward=0.0), tiny.rollout([0], [7] * 4, reward=2.0)]
        return [group_of(pair, each.seed) for each in requests]

    def has_signal(group):
        seen.append(group.rewards)
        return True

    seen, tasks = [], [SimpleNamespace(id=str(n)) for n in range(4)]
    algorithm = {"name": "ppo", "dynamic_sampling": True, "overlong_penalty": {"buffer_tokens": 2}}
    settings = settings_with(algorithm, rollout={"prompts_per_step": 1, "max_new_tokens": 4})
    environments, runner = [SimpleNamespace(name="test", train_tasks=tasks)], SimpleNamespace(run=run)  # fmt: skip
    collector = RolloutCollector(
        "rl", settings, environments, runner, None, Progress(), 0, has_signal, is_control=True
    )
    batch = asyncio.run(collector.take(1))
    assert seen == [[2, 0]]
    assert batch.kept[0].rewards == [1, 0]
    assert with_true_rewards(batch.sampled)[0].rewards == [0, 1]
