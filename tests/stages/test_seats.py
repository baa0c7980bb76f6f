"""Whole runs whose episodes have several seats."""

import json
import sys
import textwrap
from collections import defaultdict
from statistics import fmean

import pytest
import tomli_w

from tests import tiny
from tests.endpoints import bodies, endpoint
from tests.loopback import Reply
from tests.project import ROOT, Project, read_lines, rlrun, write_lines

GAME = """
def value(text):
    return sum(map(ord, text)) % 5

class Game:
    '''The higher reply wins, and the first seat has a bonus that only its own baseline removes.'''
    def __init__(self, seed, bonus=0):
        self.values, self.seed, self.bonus = {}, seed, bonus
    def prepare(self):
        return f"go {self.seed}"
    def advance(self, turn):
        self.values[turn.seat] = value(turn.text)
        return "after " + turn.text, 0, len(self.values) == 2
    def grade(self, messages):
        lead = self.values["a"] - self.values["b"]
        return {"a": lead + self.bonus, "b": -lead - self.bonus}

class Rigged(Game):
    def grade(self, messages):
        return {"a": 1, "b": -1}

class Settling(Game):
    games = 0
    def grade(self, messages):
        Settling.games += 1
        return super().grade(messages) if Settling.games <= 12 else {"a": 0, "b": 0}

def steady(messages):
    return "f"

def length(completion):
    return len(completion) / 10

def group_size(rollouts):
    return [len(rollouts)] * len(rollouts)
"""
STEADY = "environment.opponent={function='./game.py:steady'}"


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, tiny.save(tmp_path / "model", num_hidden_layers=1))
    (tmp_path / "game.py").write_text(GAME)
    settings = {
        "model": {"base": str(project.model)},
        "environment": {"kind": "python", "factory": "./game.py:Game", "seats": ["a", "b"]},
        "rollout": {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 2},
        "training": {"steps": 2, "learning_rate": 3e-3},
        "evaluation": {"instances": 4},
    }
    project.config.write_text(tomli_w.dumps(settings))
    return project


@pytest.fixture(autouse=True)
def _in_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_seat_and_group(rollouts):
    groups = defaultdict(list)
    for each in rollouts:
        groups[each["step"], each["group"], each["seat"]].append(each)
    return list(groups.values())


@pytest.mark.parametrize("credit", ["episode", "turn"])
def test_each_seat_is_trained_on_its_own_tokens_against_its_own_baseline(project, credit):
    run = project.run(
        *(STEADY, "environment.options={bonus=100}", f"algorithm.credit={credit}"),
        *("algorithm.advantage=centered", "algorithm.dynamic_sampling=true"),
        *("rollout.curriculum=true", "training.steps=1"),
    )
    rollouts = run.rollouts("train")
    tiny.assert_logprobs_reproduce(project.model, rollouts)
    trained = [own for own in by_seat_and_group(rollouts) if own[0]["advantage"] is not None]
    assert [len(own) for own in trained] == [4] * 4
    for own in trained:
        rewards = [each["grade"]["reward"] for each in own]
        expected = [reward - fmean(rewards) for reward in rewards]
        assert [each["advantage"] for each in own] == pytest.approx(expected)
    (line,) = run.metrics
    assert line["reward_mean"] == 0
    assert line["seats"]["python/a"]["reward_mean"] > 90
    assert line["grad_norm"] > 0
    assert "win rate on python" in run.result.output
    assert "against the function steady" in (run.path / "report.md").read_text()


def test_the_default_opponent_is_the_starting_model_and_a_resume_is_exact(project):
    whole = project.run("training.learning_rate=0.1")
    halves = project.run("training.learning_rate=0.1", "training.steps=1")
    halves.resume("--set", "training.steps=2")
    assert halves.rollouts("train") == whole.rollouts("train")
    assert halves.summary["evaluations"][-1] == whole.summary["evaluations"][-1]

    def openings(step, seat):
        own = (r for r in whole.rollouts("eval") if (r["step"], r["seat"]) == (step, seat))
        return [r["messages"][seat == "a"]["content"] for r in own]

    assert whole.summary["improvement"]["opponent"] == "the starting model"
    assert len(openings(0, "b")) == 4
    assert openings(0, "b") == openings(2, "b")  # what the opponent said
    assert openings(0, "a") != openings(2, "a")


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_rewards_that_differ_only_between_seats_are_no_signal(project, algorithm):
    run = project.run(
        *("environment.factory=./game.py:Rigged", "environment.opponent=self"),
        *(f"algorithm.name={algorithm}", "rollout.max_no_signal_steps=2", "training.steps=20"),
        expect=1,
    )
    assert len(run.metrics) == 2
    assert "self-play has settled" in " ".join(run.result.output.split())


def test_self_play_that_settles_after_it_had_signal_reaches_its_evaluation(project):
    run = project.run(
        *(STEADY, "environment.factory=./game.py:Settling", "evaluation.instances=2"),
        *("rollout.max_no_signal_steps=2", "training.steps=4"),
    )
    assert [line["no_signal_steps"] for line in run.metrics] == [0, 1, 2, 3]
    assert run.summary["evaluations"][-1]["step"] == 4
    assert "Self-play has settled" in (run.path / "report.md").read_text()


def test_a_held_out_game_stays_held_out_when_a_move_in_it_came_up_in_training(project):
    run = project.run("rollout={prompts_per_step=8, max_new_tokens=1}", "training.steps=1")
    trained, held_out = (
        {r["messages"][0]["content"] for r in run.rollouts(split) if r["seat"] == "b"}
        for split in ("train", "eval")
    )
    assert trained & held_out
    assert not run.record["overlap"]


