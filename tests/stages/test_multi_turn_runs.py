"""Whole runs of several turns, with tools and with users' environments."""

import html
import json
import re
import textwrap

import pytest

from orchestrator.store.run_folder import RunFolder
from tests import templates, tiny
from tests.configs import write
from tests.project import ROOT, Project, read_lines, rlrun, write_lines

CALL = '<tool_call>{"name":"double","arguments":{"n":21}}</tool_call>'
WORDS = (CALL, "<tool_call>?", "<think>hm</think>", "a", "b")
TOOLS = "environment.tools=['./tools.py:double']"
PYTHON = "environment={kind='python', factory='./game.py:Game'}"
GAME = """
import numpy as np

class Game:
    def __init__(self, seed):
        self.board = np.arange(2) + seed % 5
    def prepare(self):
        return "go"
    def advance(self, turn):
        self.board += 1
        return {"board": self.board}, np.float32(len(turn.text) / 4), np.bool_(False), {"board": self.board}
"""


@pytest.fixture(autouse=True)
def _in_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def agent(folder, template=templates.HERMES, game=GAME):
    project = Project(folder, tiny.save_agent(folder / "model", template, WORDS))
    (folder / "tools.py").write_text("def double(n: int):\n    return 2 * n\n")
    (folder / "game.py").write_text(textwrap.dedent(game))
    return project


def first_step(run):
    return [rollout for rollout in run.rollouts("train") if rollout["step"] == 1]


@pytest.mark.parametrize("template", ["HERMES", "STRIPS_THINKING", "UNKNOWN_FORMAT"])
def test_a_run_with_tools_trains_on_the_tokens_that_it_sampled(tmp_path, template):
    project = agent(tmp_path, getattr(templates, template))
    run = project.run(TOOLS, "rollout.temperature=0.8", "rollout.group_size=16")
    rollouts, tokenizer = first_step(run), tiny.agent_tokenizer(words=WORDS)
    tiny.assert_logprobs_reproduce(project.model, rollouts, temperature=0.8)
    results = [m["content"] for r in rollouts for m in r["messages"] if m["role"] == "tool"]
    assert "42" in results
    assert any(result.startswith("Error: the call can't be read") for result in results)
    assert any(len(r["segments"]) > 1 for r in rollouts) == (template == "STRIPS_THINKING")
    metrics = run.metrics[0]
    assert metrics["logprob_gap_max"] < 1e-3
    assert metrics["turns_mean"] == sum(len(r["turns"]) for r in rollouts) / 32 > 1
    assert metrics["tool_error_rate"] == pytest.approx(1 - results.count("42") / len(results))
    assert "double" in tokenizer.decode(rollouts[0]["segments"][0]["prompt_token_ids"])


def test_ids_that_encode_otherwise_are_kept_through_later_turns(tmp_path):
    project = agent(tmp_path)
    rollouts = first_step(project.run(PYTHON, "rollout.group_size=16", "training.steps=1"))
    tiny.assert_logprobs_reproduce(project.model, rollouts)
    tokenizer = tiny.tokenizer()
    a, b, ab = tokenizer.convert_tokens_to_ids(["a", "b", "ab"])
    assert tokenizer.encode("ab", add_special_tokens=False) == [ab]
    early = [s["response_token_ids"][:-20] for r in rollouts for s in r["segments"]]
    assert any(ids[n : n + 2] == [a, b] for ids in early for n in range(len(ids)))
    assert {len(rollout["segments"]) for rollout in rollouts} == {1}


