"""An environment gives the same rollouts through `rlrun serve-env` as it does locally."""

import asyncio
import json
import random
from contextlib import AsyncExitStack

import pytest

pytest.importorskip("uvicorn")

from orchestrator.environments.grading import build_environment, start_with_graders
from orchestrator.errors import InputError
from orchestrator.inference.engine import SamplingParams
from orchestrator.integrations.synth.config import SynthEnvConfig, SynthTaskAppConfig
from orchestrator.records import ToolCall, Turn
from orchestrator.rollout.chat_model import Reply
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.validation.runner import load_config
from tests.integrations.harness import chat_server, run_harness, start
from tests.integrations.synth.serving import GAMES, OWN, served, write_config
from tests.pictures import red_of, shown
from tests.project import write_lines

SOURCE = """
    class Own:
        def __init__(self, seed): self.seed, self.tools = seed, [self.look]
        def look(self, n: int) -> int:
            "Looks."
            return self.seed % n
        def prepare(self): return [{"role": "system", "content": "Play."}, {"role": "user", "content": str(self.seed)}]
        def advance(self, turn):
            if turn.answer == "raise": raise KeyError("no such move")
            rewards = [len(each) / 8 for each in turn.tokens]
            return {"observation": turn.answer.upper(), "reward": rewards, "done": turn.answer == "stop", "reset": turn.answer == "anew"}
        def grade(self, messages): return {"length": len(messages), "fee": -0.5}

    def score(completion): return 1 / (len(completion) - 2)
    def batch(completions, **_): return [len(each) for each in completions]
"""
MOVES = ["go", "anew", "stop", "raise", "<think>on and", ToolCall("look", {"n": 3}, "a"),
         ToolCall("look", {"n": 0}, "b"), ToolCall("look", id="c", fault="it is cut off")]  # fmt: skip
ROWS = 'train = "rows.jsonl"\n'
GRADER = '[[environment.graders]]\nkind = "python"\nfunction = "./own.py:%s"\n'


class Player:
    """Picks each reply by the request's seed."""

    name, thinks, sees_images, segments = "player", False, False, ()

    def __init__(self, moves):
        self._moves = moves

    def start_conversation(self, *_, **__):
        return self

    def prepare_observation(self, message, _):
        return message

    async def reply(self, request, on_text=None):
        move = random.Random(request.sampling.seed).choice(self._moves)
        text, calls = (move, []) if isinstance(move, str) else ("Let me see.", [move])
        tokens = [text[:2], text[2:]] if request.wants_token_texts else None
        turn = Turn(
            text + "<call>" * bool(calls), 2, "stop", 0, tool_calls=calls, token_texts=tokens
        )
        return Reply(turn, text, 0)


def rollouts(config, moves, max_turns):
    async def run():
        async with AsyncExitStack() as stack:
            environment = build_environment(config, None)
            for each in filter(None, (environment, environment.graders)):
                stack.push_async_callback(each.close)
            await start_with_graders(environment)
            tasks = [*environment.train_tasks[1:3], environment.eval_tasks[1]]
            requests = [GroupRequest(environment, task, seed) for seed, task in enumerate(tasks)]
            limits = EpisodeLimits(SamplingParams(8, temperature=1.0), max_turns, 10**6, 60)
            groups = await RolloutRunner(Player(moves), 16).run(requests, 4, limits)
            return [rollout for group in groups for rollout in group.rollouts]

    return asyncio.run(run())


def what_trains(rollout):
    grade = rollout.grade
    turns = [(t.reward, t.token_rewards, t.context_start) for t in rollout.turns]
    parts = {name: round(value, 9) for name, value in grade.components.items()}
    return rollout.messages, rollout.tools, turns, grade.status, round(grade.reward, 9), parts