def test_generate_keeps_the_best_reply_of_each_seat(project):
    stage = "stages=[{kind='generate', min_reward=-1000, keep_cut_off=true, tasks=3}]"
    project.config.write_text(project.config.read_text().partition("[training]")[0])
    run = project.run(STEADY, "environment.options={bonus=100}", stage)
    (replies,) = run.path.rglob("replies.jsonl")
    assert [row["seat"] for row in read_lines(replies)] == ["a", "b"] * 3
    assert run.summary["generation"][0]["samples"] == 3 * 4 * 2


def test_graders_score_each_seat_and_can_score_it_again(project):
    graders = (f"{{kind='python', function='./game.py:{f}'}}" for f in ("length", "group_size"))
    run = project.run(STEADY, f"environment.graders=[{', '.join(graders)}]", "training.steps=1")
    for each in run.rollouts("train"):
        bonus = len(each["messages"][1]["content"]) / 10 + 4
        assert each["grade"]["reward"] == pytest.approx(each["seat_rewards"][each["seat"]] + bonus)
    result = rlrun("regrade", run.path, "--json")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(lines) == 16
    assert [each["new"]["reward"] for each in lines] == [each["old"]["reward"] for each in lines]

    # This selects both seats of one episode, and only the first seat of the next.
    some = map(json.loads, rlrun("regrade", run.path, "--json", "-n", 3).stdout.splitlines())
    assert [(e["seat"], e["changed"]) for e in some] == [("a", False), ("b", False), ("a", False)]


def test_runs_are_ranked_only_against_the_same_opponent(project):
    local = "environment.opponent.model=./rival"
    tiny.save(project.folder / "rival", "gpt2")
    opponents = (local, local, STEADY)
    first, again, other = (project.run(each, command=("eval",)) for each in opponents)
    assert "against rival: win rate" in " ".join(first.result.output.split())
    assert rlrun("compare", first.path, again.path).exit_code == 0
    refusal = rlrun("compare", first.path, other.path).output
    assert "against other opponents" in " ".join(refusal.split())
    mirror = project.run(command=("eval", "--model", "./rival"))
    warned = ["a copy of itself" in " ".join(r.result.output.split()) for r in (first, mirror)]
    assert warned == [False, True]


SUPPORT = """
class Support:
    def prepare(self):
        return {"helper": [{"role": "system", "content": "help"}]}
    def advance(self, turn):
        return turn.text, 0, False
    def grade(self, messages):
        return len(messages["helper"][2]["content"]) % 2
"""


def test_an_endpoint_plays_a_user_from_the_row_and_is_never_trained_on(project):
    (project.folder / "game.py").write_text(SUPPORT)
    write_lines(project.folder / "train.jsonl", [{"persona": f"p{n}"} for n in range(12)])
    said = {"content": "hello", "reasoning_content": "my secret plan"}
    with endpoint(lambda _: Reply(body={"choices": [{"message": said}]})) as server:
        user = f"{{url='{server.url}/v1', model='a/b/c', system='be {{{{ persona }}}}'}}"
        settings = (
            *("environment.factory=./game.py:Support", "environment.train=train.jsonl"),
            *("environment.seats=['user', 'helper']", "rollout.max_turns=2", "training.steps=1"),
        )
        run = project.run(*settings, f"environment.fixed_seats.user={user}")
        misspelled = f"environment.fixed_seats.user={user.replace('persona', 'person')}"
        refused = project.run(*settings, misspelled, expect=2)
    assert "fixed_seats.user: " in refused.result.output
    rollouts = run.rollouts("train")
    assert [(each["seat"], len(each["turns"])) for each in rollouts] == [("helper", 2)] * 8
    assert [m["content"] for m in rollouts[0]["messages"] if m["role"] == "user"] == ["hello"] * 2
    assert "secret" not in json.dumps(rollouts)
    assert {body["model"] for body in bodies(server)} == {"a/b/c"}
    assert len({body["messages"][0]["content"] for body in bodies(server)}) == 4 + 2
    assert all(body["messages"][0]["content"].startswith("be p") for body in bodies(server))


AGENT = """
import json, os, urllib.request

def ask(url, text):
    body = json.dumps({"model": "any", "messages": [{"role": "user", "content": text}]}).encode()
    request = urllib.request.Request(url + "/v1/chat/completions", body, {"content-type": "application/json"})
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

urls = json.loads(os.environ["RLRUN_SEATS"])
ask(urls["b"], "after " + ask(urls["a"], "go"))
with open(os.environ["RLRUN_REWARD_FILE"], "w") as file:
    json.dump({"a": 1, "b": -1}, file)
"""


def test_an_agent_calls_each_seat_at_its_own_url(project):
    (project.folder / "agent.py").write_text(textwrap.dedent(AGENT))
    write_lines(project.folder / "held.jsonl", [{"prompt": "x"}])
    agent = f"kind='agent', command=['{sys.executable}', 'agent.py'], eval='held.jsonl'"
    run = project.run(f"environment={{{agent}, seats=['a', 'b']}}", STEADY, command=("eval",))
    first, second = run.rollouts("eval")
    assert [(r["seat"], r["grade"]["reward"]) for r in (first, second)] == [("a", 1), ("b", -1)]
    assert second["messages"][0]["content"] == "after f"


def test_the_example_runs(project):
    project.config = ROOT / "configs/self-play/config.toml"
    run = project.run(f"model.base={project.model}", "training.steps=1", "evaluation.instances=2")
    assert {each["grade"]["reward"] for each in run.rollouts("train")} == {1, -1}
