"""A run folder of each released format. These folders are never regenerated."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from orchestrator.store.layout import FORMAT
from tests.project import ROOT, Run, rlrun


@pytest.fixture(params=range(1, FORMAT + 1))
def run(request, tmp_path):
    project = shutil.copytree(ROOT / f"tests/fixtures/format-{request.param}", tmp_path / "old")
    return Run(project / "run")


def test_it_opens_whole(run):
    summary, status = run.summary, json.loads(rlrun("status", run.path, "--json").stdout)
    assert (status["status"], status["step"], status["steps"]) == ("succeeded", 3, 3)
    assert status["improvement"]["delta"] == summary["improvement"]["delta"]
    assert "step 2/2" in rlrun("logs", run.path).stdout
    assert "already finished" in run.resume().stderr
    assert run.summary == summary


def test_it_can_be_extended_with_its_optimiser(run):
    metrics, rollouts, evaluations = run.metrics, run.rollouts("train"), run.summary["evaluations"]
    assert "step-000002" in run.resume("--set", "stages.1.training.steps=3").stderr
    assert (run.metrics[:-1], run.rollouts("train")[:-4]) == (metrics, rollouts)
    for now, then in zip(run.summary["evaluations"][:-1], evaluations, strict=True):
        assert now.items() >= (then | {"ci95": now["ci95"]}).items()  # intervals are made anew
    state = load_file(run.path / "checkpoints/rl/step-000003/optimizer/state.safetensors")
    assert state["lm_head.weight.step"] == 3
    assert "rl: sampling and grading" in (run.path / "report.html").read_text()
    assert run.record["finished_jobs"]["rl"]["job_seconds"] > run.metrics[-1]["step_seconds"]
