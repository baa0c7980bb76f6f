"""Graders on the kinds of environment that have a reward of their own."""

import json

import pytest

from tests.configs import flags, write
from tests.endpoints import endpoint
from tests.project import rlrun
from tests.rollout.groups import play_groups
from tests.scripted import ScriptedProject

SOURCE = """
    class Sums:
        def __init__(self, task, named=False):
            self.task, self.named = task, named

        def prepare(self):
            return self.task.get("prompt", "0")

        def advance(self, turn):
            return None, 0.25, True

        def grade(self, messages):
            is_long = len(messages[-1]["content"]) > 1
            return {"exact": 2 * is_long, "bonus": 1} if self.named else 2 * is_long

    class Silent:
        def __init__(self, task):
            self.task = task

        def prepare(self):
            return self.task["prompt"]

    def abstains(completions):
        return [None] * len(completions)

    def seen(prompts, completions, log_extra):
        log_extra("given", list(zip(prompts, completions)))
        return [0] * len(completions)
"""
EXACT = "environment.graders=[{kind='exact', weight=0.5}]"


@pytest.fixture
def project(tmp_path):
    (project := ScriptedProject(tmp_path)).write("own.py", SOURCE)
    text = "[model]\nbase = 'scripted'\n[environment]\nkind = 'python'\nfactory = './own.py:Sums'\n"
    project.config.write_text(text)
    return project


def right_if_even(number, _):
    return str(number) if number % 2 == 0 else "wrong"


def grades(run):
    return {r["messages"][0]["content"]: r["grade"] for r in run.rollouts("eval")}


def regraded(run, *overrides):
    result = rlrun("regrade", run.path, "--json", *flags(overrides))
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_the_scores_are_added_and_every_part_has_a_name(project):
    run = project.evaluate(right_if_even, EXACT, tasks=2)
    found = {task: (each["reward"], each["components"]) for task, each in grades(run).items()}
    assert found == {
        "0": (0.75, {"turns": 0.25, "exact": 1}),
        "1": (2.25, {"environment": 2, "turns": 0.25, "exact": 0}),
    }
    assert run.summary["evaluations"][0]["components"]["environment"] == 1


def test_a_part_with_a_graders_name_is_kept_apart(project):
    run = project.evaluate(right_if_even, EXACT, "environment.options.named=true", tasks=2)
    parts = {"environment/exact": 2, "bonus": 1, "turns": 0.25, "exact": 0}
    assert grades(run)["1"]["components"] == parts


@pytest.mark.parametrize("graders", [(EXACT,), ()], ids=["replaced", "added"])
def test_a_regrade_keeps_the_environments_part_and_runs_no_episode(project, graders):
    run = project.evaluate(right_if_even, *graders, tasks=2)
    project.write("own.py", "class Sums: ...")
    lines = regraded(run, "environment.graders=[{kind='regex', pattern='wrong', weight=10}]")
    assert sorted(each["new"]["reward"] for each in lines) == [0.25, 12.25]
    assert not any("exact" in each["new"]["components"] for each in lines)
    if graders:
        assert not any(each["changed"] or each["skipped"] for each in regraded(run))
        alone = regraded(run, "environment.graders=[]")
        assert sorted(each["new"]["reward"] for each in alone) == [0.25, 2.25]


def test_a_reply_that_breaks_a_grader_keeps_nothing_of_the_environments_reward(project):
    project.reward("return int(completion)")
    own = f"environment.graders=[{{kind='python', function='{project.folder}/rewards.py:score'}}]"
    found = grades(project.evaluate(right_if_even, own, tasks=3))
    assert (found["1"]["status"], found["1"]["reward"], found["2"]["reward"]) == ("failed", 0, 2.25)


def test_the_graders_may_be_the_only_reward(project):
    silent = f"environment.factory='{project.folder}/own.py:Silent'"
    found = grades(project.evaluate(right_if_even, EXACT, silent, tasks=2))
    assert [found[task]["components"] for task in "01"] == [{"exact": 1}, {"exact": 0}]


def test_a_missing_gold_is_refused_before_any_episode(project):
    other = "environment.graders=[{kind='exact', answer='answr'}]"
    run = project.evaluate(right_if_even, other, tasks=2, expect=2)
    assert "did you mean `answer`" in run.result.output


def test_preflight_finds_that_a_seed_has_no_gold(project):
    with endpoint(lambda _: pytest.fail("an episode ran")) as server:
        remote = f"topology={{engine='openai', url='{server.url}/v1'}}"
        run = project.run(remote, EXACT, command=("eval",), expect=2)
    assert "no column `answer`; the row has `seed`" in run.result.output


def test_a_batch_function_sees_the_conversation_and_may_abstain(project):
    functions = (f"{project.folder}/own.py:{name}" for name in ("abstains", "seen"))
    graders = [
        {"kind": "python", "function": each, "weight": 1 - n} for n, each in enumerate(functions)
    ]
    settings = {"kind": "python", "factory": f"{project.folder}/own.py:Sums", "graders": graders}
    ((rollout,),) = play_groups(settings, ["long"])
    assert (rollout.grade.reward, rollout.grade.is_skipped) == (2.25, False)
    assert rollout.grade.extras == {"seen/given": ["0", "long"]}


def test_a_game_and_a_shell_task_take_graders(tmp_path):
    polite = [{"kind": "regex", "pattern": "please", "weight": 0.5}]
    rows = write(tmp_path / "rows.jsonl", '{"prompt": "Rest.", "verify": "true"}')
    shell = {"kind": "shell", "train": str(rows), "eval": str(rows)}
    for settings, own in (({"kind": "wordle"}, {"solved": 0}), (shell, {"environment": 1})):
        ((rollout,),) = play_groups(settings | {"graders": polite}, ["please"])
        assert rollout.grade.components == own | {"regex": 1}
        assert rollout.grade.reward == sum(own.values()) + 0.5


def test_a_grader_may_not_take_the_name_of_the_environments_part(tmp_path):
    config = write(
        tmp_path / "config.toml", "model.base = 'org/m'\n", "environment.kind = 'wordle'"
    )
    named = "environment.graders=[{kind='length', max=9, name='turns'}]"
    assert "is the name of a part" in rlrun("validate", config, "--set", named).output
