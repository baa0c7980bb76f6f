"""Scores that only compare a group, in whole runs: they train, and measure nothing."""

import json
from types import SimpleNamespace

import pytest
import tomli_w

from orchestrator.algorithms.gdpo import Gdpo
from orchestrator.algorithms.rejection_sampling import Candidate, PassRule, SeenScores
from orchestrator.config.settings import Settings
from orchestrator.environments.python.config import PythonEnvironmentConfig
from orchestrator.records import Grade, Group, Rollout, Turn
from orchestrator.reporting.findings import held_out_flat
from tests.configs import faults, write
from tests.endpoints import bodies, endpoint
from tests.graders.judges import by_length, group_judge
from tests.project import read_lines, rlrun

SOURCE = """
    def rank(rollouts):
        assert len(rollouts) == 4
        values = [sum(map(ord, each.completion)) for each in rollouts]
        return [10 * sum(other < own for other in values) for own in values]

    def even(completion):
        return len(completion) % 2 == 0

    class Silent:
        def prepare(self):
            return "x"
"""


def graders(project, *listed):
    own = write(project.folder / "own.py", SOURCE)
    tables = [
        {"kind": "python", "function": f"{own}:{each}"} if isinstance(each, str) else each
        for each in listed
    ]
    inline = (", ".join(tomli_w.dumps(each).splitlines()) for each in tables)
    return f"environment.graders=[{', '.join('{' + each + '}' for each in inline)}]"


def kinds(run):
    return {finding["kind"] for finding in run.summary["findings"]} - {"mostly_truncated"}


def test_a_run_with_only_a_group_judge_trains_and_says_that_it_has_no_measure(project):
    def answer(request):
        return by_length(request, lambda reply: sum(map(ord, reply)) % 11)

    with endpoint(answer) as server:
        run = project.run(graders(project, group_judge(server)), "rollout.curriculum=true")
    assert all(line["grad_norm"] > 0 for line in run.metrics)
    assert len(bodies(server)) == 1 + 2 * 2
    assert (run.summary["verdict"], run.summary["evaluations"]) == (None, [])
    assert kinds(run) == {"no_measure"}
    assert "[[evaluation.sets]]" in run.result.output


def test_an_environment_that_turns_out_to_give_no_reward_has_no_verdict(project):
    own = f"environment={{kind='python', factory='{project.folder}/own.py:Silent'}}"
    project.config.write_text(project.config.read_text().replace('train = "train.jsonl"', ""))
    run = project.run(own, graders(project, "rank"))
    assert (run.summary["verdict"], run.summary["improvement"]) == (None, None)
    assert kinds(run) == {"no_measure"}


def test_beside_another_grader_they_train_under_gdpo_and_reach_no_evaluation(project):
    run = project.run(graders(project, "even", "rank"), "algorithm.normalize_graders=true")
    for line in run.metrics:
        assert line["absolute_reward_mean"] == line["components"]["even"] < line["reward_mean"]
    assert all(r["advantage"] for r in run.rollouts("train") if r["grade"]["relative"] == 30)
    for line in read_lines(run.path / "evaluations.jsonl"):
        assert (line["weights"], set(line["components"])) == ({"even": 1}, {"even"})
    assert run.summary["verdict"]
    assert "no_measure" not in kinds(run)
    for selection in (("--worst", "--limit", "3"), ("--eval", "dataset", "--limit", "3")):
        result = rlrun("regrade", run.path, "--json", *selection)
        lines = list(map(json.loads, result.stdout.splitlines()))
        assert [(each["changed"], each["skipped"]) for each in lines] == [(False, None)] * 3


@pytest.mark.parametrize("others", [(), ("even",)], ids=["alone", "with a check"])
def test_they_rank_generated_replies_and_pass_none(project, others):
    stage = "stages=[{kind='generate', tasks=6, keep_cut_off=true}]"
    run = project.run(graders(project, *others, "rank"), stage)
    (record,), folder = run.summary["generation"], run.path / "stages/generate"
    samples = [
        line for file in run.path.rglob("rollouts/**/generate/*.jsonl") for line in read_lines(file)
    ]
    evens = [each["grade"]["components"].get("even") for each in samples]
    assert len(samples) == 24
    if others:
        assert record["pass_rate"] == record["mean_reward"] == pytest.approx(sum(evens) / 24)
    else:
        assert (record["pass_rate"], record["mean_reward"]) == (None, None)
        pairs = read_lines(folder / "pairs.jsonl")
        assert pairs
        assert all(each["chosen_reward"] > each["rejected_reward"] for each in pairs)


def test_gdpo_takes_the_environments_own_reward_as_one_part():
    environment = {"kind": "wordle", "graders": [{"kind": "length", "max": 9, "weight": 0.5}]}
    gdpo = Gdpo(Settings(model={"base": "org/model"}, environment=environment))

    def rollout(own):
        grade, turns = Grade(own + 0.5, components={"length": 1}), [Turn("", 1, "stop", 0)]
        return Rollout("t", "wordle", 0, 0, [], [], turns, grade, "done", 0, own_grade=Grade(own))

    assert gdpo.has_signal(Group([rollout(0), rollout(1)]))
    assert not gdpo.has_signal(Group([rollout(1), rollout(1)]))


def test_a_rise_in_relative_scores_is_no_sign_of_memorising():
    def stage(**more):
        steps = [{"stage": "rl", "step": n + 1, "reward_mean": n} | more for n in range(30)]
        change = {"set": "s", "delta": 0, "ci95": [-0.1, 0.1], "to_step": 30}
        return SimpleNamespace(improvements=[change], metrics=steps, first_step=0)

    assert held_out_flat(stage(), None)
    assert not held_out_flat(stage(absolute_reward_mean=0.5), None)


def test_a_grader_cannot_lift_a_failed_task_to_a_pass():
    def candidate(own):
        grade = Grade(own + 2, components={"length": 2})
        rollout = Rollout("t", "python", 0, 0, [], [], [], grade, "done", 0, own_grade=Grade(own))
        return Candidate(rollout, [], [])

    config = PythonEnvironmentConfig(
        kind="python", factory="m:f", graders=[{"kind": "length", "max": 9}]
    )
    (seen := SeenScores()).add(candidate(0))
    rule = PassRule.inferred(config, seen)
    assert [rule.passes(candidate(own)) for own in (0, 1)] == [False, True]


@pytest.mark.parametrize(
    ("others", "setting", "message"),
    [
        ((), "seed=1", "no measure of gain"),
        ((), "rollout.group_size=1", "a relative grader"),
        ((), "evaluation.gate={min_reward=1}", "no evaluation set"),
        ((), "stages=[{kind='generate', min_reward=1}]", "not relative"),
        (("even",), "evaluation.gate={min_reward=1, grader='rank'}", "relative scores"),
        (("even",), "sweep={objective={metric='rank'}, grid={seed=[0, 1]}}", "relative scores"),
    ],
)
def test_validation_says_where_they_cannot_serve(project, others, setting, message):
    found = faults(project.config, graders(project, *others, "rank"), setting)
    assert any(message in each["message"] for each in found), found
