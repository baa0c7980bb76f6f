"""An endpoint is evaluated and swept in an install without extras."""

import json
import os
import subprocess
import sys

import pytest

from tests.configs import faults, model_folder, write
from tests.light import EXTRAS
from tests.openai_api.providers import completion, gpt_5, hosted, plain
from tests.project import ROOT, Run, rlrun

CONFIG = """
[model]
base = "m"
[topology]
engine = "openai"
url = "{url}/v1"
[environment]
kind = "dataset"
train = "train.jsonl"
held_out = 24
tools = ["./tools.py:double"]
graders = [{{ kind = "exact" }}, {{ kind = "judge", url = "{url}/v1", model = "j", rubric = "r" }}]
[evaluation]
instances = 16
"""


@pytest.fixture
def light(tmp_path):
    """Runs rlrun, and any process that it starts, where the extras cannot be imported."""
    hidden = f"import sys\nsys.modules.update(dict.fromkeys({EXTRAS.split('|')}))"
    path = os.pathsep.join([str(write(tmp_path / "site/sitecustomize.py", hidden).parent), str(ROOT)])  # fmt: skip

    def run(*arguments, expect=0):
        command = [sys.executable, "-m", "orchestrator", *arguments]
        options = {"env": os.environ | {"PYTHONPATH": path}, "cwd": tmp_path, "text": True}
        done = subprocess.run(command, capture_output=True, **options)
        assert done.returncode == expect, done.stdout + done.stderr
        return done

    return run


def two_models(body):
    return completion("no") if body["model"] == "weak" else gpt_5(body)


def test_a_sweep_ranks_models_and_confirms_the_winner(project, light):
    with hosted(two_models) as server:
        grid = '[sweep.grid]\n"model.base" = ["weak", "strong"]'
        config = write(project.folder / "sweep.toml", CONFIG.format(url=server.url), grid)
        done = light("sweep", config, "--run-dir", "sweep")
    sweep = Run(project.folder / "sweep")
    ranking = [(row["rank"], row["name"], row["mean"]) for row in sweep.summary["ranking"]]
    assert ranking == [(1, "model.base=strong", 2), (2, "model.base=weak", 1)]
    assert sweep.summary["ranking"][1]["difference"]["verdict"] == "worse"
    confirmation = sweep.summary["best"]["confirmation"]
    assert (confirmation["mean"], confirmation["tasks"]) == (2, 8)
    assert "for model.base=strong: the endpoint refused temperature = 0" in done.stdout
    assert "Training:" not in done.stderr
    assert "model.base=strong" in (sweep.path / "report.html").read_text()
    assert not faults(sweep.path / "best.toml")
    assert Run(sweep.path / "trials/model.base=weak").record["command"] == "eval"
    # The server is gone, and is not needed.
    assert rlrun("sweep", config, "--run-dir", sweep.path).exit_code == 0


def test_an_evaluation_needs_no_extra_but_a_local_model_does(project, light):
    with hosted(plain) as server:
        config = write(project.folder / "eval.toml", CONFIG.format(url=server.url))
        light("eval", config, "--run-dir", "run")
    assert Run(project.folder / "run").summary["evaluations"][0]["mean_reward"] == 2
    model = model_folder(
        project.folder / "model", hidden_size=56, vocab_size=100, intermediate_size=8
    )
    local = light("eval", config, "--set", "topology=", "--model", model, expect=2)
    assert "`torch` is not installed" in local.stderr


def test_an_endpoint_generates_rows_without_any_extra(project, light):
    with hosted(plain) as server:
        config = write(project.folder / "eval.toml", CONFIG.format(url=server.url))
        light("generate", config, "-o", "rows.jsonl", "--tasks", "3", "-n", "1")
    assert len((project.folder / "rows.jsonl").read_text().splitlines()) == 3


def test_settings_of_an_endpoint_are_swept(project):
    grid = '"topology.extra_body.reasoning_effort" = ["low", "high"]\n"evaluation.temperature" = [0, 1]'
    config = write(project.folder / "c.toml", CONFIG.format(url="http://localhost:1"), "[sweep.grid]\n", grid)  # fmt: skip
    budget = json.loads(rlrun("sweep", config, "--dry-run", "--json").stdout)["budget"]
    assert (budget["trials"], budget["evaluation_rollouts"], budget["shared_jobs"]) == (4, 64, 0)


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ('grid."rollout.temperature" = [0.5, 1]', "sweep `evaluation.temperature`"),
        ("seeds = [0, 1]\nobjective.metric = 'improvement'", "needs training"),
    ],
)
def test_a_sweep_that_only_luck_could_rank_is_refused(project, sweep, message):
    config = write(project.folder / "c.toml", CONFIG.format(url="http://localhost:1"), "[sweep]\n", sweep)  # fmt: skip
    assert any(message in each["message"] for each in faults(config))
