"""`rlrun serve-env` with synth-ai 0.2.17's own smoke scripts, and as a run's environment."""

import itertools
import json
import random
import re
import subprocess
import sys

import pytest
import tomli_w

from orchestrator.integrations.games.sokoban import SokobanConfig
from orchestrator.integrations.games.wordle import WordleConfig, split_words
from orchestrator.rollout import collector
from orchestrator.seeding import derive_seed
from tests import tiny
from tests.loopback import Loopback, Reply
from tests.project import ROOT, Run, rlrun
from tests.soak.peers import peer_server
from tests.soak.synth_peers import hosted_script

pytestmark = pytest.mark.soak

WITHOUT_TORCH = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('orchestrator', run_name='__main__')"


def serve_env(folder, environment):
    (config := folder / "served.toml").write_text(tomli_w.dumps({"environment": environment}))
    command = [sys.executable, "-c", WITHOUT_TORCH, "serve-env", config, "--port", "{port}"]
    return peer_server(command, folder, {"PYTHONPATH": str(ROOT)})


def run_script(name, folder, url, **variables):
    """The scripts print most failures and exit with 0, so their output has to be checked."""
    python, source = hosted_script(name)
    (script := folder / name).write_text(source.replace("http://localhost:8000", url))
    done = subprocess.run(
        [python, script], env=variables, cwd=folder, capture_output=True, text=True, timeout=120
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert not re.search("Error|failed", done.stdout)
    return done.stdout


def scripted_model(moves, by_calls):
    def answer(request):
        message = {"role": "assistant", "content": moves.pop(0)}
        if by_calls:
            tool = request.body["tools"][0]["function"]
            arguments = json.dumps({tool["parameters"]["required"][0]: message.pop("content")})
            function = {"name": tool["name"], "arguments": arguments}
            message["tool_calls"] = [{"id": "call", "type": "function", "function": function}]
        return Reply(body={"choices": [{"message": message, "finish_reason": "stop"}]})

    return Loopback(answer)


@pytest.mark.parametrize("by_calls", [False, True])
def test_the_agents_script_wins_wordle_and_sokoban(tmp_path, by_calls):
    sokoban = {"kind": "sokoban", "min_solution": 3, "max_solution": 3}
    levels = SokobanConfig(**sokoban).build(None)
    solution = levels.demonstrate(levels.train_tasks[0], random.Random(0))
    word = split_words(WordleConfig(kind="wordle"))[0][0]
    moves = ["crane", "stone", word, *(each["content"] for each in solution[1::2])]
    model = scripted_model(moves, by_calls)
    with model, serve_env(tmp_path, [{"kind": "wordle"}, sokoban]) as url:
        output = run_script("test_agents.py", tmp_path, url, VLLM_BASE_URL=model.url)
    steps = re.findall(r"done: (\w+) reward: (\S+)", output)
    assert [done for done, _ in steps] == ["False", "False", "True"] * 2
    for game in (steps[:3], steps[3:]):
        assert sum(float(reward) for _, reward in game) == pytest.approx(1.5)


@pytest.mark.parametrize("kind", ["wordle", "sokoban"])
def test_the_service_script_takes_all_its_steps(tmp_path, kind):
    """It asks for `crafter`, so the game has that name."""
    with serve_env(tmp_path, {"kind": kind, "name": "crafter"}) as url:
        output = run_script("test_service.py", tmp_path, url)
    assert re.findall(r"^(\d+)\. ", output, re.MULTILINE) == list(map(str, range(1, 11)))
    for line in ("Run status: running", "Policy terminated: True", "All basic tests completed"):
        assert line in output


@pytest.mark.parametrize(
    ("game", "tokens"),
    [
        ({"kind": "wordle", "word_length": 2, "words": "words.txt", "held_out": 8}, 2),
        ({"kind": "sokoban", "size": 4, "min_solution": 1, "max_solution": 4, "spare_moves": 6, "held_out": 8}, 1),
    ],
    ids=["wordle", "sokoban"],
)  # fmt: skip
def test_a_run_through_it_has_the_local_runs_rollouts_and_weights(
    tmp_path, monkeypatch, game, tokens
):
    """The replies are so short that a model with random weights makes some valid moves."""
    model = tiny.save(tmp_path / "model", max_position_embeddings=4096)
    words = map("".join, itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=2))
    (tmp_path / "words.txt").write_text("\n".join(words))

    def launch(name, environment):
        settings = {
            "model": {"base": str(model)},
            "environment": environment,
            "rollout": {"prompts_per_step": 3, "group_size": 8, "max_new_tokens": tokens},
            "training": {"steps": 3, "learning_rate": 3e-3},
        }
        (config := tmp_path / f"{name}.toml").write_text(tomli_w.dumps(settings))
        result = rlrun("launch", config, "--run-dir", tmp_path / name)
        print(result.output)
        assert result.exit_code == 0
        return Run(tmp_path / name)

    def outcomes(run, split):
        kept = ("messages", "segments", "advantage", "stop_reason")
        return [(*map(r.get, kept), r["grade"]["reward"]) for r in run.rollouts(split)]

    def weights(folder):
        return (folder / "model.safetensors").read_bytes()

    local, kind = launch("local", game), game["kind"]
    if kind == "wordle":  # samples derive from a task's id, which the server keeps to itself
        tasks = (
            WordleConfig(**game | {"words": str(tmp_path / "words.txt")}).build(None).train_tasks
        )
        ids = {f"train-{n}": task.id for n, task in enumerate(tasks)}
        monkeypatch.setattr(
            collector, "derive_seed", lambda *names: derive_seed(*(ids.get(n, n) for n in names))
        )
    with serve_env(tmp_path, game) as url:
        remote = launch("remote", {"kind": "synth_env", "url": url, "env_name": kind, "name": kind})
    for split in ("train", "eval"):
        assert outcomes(remote, split) == outcomes(local, split)
    with_signal = [each for each in local.rollouts("train") if each["advantage"]]
    print(f"{len(with_signal)} of {len(local.rollouts('train'))} rollouts have an advantage")
    assert with_signal[0]["segments"][0]["logprobs"]
    assert weights(remote.path / "model") == weights(local.path / "model") != weights(model)