def test_tool_runs_can_be_shown_regraded_and_learned_from(tmp_path):
    project = agent(tmp_path)
    run = project.run(TOOLS, "rollout.max_new_tokens=12", "rollout.group_size=8")
    assert '{"name": "double", "arguments": {"n": 21}}' in rlrun("show", run.path, "--all").stdout
    (tmp_path / "tools.py").write_text("raise SystemExit")
    assert "32 rollouts again: none changed" in rlrun("regrade", run.path).stdout
    options = ("--min-reward", 0, "--per-task", 8, "-o", tmp_path / "best.jsonl")
    assert rlrun("export-rollouts", run.path, *options).exit_code == 0
    rows = read_lines(tmp_path / "best.jsonl")
    assert all(row["tools"] and row["messages"][-1]["role"] == "assistant" for row in rows)
    assert any("tool_calls" in message for row in rows for message in row["messages"])
    project.run("stages=[{kind='sft', data='best.jsonl', training={steps=1}}]")


def test_a_users_environment_saves_numpy_values_as_plain_data(tmp_path):
    run = agent(tmp_path).run(PYTHON, "rollout.max_turns=3")
    for rollout in first_step(run):
        start = int(rollout["task_id"].removeprefix("seed-")) % 5
        assert rollout["messages"][2]["content"] == json.dumps({"board": [start + 1, start + 2]})
        assert [turn["info"]["board"][0] - start for turn in rollout["turns"]] == [1, 2, 3]
        assert rollout["grade"]["reward"] == sum(len(turn["text"]) / 4 for turn in rollout["turns"])
        assert rollout["stop_reason"] == "max_turns"
    trained, held_out = ({r["task_id"] for r in run.rollouts(split)} for split in ("train", "eval"))
    assert (len(held_out), trained & held_out) == (8, set())
    assert "grades its episodes while they run" in rlrun("regrade", run.path).stderr


def test_a_users_environment_has_rows_tools_resets_snapshots_and_a_grade(tmp_path):
    game = """
    class Game:
        def __init__(self, task, bonus):
            self.task, self.bonus, self.total, self.tools = task, bonus, 0, [self.double]
        def double(self, n: int):
            self.total += n
        async def prepare(self):
            return [{"role": "user", "content": self.task["prompt"]}]
        def advance(self, turn):
            return {"observation": "anew", "reset": True}
        def snapshot(self):
            return str(self.total).encode()
        def grade(self, messages):
            return {"total": self.total, "bonus": self.bonus}
    """
    project, rows = agent(tmp_path, game=game), tmp_path / "train.jsonl"
    write_lines(rows, [{"prompt": "same", "hidden": n} for n in range(20)])
    settings = (
        f"environment.train='{rows}'",
        "environment.options.bonus=0.5",
        "rollout.snapshots=true",
    )
    run = project.run(PYTHON, *settings, "rollout.max_turns=3")
    rollouts, snapshots = first_step(run), RunFolder.open(run.path).snapshots
    tiny.assert_logprobs_reproduce(project.model, rollouts)
    assert "also trained on" not in run.result.output
    assert any(rollout["grade"]["reward"] > 21 for rollout in rollouts)
    for rollout in rollouts:
        total = int(snapshots.get(rollout["turns"][-1]["snapshot"]))
        assert (rollout["grade"]["reward"], len(rollout["segments"])) == (total + 0.5, 3)


def test_a_users_harness_is_trained_through_the_chat_endpoint(tmp_path):
    game = """
    import httpx

    class Game:
        def run(self, chat_url):
            messages = []
            for _ in range(2):
                messages.append({"role": "user", "content": "go"})
                reply = httpx.post(f"{chat_url}/v1/chat/completions", json={"messages": messages}, timeout=60)
                messages.append(reply.json()["choices"][0]["message"])
            return len(messages[-1]["content"])
    """
    project = agent(tmp_path, game=game)
    run = project.run(PYTHON, "evaluation.instances=2", "training.steps=1")
    tiny.assert_logprobs_reproduce(project.model, rollouts := first_step(run))
    assert all(r["grade"]["reward"] == len(r["turns"][1]["text"]) for r in rollouts)
    assert {len(rollout["segments"]) for rollout in rollouts} == {1}
    assert "if the harness offers tools" not in (run.path / "logs/run.log").read_text()