@pytest.mark.parametrize(
    ("text", "moves", "max_turns", "statuses"),
    [
        ('[environment]\nkind = "wordle"', ["crane", "I say stone.", "?"], 6, {"ok"}),
        ('[environment]\nkind = "sokoban"\nheld_out = 2', ["up", "left", "r", "d"], 12, {"ok"}),
        (OWN + ROWS, MOVES, 3, {"ok", "failed"}),
        (OWN + GRADER % "batch", MOVES[:3], 8, {"ok"}),
        ('[environment]\nkind = "dataset"\n' + ROWS + GRADER % "score", ["go", "one"], 1, {"ok", "failed"}),
    ],
    ids=["wordle", "sokoban", "tools-and-failures", "batch-grader", "grader-that-raises"],
)  # fmt: skip
def test_the_rollouts_are_those_of_the_local_one(tmp_path, text, moves, max_turns, statuses):
    write_lines(tmp_path / "rows.jsonl", [{"prompt": f"Question {n}"} for n in range(30)])
    path = write_config(tmp_path, text, SOURCE)
    (local,) = load_config(path).environment
    with served(path) as client:
        remote = SynthEnvConfig(kind="synth_env", url=client.url, env_name=local.kind)
        through = rollouts(remote, moves, max_turns)
    expected = rollouts(local, moves, max_turns)
    assert list(map(what_trains, through)) == list(map(what_trains, expected))
    assert {each.grade.status for each in through} == statuses
    assert len({each.grade.reward for each in through}) > 1


def test_a_client_with_tools_of_its_own_gets_the_held_out_words_and_synths_fields(tmp_path):
    tool = {"name": "interact", "parameters": {"type": "object"}}
    keys = {"tools": [tool], "observation": "{{ feedback }} ({{ remaining_guesses }} left)"}
    path = write_config(tmp_path, GAMES)
    word = load_config(path).environment[0].build(None).eval_tasks[1].row["word"]
    with served(path) as client:
        remote = SynthEnvConfig(kind="synth_env", url=client.url, env_name="wordle", **keys)
        played = rollouts(remote, [ToolCall("interact", {"guess": word}, "a")], max_turns=2)
        with pytest.raises(InputError, match="did you mean `wordle`"):
            start(kind="synth_env", url=client.url, env_name="wordel")
    assert [each.grade.reward == 1.5 for each in played] == [False] * 8 + [True] * 4
    assert (
        played[-1].messages[-1]["content"].replace("'", '"') == f"{json.dumps(['GGGGG'])} (5 left)"
    )


def test_only_ids_that_give_nothing_away_are_the_local_ones(tmp_path):
    with served(write_config(tmp_path, GAMES)) as client:
        wordle, sokoban = (
            start(kind="synth_env", url=client.url, env_name=name) for name in ("wordle", "sokoban")
        )
    assert (wordle.train_tasks[1].id, wordle.eval_tasks[1].id) == ("train-1", "test-1")
    assert (sokoban.train_tasks[1].id, sokoban.eval_tasks[1].id) == ("level-1", "held-out-1")


def test_a_task_app_client_learns_the_sizes_of_its_own_environment(tmp_path):
    async def play(url, model_url):
        splits = {"train": {}, "eval": {"split": "test"}}
        config = SynthTaskAppConfig(kind="synth_task_app", url=url, env_name="wordle", **splits)
        environment = config.build(None)
        await environment.start()
        grade = await run_harness(environment, environment.eval_tasks[1], model_url)
        await environment.close()
        return len(environment.train_tasks), len(environment.eval_tasks), grade.reward

    path = write_config(tmp_path, GAMES)
    local = load_config(path).environment[0].build(None)
    with served(path) as client, chat_server("?", local.eval_tasks[1].row["word"]) as model:
        assert asyncio.run(play(client.url, model.url)) == (len(local.train_tasks), 64, 1.5)


def test_images_reach_the_client_and_survive_a_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(Player, "sees_images", True)
    source = """
        from PIL import Image
        class Own:
            def prepare(self): return ["Start.", Image.new("RGB", (6, 4), (1, 0, 0))]
            def advance(self, turn): return Image.new("RGB", (6, 4), (len(turn.answer), 0, 0)), 1, False
    """
    path = write_config(tmp_path, OWN, source)
    (local,) = load_config(path).environment
    with served(path) as client:
        remote = SynthEnvConfig(kind="synth_env", url=client.url, env_name=local.kind)
        through = rollouts(remote, ["go"], max_turns=2)
        state = client.create(local.kind, seed=0)
        saved = client.call("/env/snapshot", env_id=state["env_id"])
        restored = client.call("/env/restore", snapshot_id=saved["snapshot_id"])
    assert list(map(shown, through[0].messages)) == [["Start.", 1], ["go"], [2], ["go"], [2]]
    assert restored["observation"] == state["observation"]
    assert state["observation"]["text"] == "Start."
    assert red_of(state["observation"]["observation_image_data_url"]) == 1
