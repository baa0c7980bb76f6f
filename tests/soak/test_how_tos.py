"""The how-tos for reasoning-gym and TextArena, with their own code and the real packages."""

import json
import os
import re
import subprocess
import sys
import sysconfig

import pytest

from tests import tiny
from tests.configs import write
from tests.docs import programs
from tests.docs.pages import example
from tests.project import ROOT, Run
from tests.soak.peers import peer_python

pytestmark = pytest.mark.soak

# The peer's packages come after rlrun's own, as if they had been installed beside them.
PROGRAM = "import sys; sys.path.append(sys.argv.pop(1)); from orchestrator.__main__ import main; main()"  # fmt: skip
SMALL = "training.steps=1", "rollout.max_new_tokens=4", "evaluation.instances=4"


class HowTo:
    def __init__(self, folder, package, release, config):
        python = peer_python(package, ["install", "--no-compile", f"{package}=={release}"])
        self.packages = sysconfig.get_path("purelib", vars={"base": python.parents[1]})
        self.folder, self.config = folder, write(folder / "config.toml", config)

    def rlrun(self, command, *options):
        arguments = [sys.executable, "-c", PROGRAM, self.packages, command, self.config, *options]
        variables = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(
            arguments, capture_output=True, text=True, cwd=self.folder, env=variables
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    def play(self, replies, *options):
        (script := self.folder / "script.json").write_text(json.dumps(replies))
        printed = self.rlrun("play", "--script", script, "--json", *options)
        return [json.loads(line) for line in printed.splitlines()]

    def train(self, words):
        """Takes one step with a tiny model that often says these words."""
        model = tiny.save_agent(self.folder / "model", words=words)
        settings = f"model.base={model}", *SMALL
        self.rlrun("launch", "--run-dir", "run", *(part for s in settings for part in ("--set", s)))
        run = Run(self.folder / "run")
        (step,) = run.metrics
        assert (step["errors"], step["failures"]) == (0, 0)
        return run


def test_reasoning_gym(tmp_path):
    write(tmp_path / "puzzles.py", programs.REASONING_GYM)
    config = example("how-to/reasoning-gym.md", "./puzzles.py:rows")
    how_to = HowTo(tmp_path, "reasoning-gym", "0.1.25", config)

    tries = how_to.play([f"<answer>{n}</answer>" for n in range(1000)], "-n", "1000")
    (right,) = (each for each in tries if each["grade"]["reward"])
    print(right["messages"])
    assert right["grade"]["reward"] == 1

    run = how_to.train([f"<answer>{n}</answer>" for n in (0, 8, 24)])
    asked = [{r["messages"][1]["content"] for r in run.rollouts(s)} for s in ("train", "eval")]
    assert all(asked)
    assert asked[0].isdisjoint(asked[1])


def test_textarena(tmp_path):
    write(tmp_path / "arena.py", programs.TEXTARENA)
    how_to = HowTo(
        tmp_path, "textarena", "0.7.4", example("how-to/textarena.md", "./arena.py:Arena")
    )

    first, second = how_to.play(["<think>Secret.</think>[0]", "[3]", "[1]", "[4]", "[2]"])
    assert (first["grade"]["reward"], second["grade"]["reward"]) == (1, -1)
    assert "Secret" not in json.dumps(second)

    longest = [reply for move in "012435768" for reply in ("pass", f"[{move}]")]
    assert [(r["stop_reason"], r["grade"]["reward"]) for r in how_to.play(longest)] == [("done", 0)] * 2  # fmt: skip

    (alone,) = how_to.play(["pass", "pass"], "--seat", "1")
    assert alone["seat_rewards"] == {"0": 1, "1": -1}
    assert re.search(r"Player 0 placed their symbol", alone["messages"][0]["content"])

    run = how_to.train([f"[{n}]" for n in range(9)])
    assert run.metrics[0]["grad_norm"] > 0
    for split in ("train", "eval"):
        assert {each["seat"] for each in run.rollouts(split)} == {"0", "1"}
