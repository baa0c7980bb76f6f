"""Settings that only a whole run carries to where they act."""

import json

import pytest

from tests import tiny
from tests.configs import write
from tests.loopback import Loopback, Reply
from tests.project import Project, rlrun, write_lines

TALKATIVE = """
    import asyncio
    arrived = []

    class Game:
        def prepare(self):
            return "go"
        async def advance(self, turn):
            arrived.append(self)
            is_first = len(arrived) == 1
            for _ in range(PATIENCE * is_first):
                await asyncio.sleep(0.01 * (len(set(arrived)) == len(arrived)))
            return "z" * 50, float(is_first and len(set(arrived)) < len(arrived)), False
"""


def replies(run, split):
    return [rollout["messages"][-1]["content"] for rollout in run.rollouts(split)]


def test_top_p_and_stop_shape_the_samples_and_name_and_tags_label_the_run(project, monkeypatch):
    narrow = "rollout.top_p=1e-9", "evaluation={temperature=2.0, top_p=1e-9, samples=2}"  # fmt: skip
    run = project.run(*narrow, "training.steps=1", "evaluation.instances=1")
    assert len(set(replies(run, "train")[:4])) == len(set(replies(run, "eval")[:2])) == 1

    monkeypatch.chdir(project.folder)
    every_token = f"rollout.stop={json.dumps(tiny.VOCABULARY)}"
    labels = "--set=name=mine", "--set=tags.team=blue", "--set=training.steps=1"
    assert rlrun("launch", project.config, f"--set={every_token}", *labels).exit_code == 0
    (run.path,) = project.folder.glob("runs/*mine*")
    rollouts = run.rollouts("train") + run.rollouts("eval")
    assert {rollout["turns"][0]["token_count"] for rollout in rollouts} == {1}
    assert run.summary["tags"] == {"team": "blue"}


@pytest.mark.parametrize(("deterministic", "patience"), [("true", 30), ("false", 3000)])
def test_episodes_keep_to_their_limits_and_to_waves_unless_freed(project, deterministic, patience):
    """The first episode waits in its first turn, and earns 1 if another gets to its second."""
    file = write(project.folder / "game.py", TALKATIVE.replace("PATIENCE", str(patience)))
    game = f"environment={{kind='python', factory='{file}:Game'}}"
    limits = "max_new_tokens=4, max_turns=9, max_observation_tokens=3, max_total_tokens=30"
    run = project.run(
        game, f"rollout={{{limits}, deterministic={deterministic}}}", command=("eval",)
    )
    for rollout in run.rollouts("eval"):
        (segment,) = rollout["segments"]
        assert len(segment["prompt_token_ids"] + segment["response_token_ids"]) <= 30
        assert (rollout["messages"][2]["content"], rollout["stop_reason"]) == ("zzz", "length")
    assert sum(r["grade"]["reward"] for r in run.rollouts("eval")) == (deterministic == "false")


def test_a_run_stops_at_its_own_rate_of_errors(project):
    project.reward("""
        if sum(map(ord, completion)) % 2:
            raise ConnectionRefusedError(111, "Connection refused")
        return 1
    """)
    assert project.run().summary["status"] == "succeeded"
    run = project.run("rollout.max_error_rate=0.1", expect=1)
    assert "errors persist" in run.summary["error"]


def test_a_stage_grades_in_a_sandbox_of_its_own(project):
    script = "import resource; print(resource.getrlimit(resource.RLIMIT_FSIZE)[0] / 2**20)"
    grader = f"environment.graders=[{{kind='script', script='{write(project.folder / 's.py', script)}'}}]"  # fmt: skip
    small = "rollout={prompts_per_step=1, group_size=2, max_new_tokens=1}", "evaluation.instances=1", "training.steps=1"  # fmt: skip
    run = project.run(
        grader, *small, "sandbox.disk_mb=5", "stages=[{kind='rl', sandbox.disk_mb=7}]"
    )
    assert (run.summary["evaluations"][0]["mean_reward"], run.metrics[0]["reward_mean"]) == (5, 7)


@pytest.fixture
def evaluate(tmp_path):
    """On an endpoint that repeats the prompt, a number, which earns a tenth of itself."""
    project = Project(tmp_path, "far-away")
    project.reward("""
        if completion == "9":
            raise ConnectionRefusedError(111, "Connection refused")
        return int(completion) / 10
    """)
    rows = write_lines(tmp_path / "numbers.jsonl", [{"prompt": str(n)} for n in range(10)])

    def echo(request):
        return Reply(body={"choices": [{"message": (request.body or {}).get("messages", [0])[0]}]})

    def run(*overrides, expect=0):
        with Loopback(echo) as server:
            remote = f"topology={{engine='openai', url='{server.url}/v1'}}"
            own = (each.replace("ROWS", f"'{rows}'") for each in ("environment.eval=ROWS", *overrides))  # fmt: skip
            done = project.run(remote, *own, command=("eval",), expect=expect)
        return done.summary, [request.body for request in server.requests if request.body]

    return run


MEASURED = "skip=2, instances=4, samples=2, temperature=0.5, top_p=0.7, max_new_tokens=9, stop='!', pass_reward=0.45"  # fmt: skip


@pytest.mark.parametrize(
    ("settings", "measured_sets"),
    [
        (f"evaluation={{{MEASURED}}}", 1),
        (f"evaluation={{instances=1, sets=[{{name='s', data=ROWS, {MEASURED}}}]}}", 1),
        (f"evaluation={{{MEASURED}, sets=[{{name='s', data=ROWS}}]}}", 2),
    ],
    ids=["held-out tasks", "a set's own", "a set inherits"],
)
def test_each_setting_of_a_measurement(evaluate, settings, measured_sets):
    summary, bodies = evaluate(settings)
    asked = [each for each in bodies if each["temperature"]]
    assert sorted(each["messages"][0]["content"] for each in asked) == sorted("2345" * 2 * measured_sets)  # fmt: skip
    assert {(b["temperature"], b["top_p"], b["max_tokens"], *b["stop"]) for b in asked} == {(0.5, 0.7, 9, "!")}  # fmt: skip
    assert summary["evaluations"][-1]["pass_at_k"]["1"] == 0.25


@pytest.mark.parametrize(
    ("gate", "code"), [("min_reward=0.3", 3), ("min_reward=0.3, max_error_rate=0.1", 0), ("min_reward=0.6, set='s'", 0)]
)  # fmt: skip
def test_a_gate_judges_the_set_that_it_names_and_allows_its_errors(evaluate, gate, code):
    high = "{name='s', data=ROWS, skip=7, instances=2}"
    summary, _ = evaluate(
        f"evaluation={{instances=10, sets=[{high}], gate={{{gate}}}}}", expect=code
    )
    assert summary["gate"]["passed"] == (code == 0)
