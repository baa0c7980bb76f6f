"""Which tasks the curriculum draws, given the results that it is told."""

import asyncio
import json
import random
from collections import Counter
from itertools import islice, takewhile
from statistics import fmean
from types import SimpleNamespace

import pytest

from orchestrator.config.run import Config
from orchestrator.data.tasks import SeedList
from orchestrator.environments.base import task_stream
from orchestrator.progress import Progress
from orchestrator.records import Grade, Group, Rollout
from orchestrator.reporting.metrics import signal_metrics
from orchestrator.rollout.collector import RolloutCollector
from orchestrator.rollout.curriculum import MAX_REPEATS, MIN_QUEUED, Curriculum


def environment(tasks, name="tasks"):
    return SimpleNamespace(name=name, train_tasks=SeedList(range(tasks)))


def drawn(curriculum, steps, has_signal):
    draws = []
    for _ in range(steps):
        draws += (step := curriculum.draw())
        for draw in step:
            curriculum.record(draw, has_signal(draw))
    return draws


def one_in_five(draw):
    return draw.row % 5 == 0


def test_most_draws_teach_and_every_task_still_comes_back():
    draws = drawn(Curriculum([environment(100)], [1], 0, 8), 100, one_in_five)
    assert fmean(map(one_in_five, draws)) > 0.65
    counts = Counter(draw.row for draw in draws)
    assert len(counts) == 100
    assert min(counts.values()) >= 2


def test_a_task_that_begins_to_teach_is_found_and_one_that_stops_is_dropped():
    curriculum = Curriculum([environment(40)], [1], 0, 8)
    drawn(curriculum, 30, lambda draw: draw.row < 8)
    later = drawn(curriculum, 60, lambda draw: draw.row >= 32)[-240:]
    assert {draw.row for draw in later if draw.repeats} == set(range(32, 40))


@pytest.mark.parametrize("result", [True, False, None], ids=["all", "none", "outages"])
def test_where_nothing_can_be_saved_the_draws_are_the_usual_ones(result):
    environments = [environment(30, "a"), environment(7, "b")]
    draws = drawn(Curriculum(environments, [1, "size"], 3, 4), 25, lambda _: result)
    usual = islice(task_stream(environments, [1, "size"], 3), 100)
    assert [(d.environment, d.row) for d in draws] == [(e.name, t.row["seed"]) for e, t in usual]


def test_weights_hold_when_only_one_environment_teaches():
    curriculum = Curriculum([environment(50, "a"), environment(50, "b")], [1, 3], 0, 8)
    draws = drawn(curriculum, 50, lambda draw: draw.environment == "a" and one_in_five(draw))
    assert Counter(draw.environment for draw in draws) == {"a": 100, "b": 300}
    assert {draw.environment for draw in draws if draw.repeats} == {"a"}


def test_a_million_tasks_keep_a_small_state_and_no_few_of_them_fill_the_run():
    curriculum = Curriculum([environment(1_000_000)], [1], 0, 8)
    draws = drawn(curriculum, 300, lambda draw: draw.row % 20 == 0)
    assert max(Counter(draw.row for draw in draws).values()) == 1 + MAX_REPEATS
    before_any_repeat = takewhile(lambda draw: not draw.repeats, draws)
    assert sum(draw.row % 20 == 0 for draw in before_any_repeat) > MIN_QUEUED
    drawn(curriculum, 1000, lambda _: True)
    assert len(json.dumps(curriculum.state([]))) < 20_000


def test_an_environment_whose_tasks_have_changed_starts_afresh():
    curriculum = Curriculum([environment(1000)], [1], 0, 8)
    drawn(curriculum, 10, one_in_five)
    state = json.loads(json.dumps(curriculum.state(curriculum.draw())))
    draws = Curriculum([environment(8)], [1], 0, 8, state=state).draw()
    assert sorted(draw.row for draw in draws) == list(range(8))


class Runner:
    """Gives each task the rewards that `rewards_of` says, after a wait that `rng` decides."""

    def __init__(self, rewards_of, rng):
        self.rewards_of, self.rng = rewards_of, rng

    async def run(self, requests, *_):
        for _ in range(self.rng.randrange(30)):
            await asyncio.sleep(0)
        return [Group([self._rollout(each, r) for r in self.rewards_of(each)]) for each in requests]

    def _rollout(self, request, reward):
        grade = Grade.error("down") if reward is None else Grade(reward)
        return Rollout(request.task.id, "tasks", 0, request.seed, [], [], [], grade, "done", 0)


def mixed(request):
    """A fifth of the tasks teach, and the rest are easy. The mean is 0.9."""
    return [0, 1, 0, 1] if request.task.row["seed"] % 5 == 0 else [1] * 4


def collect(steps, rewards_of=mixed, timing=0, state=None, dynamic=False, **rollout):
    config = Config(
        model={"base": "tiny"},
        environment={"kind": "arithmetic"},
        algorithm={"dynamic_sampling": dynamic},
        rollout={"curriculum": True, "prompts_per_step": 8} | rollout,
        training={"steps": 1000},
    )
    runner = Runner(rewards_of, random.Random(timing))

    async def run():
        collector = RolloutCollector(
            "rl", config, [environment(60)], runner, None, Progress(), state=state
        )
        batches = [(await collector.take(step)).sampled for step in steps]
        saved = json.loads(json.dumps(collector.state()))
        await collector.aclose()
        return batches, saved

    return asyncio.run(run())


def tasks(batches):
    return [[(g.rollouts[0].task_id, g.rollouts[0].seed, g.weight) for g in b] for b in batches]


@pytest.mark.parametrize("curriculum", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("staleness", [0, 2])
def test_neither_timing_nor_a_resume_changes_the_draws(curriculum, dynamic, staleness):
    settings = {"curriculum": curriculum, "dynamic": dynamic, "max_staleness": staleness}
    whole, _ = collect(range(1, 17), **settings)
    first, state = collect(range(1, 12), timing=1, **settings)
    rest, _ = collect(range(12, 17), timing=2, state=state, **settings)
    assert tasks(first + rest) == tasks(whole)
    assert any(not group.weight for batch in whole for group in batch) == curriculum


def test_dynamic_sampling_needs_fewer_groups():
    plain, own = (collect(range(1, 31), dynamic=True, curriculum=c)[0] for c in (False, True))
    assert sum(map(len, own)) < 0.7 * sum(map(len, plain))


def test_the_scale_of_the_rewards_changes_nothing():
    scaled, _ = collect(range(1, 16), lambda request: [1e-4 * r - 500 for r in mixed(request)])
    assert tasks(scaled) == tasks(collect(range(1, 16))[0])


def test_an_outage_does_not_count_against_a_task():
    _, before = collect(range(1, 12))
    _, after = collect(range(12, 15), lambda _: [1, None, None, None], state=before)
    was, now = ({d[1]: d[4] for d in s["environments"]["tasks"]["queue"]} for s in (before, after))
    assert now.items() <= was.items()
    assert len(now) > len(was) / 2


def test_the_unbiased_metrics_are_those_of_the_whole_set():
    batches, _ = collect(range(1, 201))
    lines = [signal_metrics(each, lambda group: group.has_signal, True) for each in batches]
    assert fmean(r for batch in batches for group in batch for r in group.rewards) < 0.7
    assert fmean(line["unbiased_reward_mean"] for line in lines) == pytest.approx(0.9, abs=0.02)
    assert fmean(line["unbiased_no_signal_rate"] for line in lines) == pytest.approx(0.8, abs=0.04)
    assert {line["repeat_no_signal_rate"] for line in lines} <= {None, 0}
