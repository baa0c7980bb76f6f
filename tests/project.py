"""A user's folder, and the command line run in it."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path

import tomli_w
from typer.testing import CliRunner

from orchestrator.cli.app import app

ROOT = Path(__file__).parent.parent


def rlrun(*arguments):
    return CliRunner().invoke(app, [str(a) for a in arguments], catch_exceptions=False)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@dataclass
class Run:
    path: Path
    result: object = None

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def metrics(self):
        return read_lines(self.path / "metrics.jsonl")

    @property
    def record(self):
        return json.loads((self.path / "run.json").read_text())

    def resume(self, *arguments, expect=0):
        result = rlrun("resume", self.path, *arguments)
        assert result.exit_code == expect, result.output
        return result

    def rollouts(self, split):
        files = sorted((self.path / "rollouts" / split).rglob("*.jsonl"))
        return [line for file in files for line in read_lines(file)]


class Project:
    """Asks a tiny model to repeat the letter that each prompt ends with."""

    def __init__(self, folder, model):
        self.folder = folder
        self.model = model
        self.config = folder / "config.toml"
        self._runs = 0
        rows = [{"prompt": f"{n} {'xy'[n % 2]}", "answer": "xy"[n % 2]} for n in range(100, 300)]
        write_lines(folder / "train.jsonl", rows)
        self.reward("return sum(map(ord, completion)) % 7 / 6")
        grader = {"kind": "python", "function": "./rewards.py:score"}
        settings = {
            "model": {"base": str(model)},
            "environment": {"kind": "dataset", "train": "train.jsonl", "graders": [grader]},
            "rollout": {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 4},
            "training": {"steps": 2, "learning_rate": 3e-3},
            "evaluation": {"instances": 8},
        }
        self.config.write_text(tomli_w.dumps(settings))

    def reward(self, body):
        body = textwrap.indent(textwrap.dedent(body), "    ")
        source = f"import math, random, time\ndef score(completion, task):\n{body}\n"
        (self.folder / "rewards.py").write_text(source)

    def run(self, *overrides, command=("launch",), expect=0):
        self._runs += 1
        path = self.folder / f"run-{self._runs}"
        flags = [part for override in overrides for part in ("--set", override)]
        result = rlrun(*command, self.config, "--run-dir", path, *flags)
        assert result.exit_code == expect, result.output
        assert "report.html could not be written" not in result.output  # it only warns
        return Run(path, result)