def test_a_run_with_a_harness_warns_of_a_tokenizer_that_cannot_spell_a_call(tmp_path):
    game = """
    import httpx

    class Game:
        def run(self, chat_url):
            request = {"messages": [{"role": "user", "content": "go"}]}
            return len(httpx.post(f"{chat_url}/v1/chat/completions", json=request, timeout=60).text)
    """
    (tmp_path / "game.py").write_text(textwrap.dedent(game))
    project = Project(tmp_path, tiny.save(tmp_path / "model"))
    run = project.run(PYTHON, "evaluation.instances=2", command=("eval",))
    assert "if the harness offers tools" in (run.path / "logs/run.log").read_text()


def test_a_users_environment_may_hold_one_episode_at_a_time(tmp_path):
    game = """
    import threading
    LOCK = threading.Lock()

    class Game:
        def prepare(self):
            assert LOCK.acquire(timeout=5)
            return "go"
        def advance(self, turn):
            return "on", len(turn.text), False
        def close(self):
            LOCK.release()
    """
    run = agent(tmp_path, game=game).run(
        PYTHON, "environment.max_episodes=1", "rollout.max_turns=2"
    )
    assert [metrics["error_rate"] for metrics in run.metrics] == [0, 0]


def test_environments_mix_by_weight_and_are_reported_apart(tmp_path):
    mix = "environment=[{kind='python', factory='./game.py:Game', weight=3}, {kind='arithmetic'}]"
    run = agent(tmp_path).run(mix, "rollout.prompts_per_step=4", "rollout.max_turns=2")
    apart = run.metrics[0]["environments"]
    assert {name: (each["rollouts"], each["turns_mean"]) for name, each in apart.items()} == {
        "python": (12, 2),
        "arithmetic": (4, 1),
    }
    own = [r["grade"]["reward"] for r in first_step(run) if r["environment"] == "python"]
    assert apart["python"]["reward_mean"] == pytest.approx(sum(own) / 12)
    assert "| arithmetic | 8 |" in (run.path / "report.md").read_text()
    assert "Reward by environment" in (run.path / "report.html").read_text()


def test_a_resumed_run_of_several_turns_is_the_same_run(tmp_path):
    project = agent(tmp_path)
    whole = project.run(TOOLS, "training.steps=3", "training.schedule='constant'")
    broken = project.run(TOOLS, "training.steps=1", "training.schedule='constant'")
    broken.resume("--set", "training.steps=3")
    assert broken.rollouts("train") == whole.rollouts("train")
    (tmp_path / "tools.py").write_text("def double(n: int):\n    return 3 * n\n")
    assert "tools.py: line 2" in broken.resume("--set", "training.steps=4", expect=2).stderr


@pytest.mark.parametrize(
    ("game", "setting", "message"),
    [
        ("class Gaem: ...", "seed=0", "did you mean `Gaem`"),
        ("class Game: ...", "seed=0", "has no method `prepare`"),
        (GAME.replace("seed)", "level)"), "seed=0", "missing a required argument: 'level'"),
        (GAME, "environment.options.sed=1", "takes no `sed`"),
        (GAME.replace('return "go"', "1 / 0"), "seed=0", "game.py:8"),
        (GAME.replace("advance", "step"), "seed=0", "add a method `advance` or `grade`"),
        (
            GAME.replace('"go"', '"go" * 99'),
            "rollout.max_prompt_tokens=50",
            "the prompt has 202 tokens",
        ),
        (
            GAME.replace('return "go"', "__import__('time').sleep(3)"),
            "rollout.timeout_s=0.1",
            "did not open within",
        ),
    ],
    ids=range(8),
)
def test_a_faulty_environment_is_refused_before_the_run(tmp_path, game, setting, message):
    assert message in agent(tmp_path, game=game).run(PYTHON, setting, expect=2).result.stderr


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("'text'", "instead of `observation, reward, done`"),
        ("'text', None, True", "None as a reward"),
        ("'text', float('nan'), True", "the reward is nan"),
        ("'text', [1.0] * (turn.token_count + 1), True", "rewards for a reply of"),
        ("'text', True, 1.0", "1.0 as `done`"),
        ("{'rewards': 1}", "did you mean `reward`"),
    ],
)
def test_a_wrong_return_value_is_no_reward(tmp_path, returned, message):
    game = GAME[: GAME.rindex("return")] + f"return {returned}"
    assert message in agent(tmp_path, game=game).run(PYTHON, expect=1).result.stderr


@pytest.mark.parametrize(
    ("example", "fewer_tasks"),
    [
        ("own-environment", []),
        ("agent", ["rollout.group_size=2"]),
        ("turn-credit", []),
        ("tools", ["environment.max_operand=20"]),
    ],
)
def test_the_examples_run(tmp_path, example, fewer_tasks):
    project = agent(tmp_path)
    project.config = ROOT / "configs" / example / "config.toml"
    small = "training.steps=1", "evaluation.instances=2", "rollout.prompts_per_step=1"
    run = project.run(f"model.base={project.model}", *small, *fewer_tasks)
    assert run.metrics[0]["error_rate"] == 0


BY_TOKEN = """
    class Game:
        def prepare(self):
            return "go"
        def advance(self, turn):
            assert "".join(turn.tokens).removesuffix("</s>") == turn.text
            return "more", [(text == "a") - 0.25 for text in turn.tokens], False
        def grade(self, messages):
            return 2
"""


def test_rewards_for_tokens_are_counted_saved_shown_and_trained_on(tmp_path):
    small = "rollout.max_turns=2", "training.steps=1"
    run = agent(tmp_path, game=BY_TOKEN).run(PYTHON, "algorithm.credit=turn", *small)
    a = tiny.VOCABULARY.index("a")
    for rollout in run.rollouts("train") + run.rollouts("eval"):
        parts = (
            zip(s["response_token_ids"], s["loss_mask"], strict=True) for s in rollout["segments"]
        )
        expected = [(token == a) - 0.25 for own in parts for token, mask in own if mask]
        assert [each for turn in rollout["turns"] for each in turn["token_rewards"]] == expected
        assert rollout["grade"]["reward"] == 2 + sum(expected)
    assert any(len({turn["advantage"] for turn in r["turns"]}) > 1 for r in first_step(run))
    for text in (
        rlrun("show", run.path).stdout,
        html.unescape((run.path / "report.html").read_text()),
    ):
        assert re.search(r"turn 2: reward \S+, advantage ", text)
        assert "'a' +0.75" in text


def test_equal_totals_have_signal_only_under_turn_credit(tmp_path):
    game = """
        class Game:
            def prepare(self):
                self.given = None
                return "go"
            def advance(self, turn):
                if self.given is not None:
                    return None, 5 - self.given, True
                self.given = turn.token_count
                return "more", [1] * turn.token_count, False
    """
    project = agent(tmp_path, game=game)
    settings = PYTHON, "training.steps=1", "rollout.group_size=8", "evaluation.instances=1"
    run = project.run(*settings)
    (line,) = run.metrics
    assert (line["no_signal_rate"], line["grad_norm"]) == (1, 0)
    assert "only their sum is learned from" in (run.path / "logs/run.log").read_text()
    (line,) = project.run(*settings, "algorithm={credit='turn', dynamic_sampling=true}").metrics
    assert (line["no_signal_rate"], line["rollouts"]) == (0, 16)
    assert line["grad_norm"] > 0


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


@pytest.mark.parametrize(("deterministic", "patience"), [("true", 30), ("false", 3000)])
def test_episodes_keep_to_their_limits_and_to_lockstep_unless_freed(
    project, deterministic, patience
):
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
